"""Keep memory for as long as the GPU may use it, without making the caller wait."""

import atexit
import ctypes
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from opspec.runtime.gpu import driver

_MOVE, _NO_DESTRUCTOR_SYNC, _CAPTURE_ACTIVE = 1, 1, 1
_MOST_HELD, _MOST_HELD_BYTES = 1024, 2**28
_kept_for_graphs: dict[int, tuple[Any, object]] = {}  # a semaphore that is posted when its graph is gone; its memory


@functools.cache
def _dropped() -> "queue.SimpleQueue[tuple[int, Callable[[], object]] | None]":
    """Sizes, each with the function that frees its memory. A thread calls those once enough has come together."""
    dropped: queue.SimpleQueue[Any] = queue.SimpleQueue()  # finalizers may put, unlike with most queues

    def work() -> None:
        held: list[tuple[int, Callable[[], object]]] = []
        while item := dropped.get():
            held.append(item)
            if len(held) >= _MOST_HELD or sum(size for size, _ in held) >= _MOST_HELD_BYTES:
                for _, free in held:
                    free()
                held.clear()

    thread = threading.Thread(target=work, name="opspec-free", daemon=True)
    thread.start()
    atexit.register(thread.join)
    atexit.register(dropped.put, None)
    return dropped


def freeing_later(size: int, free: Callable[[], object]) -> Callable[[], None]:
    """A finalizer that leaves `free` to another thread, and to a later batch.

    `cuMemFree` waits for all work on the GPU, and meanwhile holds up the launches of every thread.
    """
    return functools.partial(_dropped().put, (size, free))


def free_now() -> None:
    done = threading.Event()
    freeing_later(_MOST_HELD_BYTES, done.set)()
    done.wait()


def keep_for_graph(stream: int, memory: object) -> None:
    """Hold `memory` until the graph that this stream is capturing, and every instance of it, is destroyed."""
    libc, status = ctypes.CDLL(None), ctypes.c_int()
    graph, user_object = ctypes.c_void_p(), ctypes.c_void_p()
    for key, (semaphore, _) in list(_kept_for_graphs.items()):
        if libc.sem_trywait(semaphore) == 0:
            del _kept_for_graphs[key]
    ref = ctypes.byref
    driver.call_raw("cuStreamGetCaptureInfo", ctypes.c_void_p(stream), ref(status), None, ref(graph), None, None)
    if status.value == _CAPTURE_ACTIVE:
        semaphore = (ctypes.c_uint64 * 4)()
        libc.sem_init(semaphore, 0, 0)
        _kept_for_graphs[id(semaphore)] = semaphore, memory
        # The driver calls the destructor from a thread of its own, which must not wait for Python's lock.
        driver.call_raw("cuUserObjectCreate", ref(user_object), semaphore, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
        driver.call_raw("cuGraphRetainUserObject", graph, user_object, 1, _MOVE)
