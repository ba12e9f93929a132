"""`opspec cache`"""

from datetime import datetime

import typer

from opspec.cli.console import AsJson, print_json
from opspec.errors import Error
from opspec.runtime.store import registry

app = typer.Typer(help="Show, list or clear the cache of compiled kernels.")


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@app.command()
def show(as_json: AsJson = False) -> None:
    """Say where the cache is, and how full."""
    disk = registry.current().disk
    entries = disk.entries()
    size = sum(entry.size for entry in entries)
    if as_json:
        return print_json({"folder": str(disk.folder), "kernels": len(entries), "bytes": size, "limit": disk.limit})
    print(f"{disk.folder}: {len(entries)} kernels, {size / 2**20:.1f} of {disk.limit / 2**20:.0f} MiB")


@app.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """List the kernels, the most recently used last."""
    disk = registry.current().disk
    rows = [
        {
            "last_used": datetime.fromtimestamp(entry.last_used).isoformat(" ", "seconds"),
            "bytes": entry.size,
            "kernel": (disk.read(entry.key) or ("(damaged: it will be compiled again)",))[0],
        }
        for entry in disk.entries()
    ]
    if as_json:
        return print_json(rows)
    print("\n".join(f"{row['last_used']} {row['bytes']:>9} {row['kernel']}" for row in rows) or "The cache is empty.")


@app.command()
def clear(as_json: AsJson = False) -> None:
    """Remove every kernel. Other files in the folder are left alone."""
    disk = registry.current().disk
    try:
        removed = disk.clear()
    except OSError as error:
        raise Error(f"Cannot clear {disk.folder}: {error.strerror}.") from None
    if as_json:
        return print_json({"folder": str(disk.folder), "removed": len(removed)})
    print(f"Removed {len(removed)} kernels from {disk.folder}.")
