"""A process to do the GPU's work in. A kernel that faults spoils its process, so the run goes on in a new one."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

_running_peer: Any = None  # in a worker: shared memory, which outlives a crash


class WorkError(Exception):
    """`peer` names the peer that was running, and is empty if the failure is ours."""

    def __init__(self, peer: str, reason: str, trace: str) -> None:
        super().__init__(reason)
        self.peer, self.reason, self.trace = peer, reason, trace


@contextmanager
def running(peer: str) -> Iterator[None]:
    """Hold a peer responsible for an exception or a crash in this context."""
    blame(peer)
    yield
    blame("")


def blame(peer: str) -> None:
    if _running_peer is not None:
        _running_peer.value = peer.encode()


def _start(running_peer: Any, setup: Callable[[], None]) -> None:
    global _running_peer
    _running_peer = running_peer
    setup()


class Worker:
    """It starts at once, and calls `setup` first."""

    def __init__(self, setup: Callable[[], None]) -> None:
        self._setup, self._context = setup, multiprocessing.get_context("spawn")
        self._peer = self._context.Array("c", 256, lock=False)
        self._open()

    def _open(self) -> None:
        self._process = ProcessPoolExecutor(1, self._context, _start, (self._peer, self._setup))
        self._process.submit(int)

    def close(self) -> None:
        self._process.shutdown()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raise WorkError if it fails. Only a failed check is sure to leave CUDA usable, and keeps the process."""
        self._peer.value = b""
        try:
            return self._process.submit(function, *arguments).result()
        except Exception as error:
            said = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            reason = "it ended its process" if isinstance(error, BrokenProcessPool) else said
            failure = WorkError(self._peer.value.decode(), reason, traceback.format_exc())
            if not isinstance(error, AssertionError):
                self.close()
                self._open()
            raise failure from None
