"""What the subcommands share: their common arguments, and where they print."""

import json
from typing import Annotated

import typer
from rich.console import Console

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        help="A library op, a module, file.py or file.py:name. None means the whole library.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))
