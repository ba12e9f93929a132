"""`opspec check`"""

import typer
from rich.table import Table

from opspec.cli.console import AsJson, Targets, err, out, print_json
from opspec.cli.narrowing import narrow
from opspec.cli.workers import Arch, BackendName, Jobs, Settings, over_ops
from opspec.testing.checks import check
from opspec.testing.fuzzer import Options
from opspec.testing.report import Report
from opspec.testing.targets import find
from opspec.testing.trial import Venue


def run(
    targets: Targets = None,
    backend: BackendName = None,
    arch: Arch = None,
    jobs: Jobs = 1,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compare each op with its reference on a few fixed cases."""
    venue = Venue.of(backend, arch)
    narrowed = narrow([op._declaration for op in find(targets)], settings)
    options = [Options(venue, narrowed=allowed) if all(allowed.values()) else None for allowed in narrowed]
    reports = []
    with err.status("Checking") as status:
        for report in over_ops(check, targets, options, jobs):
            reports.append(report)
            status.update(f"Checked {len(reports)} of {len(options)} ops")
    failed = [report for report in reports if report.failure]
    if as_json:
        print_json([report.to_json() for report in reports])
    else:
        out.print(_table(reports))
        for report in failed:
            print(f"\n{report.failure}")
        print(f"\n{len(reports) - len(failed)} of {len(reports)} ops match their references on {venue}.")
    if failed:
        raise typer.Exit(1)


def _table(reports: list[Report]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("op", no_wrap=True)
    table.add_column("variants", overflow="fold")
    table.add_column("cases", justify="right")
    table.add_column("error / bound", justify="right", no_wrap=True)
    table.add_column("result", no_wrap=True)
    for report in reports:
        error = "" if report.failure else f"{report.error:.2f}" if report.error else "0"
        result = f"FAIL ({report.failure.kind})" if report.failure else "ok"
        table.add_row(report.op, ", ".join(report.variants), str(report.cases), error, result)
    return table
