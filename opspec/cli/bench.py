"""`opspec bench`"""

import dataclasses
import itertools
from typing import Any

import typer

from opspec.cli.console import AsJson, Targets, err, print_json
from opspec.cli.workloads import Settings, Workload, workloads
from opspec.codegen.lowering.choices import describe, facts
from opspec.errors import ArgumentError
from opspec.runtime.call.checks import Call
from opspec.runtime.call.runner import naming
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import device as gpu
from opspec.runtime.tuner.workbench import Workbench
from opspec.spec.expr import evaluate
from opspec.testing.limits import Limits, measure_limits


def run(targets: Targets = None, sets: Settings = None, as_json: AsJson = False) -> None:
    """Time ops on the GPU, and compare their bandwidth and arithmetic with the GPU's measured limits."""
    wanted, device = workloads(targets, sets), gpu.get(gpu.current_ordinal())
    limits, reports = measure_limits(device), list[dict[str, Any]]()
    if not as_json:
        rates = f"{limits.f32 / 1e6:.1f} TFLOP/s in f32, {limits.tensor / 1e6:.0f} on f16 tensor cores"
        print(f"{device.name}: copies at {limits.copy / 1e3:.0f} GB/s; {rates}", flush=True)
    for workload in wanted:
        try:
            with naming(workload.op.__name__), err.status(f"Timing {workload.op.__name__} at {workload}"):
                timed = _time(workload, limits)
        except ArgumentError as error:
            err.print(f"ArgumentError: {error}\nChoose other sizes with --set NAME=VALUE.", soft_wrap=True)
            reports.append({"op": workload.op.__name__, "error": str(error)})
            continue
        reports += timed
        if not as_json:
            print(f"{workload.op.__name__} at {workload}", *map(_line, timed), sep="\n  ", flush=True)
    if as_json:
        per_second = {name: 1e6 * rate for name, rate in dataclasses.asdict(limits).items()}
        print_json({"card": device.name, "limits": per_second, "results": reports})
    if any("error" in report for report in reports):
        raise typer.Exit(1)


def work_of(call: Call) -> tuple[int, int | None]:
    """The least bytes that the call moves, and its operations if they are declared."""
    op, values = call.op, call.values | facts(call.op, call.match.choices)
    passes = {name: 2 if name in op.tensors and op.tensors[name].inplace else 1 for name in call.views}
    moved = sum(view.nbytes * passes[name] for name, views in call.views.items() for view in views)
    declared = [None if size is None else evaluate(size, values) for size in (op.bytes_moved, op.flops)]
    return moved if declared[0] is None else declared[0], declared[1]


def _time(workload: Workload, limits: Limits) -> list[dict[str, Any]]:
    bench = Workbench(workload.call())
    call, reports = bench.call, []
    moved, flops = work_of(call)
    for values in itertools.product(*workload.knobs.values()):
        selector = Selector(call.op, dict(zip(workload.knobs, values, strict=True)))
        time = bench.time(selector)
        plan = selector.select(call.match.choices, bench.arch, call.values | {"SM_COUNT": bench.sm_count}).program.plan
        rates = {"copy": moved} | ({"f32": flops, "tensor": flops} if flops else {})
        reports.append(
            {
                "op": call.op.name,
                "choices": call.match.choices,
                "sizes": workload.case.sizes,
                "pins": {name: value for name, value in plan.settings.items() if name not in call.match.choices},
                "tuned": plan.tuned,
                "microseconds": time,
                "bytes": moved,
                "flops": flops,
                "shares": {name: amount / time / getattr(limits, name) for name, amount in rates.items()},
            }
        )
    return reports


def _line(report: dict[str, Any]) -> str:
    time, shares = report["microseconds"], report["shares"]
    parts = [f"{time:.1f} us", f"{report['bytes'] / time / 1e3:.0f} GB/s ({shares['copy']:.0%} of copy)"]
    if report["flops"]:
        limits = f"{shares['f32']:.0%} of f32, {shares['tensor']:.0%} of tensor cores"
        parts.append(f"{report['flops'] / time / 1e6:.1f} TFLOP/s ({limits})")
    return f"{', '.join(parts)} with {describe(report['pins'])}{' (tuned)' * report['tuned']}"
