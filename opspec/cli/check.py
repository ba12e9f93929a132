"""`opspec check`"""

import typer
from rich.table import Table

from opspec.cli.console import AsJson, Targets, err, out, print_json
from opspec.cli.narrowing import narrow
from opspec.cli.targets import find
from opspec.cli.workers import Arch, BackendName, Jobs, Settings, Strict, over_ops
from opspec.codegen.bundle.reader import Bundle
from opspec.errors import Error
from opspec.runtime.call.selection import current_bundle
from opspec.spec.declaration import Declaration
from opspec.testing.checks import check
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.report import Report
from opspec.testing.search import Options


def run(
    targets: Targets = None,
    backend: BackendName = None,
    arch: Arch = None,
    jobs: Jobs = 1,
    settings: Settings = None,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Compare each op with its reference on a few fixed cases. With OPSPEC_BUNDLE, check the bundle's kernels."""
    fuzz_target, bundle = FuzzTarget.of(backend, arch), current_bundle()
    ops = [op._declaration for op in find(targets)]
    present = ops if bundle is None else _held(bundle, ops, fuzz_target.arch, all_needed=bool(targets))
    options = [
        Options(fuzz_target, narrowed=allowed) if all(allowed.values()) and op in present else None
        for op, allowed in zip(ops, narrow(ops, settings), strict=True)
    ]
    reports = []
    with err.status("Checking") as status:
        for report in over_ops(check, targets, options, jobs):
            reports.append(report)
            status.update(f"Checked {len(reports)} of {len(present)} ops")
    failed = [report for report in reports if report.failure]
    if as_json:
        print_json([report.to_json() for report in reports])
    else:
        out.print(_table(reports))
        for report in failed:
            print(f"\n{report.failure}")
        for report in reports:
            for remark in report.remarks:
                print(f"\n{report.op}: {remark}")
        origin = "" if bundle is None else f" in the bundle {bundle.folder}"
        print(f"\n{_conclusion(reports, origin, fuzz_target)}")
    if not all(report.passes(strict) for report in reports):
        raise typer.Exit(1)


def _held(bundle: Bundle, ops: list[Declaration], arch: str, all_needed: bool) -> list[Declaration]:
    bundle.verify()
    held = [op for op in ops if bundle.plans(op, arch)]
    if not held or (all_needed and held != ops):
        lacking = [op for op in ops if op not in held]
        names = ", ".join(op.name for op in lacking) if all_needed else "any library op"
        others = sorted({other for op in lacking for other in bundle.architectures(op)})
        advice = f"It has {', '.join(others)}: pass --arch." if others else "Name the ops that it was built from."
        raise Error(f"The bundle {bundle.folder} has no {arch} kernels for {names}. {advice}")
    return held


def _conclusion(reports: list[Report], origin: str, fuzz_target: FuzzTarget) -> str:
    """An op that could not be compared, as one with no reference, must not read as one that did not match."""
    judged = [report for report in reports if report.verdict != "incomplete"]
    matching = sum(report.verdict == "ok" for report in judged)
    lines = [f"{matching} of {len(judged)} ops{origin} match their references on {fuzz_target}."] if judged else []
    if incomplete := ", ".join(report.op for report in reports if report.verdict == "incomplete"):
        lines.append(f"No fault was found in {incomplete} on {fuzz_target}, but not everything could be checked.")
    return "\n".join(lines)


def _table(reports: list[Report]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("op", no_wrap=True)
    table.add_column("variants", overflow="fold")
    table.add_column("cases", justify="right")
    table.add_column("error / bound", justify="right", no_wrap=True)
    table.add_column("result", no_wrap=True)
    for report in reports:
        error = "" if report.verdict != "ok" else f"{report.error:.2f}" if report.error else "0"
        result = f"FAIL ({report.failure.kind})" if report.failure else report.verdict
        table.add_row(report.op, ", ".join(report.variants), str(report.cases), error, result)
    return table
