"""What `check` and `fuzz` share: their options, and a process for each op."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Annotated, TypeVar

import typer

from opspec.cli.targets import find
from opspec.errors import Error
from opspec.operation import Operation
from opspec.runtime import settings
from opspec.testing.report import Report

T = TypeVar("T")
_Task = tuple[Callable[[Operation, T], Report], Sequence[str] | None, int, T]

BackendName = Annotated[
    str | None,
    typer.Option("--backend", help="sim, gpu, or both to compare them. The default is a GPU if there is one."),
]
Arch = Annotated[str | None, typer.Option(help="As sm_80. The default is the GPU's, or the simulator's.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=V1,V2", help="Narrow a dtype, flag, optional input, static size, Param or variant."
    ),
]
Strict = Annotated[bool, typer.Option("--strict", help="Also exit with 1 on a note, or if a check is incomplete.")]
Jobs = Annotated[int, typer.Option(min=1, help="How many ops to run at once, each in a process of its own.")]


def over_ops(
    work: Callable[[Operation, T], Report], targets: Sequence[str] | None, options: Sequence[T | None], jobs: int
) -> Iterator[Report]:
    """Yield each op's report, in order. `options` has an entry for each, or None to leave it out."""
    tasks = [(work, targets, index, entry) for index, entry in enumerate(options) if entry is not None]
    while tasks and (jobs == 1 or len(tasks) == 1):
        report = _work_on(tasks.pop(0))
        yield report
        if report.failure and report.failure.kind == "device":
            break  # a fault on the GPU spoils this process for the ops after it
    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(_work_apart, tasks)
    finally:
        threads.shutdown(cancel_futures=True)


def _work_apart(task: _Task[T]) -> Report:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_work_on, task).result()
        except BrokenExecutor:
            raise Error(
                f"The process for {find(task[1])[task[2]].__name__} died. Try it alone, with --jobs 1."
            ) from None


def _work_on(task: _Task[T]) -> Report:
    work, targets, index, options = task
    # Hypothesis would otherwise leave a folder of its own wherever the command is run.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(settings.cache_folder() / "hypothesis"))
    return work(find(targets)[index], options)
