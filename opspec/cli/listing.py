"""`opspec list`"""

import inspect
from typing import Any

from rich.table import Table

from opspec import ops
from opspec.cli.console import AsJson, Targets, out, print_json
from opspec.cli.targets import find
from opspec.operation import Operation


def run(targets: Targets = None, as_json: AsJson = False) -> None:
    """List ops. Name targets to see their variants too."""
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
    internal = [] if targets else [row for row in rows if row["name"] not in ops.__all__]
    table = Table("op", "summary", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows if targets else sorted(rows, key=lambda row: str(row["name"])):
        if row not in internal:
            variants = f"\nVariants: {', '.join(row['variants'])}" if targets else ""
            table.add_row(str(row["name"]), f"{row['summary']}{variants}".strip())
    out.print(table)
    if internal:
        names = ", ".join(sorted(str(row["name"]) for row in internal))
        out.print(f"\nInternal ops, such as backwards, which commands also take as targets: {names}")
