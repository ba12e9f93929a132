"""Time each op beside its peers and the GPU's limits, in one run: python -m benchmarks.run

Every result is checked before it is timed. A whole run rewrites results.json, and the performance page from that.
"""

import argparse
import datetime
import importlib.metadata
import json
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import report, timing, warming
from benchmarks.cases import Case, all_cases
from opspec.codegen.cuda import nvrtc


def measure(case: Case, facts: dict[str, float] | None) -> dict[str, Any]:
    """`facts` are those of the case's check, if another process has passed it."""
    torch.manual_seed(0)
    contest = case.prepare()
    if facts is None:
        contest.check()
    functions = {"opspec": contest.ours, **contest.peers}
    if case.clock == "device":
        times = timing.device_times(functions)
    else:
        times = (timing.host_times if case.clock == "host" else timing.wall_times)(functions)
    times = {name: taken / contest.calls for name, taken in times.items()}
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
        "facts": {**(facts or {}), **contest.facts},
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


def save(results: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


def merged(runs: list[dict[str, Any]], cases: list[Case]) -> dict[str, Any]:
    """The latest row of each of today's cases. One from an earlier run keeps that run's limits, to be judged by."""
    rows = {}
    for results in runs:
        if (card := results["machine"]["card"]) != runs[-1]["machine"]["card"]:
            raise ValueError(f"results from one {card} and one {runs[-1]['machine']['card']} cannot be merged")
        own = {} if results is runs[-1] else {"limits": results["limits"]}
        rows |= {(row["op"], row["case"]): own | row for row in results["cases"]}
    return runs[-1] | {"cases": [rows[case.name] for case in cases if case.name in rows]}


def run(cases: list[Case], jobs: int, path: Path | None) -> dict[str, Any]:
    """Time the cases one after another. One that fails is reported, and has no row."""
    warming.keep_tuning_private()
    started = time.monotonic()
    checked = warming.warm(cases, jobs) if jobs > 1 else {}
    if jobs > 1:
        print(
            f"Compiled and checked {len(checked)} of {len(cases)} cases in {time.monotonic() - started:.0f} s.",
            flush=True,
        )
    results: dict[str, Any] = {"machine": machine(), "limits": timing.limits(), "cases": []}
    for case in cases:
        try:
            results["cases"].append(measure(case, checked.get(case.name)))
            print(report.line(results["cases"][-1], results["limits"]), flush=True)
        except Exception:
            print(f"FAILED {case.op}, {case.label}\n{traceback.format_exc()}", flush=True)
        warming.release_memory()
        if path:
            save(results, path)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="families, ops or kinds of case, as fp8, ssd_scan or mamba:headline")
    parser.add_argument("--jobs", type=int, default=1, help="first compile and check the cases in this many processes")
    parser.add_argument("--json", type=Path, help="write the results here, case by case, and leave the docs alone")
    parser.add_argument("--skip", type=Path, nargs="+", default=[], metavar="JSON", help="leave out the cases in these")
    parser.add_argument("--merge", type=Path, nargs="+", metavar="JSON", help="time nothing: put these into the docs")
    options = parser.parse_args()
    try:
        if options.merge:
            if options.only or options.json or options.skip or options.jobs != 1:
                parser.error("--merge takes no other argument")
            runs = [json.loads(path.read_text()) for path in (report.RESULTS, *options.merge)]
            save(merged(runs, all_cases()), report.RESULTS)
            report.main()
            return 0
        done = {(row["op"], row["case"]) for path in options.skip for row in json.loads(path.read_text())["cases"]}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and a build of torch for CUDA")
    cases = [case for case in all_cases(options.only) if case.name not in done]
    if not cases:
        parser.error(f"no case {'is left of' if done else 'matches'} {' '.join(options.only) or 'the benchmark'}")
    results = run(cases, options.jobs, options.json)
    failed = len(results["cases"]) < len(cases)
    if not (options.json or options.only or options.skip or failed):
        save(results, report.RESULTS)
        report.main()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
