"""Stores that changed nothing, or that agreed with another thread's. A read may race with those and get one value."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opspec.runtime.sim.engine.wave import ACTOR, ACTOR_BITS
from opspec.runtime.sim.sanitizer.history import TIME_SHIFT, time_of

CHANGED = -1


class EqualStore(NamedTuple):
    size: int
    cells: np.ndarray
    actors: np.ndarray
    mark: int
    displaced: np.ndarray  # the stamp of the write that left the same value there before, or CHANGED


def value_is_certain(
    log: list[EqualStore],
    offsets: np.ndarray,
    stamps: np.ndarray,
    readers: np.ndarray,
    ordered: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Mask the reads for which some write of the same value is the reader's own, or is ordered before it.

    `stamps` are the writes that they race with. `ordered` takes stamps, and the numbers of the reads to ask about.
    """
    certain, since = np.zeros(len(stamps), bool), stamps.copy()
    for store in reversed(log):
        live = np.flatnonzero(~certain & (since > 0) & (time_of(since) == store.mark >> TIME_SHIFT))
        if not len(live):
            continue
        keys = store.cells << ACTOR_BITS | store.actors
        order = keys.argsort()
        keys, cells, actors = keys[order], offsets[live] // store.size, readers[live]
        own, mate, anyone = (
            keys.searchsorted(cells << ACTOR_BITS | actor).clip(max=len(keys) - 1)
            for actor in (actors, actors & ~31, 0)
        )
        displaced = np.where(keys[anyone] >> ACTOR_BITS == cells, store.displaced[order[anyone]], CHANGED)
        certain[live] = (
            (keys[own] == cells << ACTOR_BITS | actors)
            | (keys[mate] >> ACTOR_BITS == cells) & ordered(keys[mate] & ACTOR | store.mark, live)
            | (displaced != CHANGED) & ((displaced & ACTOR == actors) | ordered(displaced.clip(min=0), live))
        )
        since[live] = displaced
    return certain
