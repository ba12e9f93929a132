"""Time each op beside its peers and the GPU's limits, in one run: python -m benchmarks.run

Every result is checked before it is timed. A whole run rewrites results.json, and the performance page from that.
"""

import argparse
import importlib.util
import json
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import autotuning, bars, measuring, report
from benchmarks.cases import Case, all_cases
from benchmarks.measuring import Known
from benchmarks.worker import Worker, WorkError

_LARGE_AT_ONCE = 2  # each may hold tens of gigabytes


def save(results: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


def merged(runs: list[dict[str, Any]], cases: list[Case]) -> dict[str, Any]:
    """The latest row of each of today's cases. One from an earlier run keeps that run's date and copy speed."""
    rows = {}
    for results in runs:
        if (card := results["machine"]["card"]) != runs[-1]["machine"]["card"]:
            raise ValueError(f"results from one {card} and one {runs[-1]['machine']['card']} cannot be merged")
        own = {"date": results["machine"]["date"], "copy": results["limits"]["copy"]}
        rows |= {(row["op"], row["case"]): row if results is runs[-1] else own | row for row in results["cases"]}
    return runs[-1] | {"cases": [rows[case.name] for case in cases if case.name in rows]}


def without_failing_peers(worker: Worker, task: Callable[[Known], Any], known: Known, shared: bool = False) -> Any:
    """Try the task until no peer fails, and note those that do in `known`. A `shared` GPU may just be out of memory."""
    while True:
        try:
            return worker.call(task, known)
        except WorkError as error:
            if not error.peer or (shared and "out of memory" in error.reason.lower().replace("_", " ")):
                raise
            known.absent[error.peer] = f"it failed: {error.reason}"
            print(f"PEER FAILED {error.peer}\n{error.trace}", flush=True)


def _tune(workers: list[Worker], cases: list[Case]) -> autotuning.Winners:
    names = [case.name for case in cases if case.tuning]

    def share(index: int) -> autotuning.Times:
        try:
            return workers[index].call(measuring.tune, names, index, len(workers))
        except WorkError as error:
            print(f"A share of the peers' autotuning failed, so they may be slower than they can be.\n{error.trace}")
            return {}

    if not (names and importlib.util.find_spec("triton")):
        return {}
    with ThreadPoolExecutor(len(workers)) as threads:
        return autotuning.winners_of(threads.map(share, range(len(workers))))


def _rehearse(workers: list[Worker], cases: list[Case], winners: autotuning.Winners) -> dict[Any, Known]:
    """Cases of host time are left alone: some time a cold cache."""
    known = {case.name: Known() for case in cases}
    idle, room_for_large = queue.SimpleQueue[Worker](), threading.Semaphore(_LARGE_AT_ONCE)
    for worker in workers:
        idle.put(worker)

    def rehearse(case: Case) -> None:
        with room_for_large if case.kind == "large" else nullcontext():
            worker, task = idle.get(), partial(measuring.rehearse, case.name, winners)
            try:
                known[case.name] = without_failing_peers(worker, task, known[case.name], shared=True)
            except WorkError:
                pass  # perhaps only for want of memory; the timing process checks it again, and reports
            finally:
                idle.put(worker)

    on_device = [case for case in cases if case.clock == "device"]
    slowest_first = sorted(on_device, key=lambda case: (case.kind != "large", not case.tuning))
    waiting_for_room = sum(case.kind == "large" for case in on_device)
    with ThreadPoolExecutor(len(workers) + waiting_for_room) as threads:
        list(threads.map(rehearse, slowest_first))
    return known


def _warm(workers: list[Worker], cases: list[Case], started: float) -> tuple[autotuning.Winners, dict[Any, Known]]:
    winners = _tune(workers, cases)
    print(f"Tuned {len(winners)} of the peers' kernels after {time.monotonic() - started:.0f} s.", flush=True)
    known = _rehearse(workers, cases, winners)
    checked = sum(found.facts is not None for found in known.values())
    print(f"Compiled and checked {checked} of {len(cases)} cases after {time.monotonic() - started:.0f} s.", flush=True)
    return winners, known


def run(cases: list[Case], jobs: int, path: Path | None) -> dict[str, Any]:
    """Time the cases one after another. One that fails is reported, and has no row."""
    started, set_up = time.monotonic(), partial(measuring.set_up, jobs > 1)
    with closing(Worker(set_up)) as timer:
        with ExitStack() as stack:
            workers = [stack.enter_context(closing(Worker(set_up))) for _ in range(jobs if jobs > 1 else 0)]
            results: dict[str, Any] = timer.call(measuring.machine) | {"cases": []}
            winners, known = _warm(workers, cases, started) if workers else ({}, {})
            with ThreadPoolExecutor() as threads:  # each takes seconds to end
                list(threads.map(Worker.close, workers))
        for case in cases:
            try:
                task = partial(measuring.measure, case.name, winners)
                results["cases"].append(without_failing_peers(timer, task, known.get(case.name, Known())))
                print(bars.line(results["cases"][-1], results["limits"]), flush=True)
            except WorkError as error:
                print(f"FAILED {case.op}, {case.label}\n{error.trace}", flush=True)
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
