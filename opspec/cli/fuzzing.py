"""`opspec fuzz`"""

import random
import textwrap
from typing import Annotated

import typer

from opspec.cli.console import AsJson, Targets, print_json
from opspec.cli.narrowing import narrow
from opspec.cli.targets import find
from opspec.cli.workers import Arch, BackendName, Jobs, Settings, Strict, over_ops
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.report import SHORT_RUN, Report
from opspec.testing.search import Options, search


def run(
    targets: Targets = None,
    examples: Annotated[
        int | None,
        typer.Option(min=1, help="Cases to draw for each op: 100 or more, or with --time as many as fit."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="The default is a fresh one, which is printed.")] = None,
    seconds: Annotated[float | None, typer.Option("--time", help="Seconds for each op, shrinking aside.")] = None,
    backend: BackendName = None,
    arch: Arch = None,
    jobs: Jobs = 1,
    settings: Settings = None,
    coverage: Annotated[bool, typer.Option("--coverage", help="List the lines and variants not reached.")] = False,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Compare kernels with their references on drawn cases, and shrink one that fails."""
    ops = find(targets)
    fuzz_target = FuzzTarget.of("sim" if coverage and backend in (None, "auto") else backend, arch)
    seed = random.randrange(10**6) if seed is None else seed
    narrowed = narrow([op._declaration for op in ops], settings)
    options = [
        Options(fuzz_target, examples, seed, seconds, allowed, coverage) if all(allowed.values()) else None
        for allowed in narrowed
    ]
    if not as_json:
        print(f"Fuzzing on {fuzz_target} with --seed {seed}", flush=True)
    reports = []
    for report in over_ops(search, targets, options, jobs):
        reports.append(report)
        if not as_json:
            print(_describe(report, fuzz_target), flush=True)
    if as_json:
        print_json([report.to_json() for report in reports])
    if not all(report.passes(strict) for report in reports):
        raise typer.Exit(1)


def _describe(report: Report, fuzz_target: FuzzTarget) -> str:
    if report.failure:
        return f"FAIL {report.op}: at case {report.cases}\n\n{report.failure}\n"
    reached = len(report.variants) - len(report.unreached_variants)
    parts = [
        f"{report.cases} cases",
        f"{report.specialisations} specialisations",
        f"{reached} of {len(report.variants)} variants",
        *([f"worst error {report.error:.0%} of its bound"] if report.error else []),
        *([] if report.identical is None else [f"{report.identical} cases bit for bit on both backends"]),
        f"{report.seconds:.1f} s",
    ]
    lines = [f"{report.verdict:4} {report.op}: {', '.join(parts)}"]
    lines += [textwrap.indent(remark, " " * 5) for remark in report.remarks]
    if fuzz_target.backend == "gpu" and (report.short or not fuzz_target.samples_simulator):
        lines.append("     races and stray reads were not looked for: only the simulator shows them")
    if report.short:
        lines.append(f"     {SHORT_RUN}")
    if report.uncompared:
        lines.append(f"     the reference refused {report.uncompared} cases with a size of 0: only faults were checked")
    if report.unreached_variants:
        lines.append(f"     variants not reached on {report.arch}: {', '.join(report.unreached_variants)}")
    for file, numbers in (report.unreached or {}).items():
        lines.append(f"     lines not reached in {file}: {_ranges(numbers)}")
    if report.unreached == {}:
        lines.append("     every line was reached")
    return "\n".join(lines)


def _ranges(numbers: list[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
