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
_kept_for_graphs: dict[int, tuple[Any, object]] = {}  # a semaphore that is posted when its graph is gone; its memory


@functools.cache
def background() -> "queue.SimpleQueue[Callable[[], object] | None]":
    """Functions that are put here run in another thread. Freeing device memory waits for all work on the GPU."""
    tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()  # finalizers may put, unlike most

    def work() -> None:
        while task := tasks.get():
            task()

    thread = threading.Thread(target=work, name="opspec-free", daemon=True)
    thread.start()
    atexit.register(thread.join)
    atexit.register(tasks.put, None)
    return tasks


def finish_background() -> None:
    done = threading.Event()
    background().put(done.set)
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
