"""What a worker does with one case: check it and its peers, and time them."""

import datetime
import gc
import importlib.metadata
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch._inductor import config

from benchmarks import autotuning, timing, worker
from benchmarks.cases import Case, Contest, all_cases
from benchmarks.peers import LessAccurateError, Peer, Timed
from opspec.codegen.cuda import nvrtc

Name = tuple[str, str]
_PACKAGES = ("triton", "mamba_ssm", "causal-conv1d", "fla-core", "vllm", "transformers", "scipy")


@dataclass
class Known:
    """What earlier tries have found out about a case."""

    facts: dict[str, float] | None = None  # those of its checks, once it and all its peers but the absent have passed
    absent: dict[str, str] = field(default_factory=dict)  # why each such peer has no time


def set_up(parallel: bool) -> None:
    config.autotune_local_cache = False  # it would keep what won while processes shared the GPU, to the peers' cost
    if parallel:
        config.compile_threads = 1
    all_cases()


def machine() -> dict[str, Any]:
    found = {
        "card": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "torch": str(torch.__version__),
        "NVRTC": ".".join(map(str, nvrtc.version())),
    }
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {"machine": found, "limits": timing.limits()}


def _case(name: Name) -> Case:
    (case,) = (case for case in all_cases() if case.name == name)
    return case


@contextmanager
def _releasing_memory() -> Iterator[None]:
    try:
        yield
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def tune(names: Sequence[Name], share: int, shares: int) -> autotuning.Times:
    """Time one share of the configurations that these cases' peers choose among."""
    calls = dict.fromkeys(call for name in names for call in _case(name).tuning)
    with _releasing_memory(), autotuning.timing_share(share, shares) as times:
        for call in calls:
            try:
                call()
            except ImportError:
                continue  # each case of that peer says so
            except Exception:
                traceback.print_exc()  # it then tunes itself, or fails, in its cases
    return times


def _started(peer: Peer, checked: bool) -> Timed:
    started = peer.start()
    functions = started if isinstance(started, list) else [started]
    for function in functions:
        if checked:
            function()
        else:
            peer.check(function)
    fastest = functions[0] if len(functions) == 1 else min(functions, key=timing.least_time)
    torch.cuda.synchronize()
    return fastest


def _ready(case: Case, known: Known) -> tuple[Contest, dict[str, Timed], Known]:
    """Return the contest, its peers' functions, and what is known now that all have been checked."""
    torch.manual_seed(0)
    contest, peers, absent = case.prepare(), {}, dict(known.absent)
    if known.facts is None:
        contest.check()
    for function in (contest.ours, *contest.yardsticks.values()):
        function()
    torch.cuda.synchronize()
    for name, peer in contest.peers.items():
        if name in absent:
            continue
        with worker.running(name):
            try:
                peers[name] = _started(peer, checked=known.facts is not None)
            except ImportError as error:
                absent[name] = f"it cannot be imported: {error}"
            except LessAccurateError as error:
                worker.blame("")
                raise AssertionError(str(error)) from None
    return contest, peers, Known({**(known.facts or {}), **contest.facts}, absent)


def rehearse(name: Name, winners: autotuning.Winners, known: Known) -> Known:
    """Compile and check a case, so that the process that times it finds every cache warm."""
    with _releasing_memory(), autotuning.using(winners):
        return _ready(_case(name), known)[2]


def measure(name: Name, winners: autotuning.Winners, known: Known) -> dict[str, Any]:
    with _releasing_memory(), autotuning.using(winners):
        return row_of(_case(name), known)


def row_of(case: Case, known: Known) -> dict[str, Any]:
    contest, peers, known = _ready(case, known)
    host_times = partial(timing.host_times, calls=timing.HOST_CALLS // contest.calls)
    clock = {"device": timing.device_times, "host": host_times, "wall": timing.wall_times}[case.clock]
    times = clock({"opspec": contest.ours, **peers, **contest.yardsticks})
    times = {name: taken / contest.calls for name, taken in times.items()}
    return {
        "op": case.op,
        "case": case.label,
        "kind": case.kind,
        "clock": case.clock,
        "time": times["opspec"],
        "peers": {name: times[name] for name in peers},
        "absent": known.absent,
        "yardsticks": {name: times[name] for name in contest.yardsticks},
        "memory": timing.peak_memory(contest.ours) if case.clock == "device" else None,
        "bytes": contest.bytes_moved,
        "flops": contest.flops,
        "facts": known.facts,
        "bar": case.bar and asdict(case.bar),
    }
