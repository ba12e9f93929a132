"""`opspec tune`"""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from opspec.cli.console import AsJson, Targets, err, expanded, print_json
from opspec.cli.workloads import Settings, Workload, workloads
from opspec.codegen.lowering.choices import describe
from opspec.errors import ArgumentError, KernelFault
from opspec.runtime import settings
from opspec.runtime.call.runner import naming
from opspec.runtime.gpu import device as gpu
from opspec.runtime.store import tuning
from opspec.runtime.tuner import search
from opspec.runtime.tuner.workbench import Workbench


def run(
    targets: Targets = None,
    sets: Settings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The tuning file to add to. The default is the one in use.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time each op's variants and Params on the GPU, and save the fastest that agrees with the reference."""
    wanted, path = workloads(targets, sets), expanded("--out", out) if out else settings.tuning_file()
    tuning.load(path)  # a damaged file is better found before the search
    gpu.current_ordinal()
    reports = [_tune(workload, path, as_json) for workload in wanted]
    if as_json:
        print_json(reports)
    elif any("best" in report for report in reports):
        advice = "" if path == settings.tuning_file() else f". To use it, set OPSPEC_TUNING={path}"
        print(f"Saved in {path}{advice}")
    if any("error" in report for report in reports):
        raise typer.Exit(1)


def _tune(workload: Workload, path: Path, quiet: bool) -> dict[str, object]:
    name, declaration = workload.op.__name__, workload.op._declaration
    report: dict[str, object] = {"op": name, "choices": workload.case.choices, "sizes": workload.case.sizes}
    if len(declaration.variants) == 1 and not declaration.params:
        err.print(f"{name} has one variant and no Params, so there is nothing to tune.", soft_wrap=True)
        return report
    try:
        with naming(name), err.status(f"Tuning {name} at {workload}"):
            result = search.Search(Workbench(workload.call()), workload.knobs).run()
    except (ArgumentError, KernelFault) as error:
        err.print(f"{type(error).__name__}: {error}", soft_wrap=True)
        return report | {"error": str(error)}
    search.save(result, path)
    if not quiet:
        print(f"{name} at {workload}")
        for candidate in sorted(result.candidates, key=lambda c: (c.microseconds is None, c.microseconds)):
            time = "discarded" if candidate.microseconds is None else f"{candidate.microseconds:.1f} us"
            print(f"  {time:>12}  {describe(candidate.pins)}{f': {candidate.problem}' if candidate.problem else ''}")
        print(f"  keeping {describe(result.best.pins)}: {result.entry.note}", flush=True)
    found = {name: dataclasses.asdict(getattr(result, name)) for name in ("best", "default")}
    return report | found | {"candidates": [dataclasses.asdict(candidate) for candidate in result.candidates]}
