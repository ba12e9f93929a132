"""Compile and check cases in several processes, so that the one that times them finds every cache warm."""

import gc
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import torch
from torch._inductor import config

from benchmarks.cases import Case, all_cases

_LARGE_AT_ONCE = 2  # each may hold tens of gigabytes
_room_for_large: AbstractContextManager = nullcontext()


def keep_tuning_private() -> None:
    """Inductor would store the configurations that won while processes shared the GPU, to the peers' cost."""
    config.autotune_local_cache = False


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _start(room_for_large: AbstractContextManager) -> None:
    global _room_for_large
    _room_for_large = room_for_large
    keep_tuning_private()
    config.compile_threads = 1


def _rehearse(case: Case) -> dict[str, float]:
    torch.manual_seed(0)
    contest = case.prepare()
    contest.check()
    for function in (contest.ours, *contest.peers.values()):
        function()
    torch.cuda.synchronize()
    return dict(contest.facts)


def _warm(name: tuple[str, str]) -> dict[str, float] | None:
    (case,) = (case for case in all_cases() if case.name == name)
    with _room_for_large if case.kind == "large" else nullcontext():
        try:
            facts = _rehearse(case)
        except Exception:  # perhaps only for want of memory; the timing process checks it again, and reports
            facts = None
        release_memory()
    return facts


def warm(cases: Sequence[Case], jobs: int) -> dict[tuple[str, str], dict[str, float]]:
    """Return the facts of each case whose check passed. Cases of host time are left alone: some time a cold cache."""
    config.compile_threads = 1  # this process will find the kernels compiled, and needs no pool of its own
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, _start, (context.Semaphore(_LARGE_AT_ONCE),)) as pool:
        pending = {case.name: pool.submit(_warm, case.name) for case in cases if case.clock == "device"}
    finished = {name: future.result() for name, future in pending.items() if not future.exception()}
    return {name: facts for name, facts in finished.items() if facts is not None}
