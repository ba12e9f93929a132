"""What the subcommands share: their common arguments, and where they print."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opspec.errors import ArgumentError

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        help="A library op, a module, file.py or file.py:name. None means the whole library.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def expanded(option: str, path: Path) -> Path:
    """The path with its `~` replaced, which a shell does not do inside quotes or after `=`."""
    try:
        return path.expanduser()
    except RuntimeError:
        raise ArgumentError(f"{option} {path}: there is no home folder for {path.parts[0]}.") from None


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))
