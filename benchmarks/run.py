"""Time each op beside its peers and the GPU's limits, in one run: python -m benchmarks.run

Every result is checked before it is timed. A whole run rewrites results.json, and the performance page from that.
"""

import argparse
import datetime
import gc
import importlib
import importlib.metadata
import json
import pkgutil
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import families, report, timing
from benchmarks.cases import Case
from opspec.codegen.cuda import nvrtc

_ORDER = ("fp8", "dispatch", "token_merging", "mamba", "kv_quality")


def all_cases(only: list[str]) -> list[Case]:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    names.sort(key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))
    return [
        case
        for name in names
        for case in importlib.import_module(f"{families.__name__}.{name}").CASES
        if not only or {name, case.op, case.kind, f"{name}:{case.kind}"} & set(only)
    ]


def measure(case: Case) -> dict[str, Any]:
    torch.manual_seed(0)
    contest = case.prepare()
    contest.check()
    functions = {"opspec": contest.ours, **contest.peers}
    if case.clock == "device":
        times = timing.device_times(functions)
    else:
        times = (timing.host_times if case.clock == "host" else timing.wall_times)(functions)
    times = {name: time / contest.calls for name, time in times.items()}
    return {
        "op": case.op,
        "case": case.label,
        "kind": case.kind,
        "clock": case.clock,
        "time": times.pop("opspec"),
        "peers": times,
        "memory": timing.peak_memory(contest.ours) if case.clock == "device" else None,
        "bytes": contest.bytes_moved,
        "flops": contest.flops,
        "unit": contest.unit,
        "facts": dict(contest.facts),
        "bar": case.bar and asdict(case.bar),
    }


def machine() -> dict[str, str]:
    found = {
        "card": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "torch": torch.__version__,
    }
    found["NVRTC"] = ".".join(map(str, nvrtc.version()))
    for package in ("triton", "mamba_ssm", "scipy"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="families, ops or kinds of case, as fp8, ssd_scan or mamba:headline")
    parser.add_argument("--json", type=Path, help="write the results here, case by case, and leave the docs alone")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and a build of torch for CUDA")
    cases = all_cases(options.only)
    if not cases:
        parser.error(f"no case matches {' '.join(options.only)}")
    results: dict[str, Any] = {"machine": machine(), "limits": timing.limits(), "cases": []}
    failures = 0
    for case in cases:
        try:
            results["cases"].append(measure(case))
            print(report.line(results["cases"][-1], results["limits"]), flush=True)
        except Exception:
            failures += 1
            print(f"FAILED {case.op}, {case.label}\n{traceback.format_exc()}", flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    if not (options.json or options.only or failures):
        report.RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        report.main()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
