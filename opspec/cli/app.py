"""The `opspec` command. Exit status 0 is success, 1 a finding or a failure, and 2 a wrong call."""

import io
import sys
import warnings
from typing import Annotated

import typer

from opspec.cli import bench, build, cache, check, doctor, fuzzing, listing, show, tune
from opspec.errors import ArgumentError, Error
from opspec.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("list")(listing.run)
app.command("show", short_help="Print an op's CUDA, PTX, registers and spills.")(show.run)
app.command("check")(check.run)
app.command("fuzz", short_help="Compare each op with its reference on generated cases.")(fuzzing.run)
app.command("build")(build.run)
app.command("doctor", short_help="Check the installation, and run one kernel.")(doctor.run)
app.command("tune", short_help="Find and save the fastest variant and Params on this GPU.")(tune.run)
app.command("bench", short_help="Time ops on the GPU, against its limits.")(bench.run)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opspec {VERSION}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Compile, check and ship GPU ops that are declared above their NumPy reference."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a template's comment may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            app(arguments, prog_name="opspec")
    except Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ArgumentError) else 1)
