"""`opspec list`"""

import inspect
from typing import Any

from rich.table import Table

from opspec import ops
from opspec.cli.console import AsJson, Targets, out, print_json
from opspec.operation import Operation
from opspec.testing.targets import find


def run(targets: Targets = None, as_json: AsJson = False) -> None:
    """List ops, with their variants."""
    declared = find(targets)
    public: list[Any] = [] if targets else [getattr(ops, name) for name in ops.__all__]
    rows = [
        {
            "name": item.__name__,
            "variants": [v.name for v in item._declaration.variants] if isinstance(item, Operation) else [],
            "summary": " ".join((inspect.getdoc(item) or "").split("\n\n")[0].split()),
        }
        for item in declared + [item for item in public if inspect.isfunction(item)]
    ]
    if as_json:
        return print_json(rows)
    table = Table(box=None, pad_edge=False)
    table.add_column("op", no_wrap=True)
    table.add_column("variants", overflow="fold")
    table.add_column("summary")
    for row in rows:
        table.add_row(str(row["name"]), ", ".join(row["variants"]) or "(composed in Python)", str(row["summary"]))
    out.print(table)
