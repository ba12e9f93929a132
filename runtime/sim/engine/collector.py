"""Pauses Python's cycle collector.

Parsing and decoding make many long-lived objects and no cyclic garbage. Each full collection that they would set off
walks the whole process, which is slow once torch or Hypothesis is loaded.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
