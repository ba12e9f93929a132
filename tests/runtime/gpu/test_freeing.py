import threading

import pytest

from opspec.runtime.gpu import lifetimes


@pytest.mark.parametrize(("size", "count"), [(2**27, 2), (1, 1024)])
def test_dropped_memory_is_freed_once_enough_has_come_together(size, count):
    lifetimes.free_now()
    freed = threading.Semaphore(0)
    drop = lifetimes.freeing_later(size, freed.release)
    for _ in range(count - 1):
        drop()
    assert not freed.acquire(timeout=0.1)
    drop()
    assert all(freed.acquire(timeout=60) for _ in range(count))


def test_an_allocation_that_fails_can_have_all_of_it_freed():
    freed = threading.Event()
    lifetimes.freeing_later(1, freed.set)()
    lifetimes.free_now()
    assert freed.is_set()
