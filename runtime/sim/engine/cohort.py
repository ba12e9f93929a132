"""Threads that are at the same instruction, with their registers.

A register is one array with an element for each thread, or with a single element while all agree. Arrays are never
changed in place. A branch makes child cohorts, which fetch registers from their parent on first use and hand back
only those they wrote, so instructions never see a mask and divergence costs little.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from opspec.runtime.sim.engine.findings import Kind, ThreadFault
from opspec.runtime.sim.engine.special import fixed_value
from opspec.runtime.sim.engine.wave import Wave
from opspec.runtime.sim.ptx.formats import bits_of
from opspec.runtime.sim.ptx.syntax import members

_MAX_DEPTH = 8
_WARP_SHIFT = np.array(5)
_T = TypeVar("_T")


class Pointers:
    """An address for each thread, or one for all, with what the checks need to know about them."""

    __slots__ = ("bits", "high", "indices", "low", "register", "values")

    def __init__(self, register: np.ndarray) -> None:
        self.register = register
        self.values = values = (
            register.view(np.int64) if register.itemsize == 8 else register.view(np.int32).astype(np.int64)
        )
        if len(values) == 1:
            self.low = self.high = self.bits = values.item()
        else:
            self.low, self.high = values.item(values.argmin()), values.item(values.argmax())
            self.bits = int(np.bitwise_or.reduce(values))
        self.indices: dict[tuple[object, int], np.ndarray] = {}  # by region and size of access


class _Derived(Generic[_T]):
    """A `cached_property` without the lock that Python 3.11 takes, which costs more than most of these do."""

    def __init__(self, compute: Callable[[Cohort], _T]) -> None:
        self.compute = compute

    def __get__(self, c: Cohort, owner: object = None) -> _T:
        value = c.__dict__[self.compute.__name__] = self.compute(c)
        return value


class Cohort(dict[int | str, np.ndarray]):
    """Maps a register's key, or a special register's name, to its values.

    `ids` are the threads' numbers in the wave, ascending: `slot * wave.width + tid`, where a slot is a resident
    block, and the width is the size of a block rounded up to whole warps.
    """

    def __init__(self, wave: Wave, ids: np.ndarray, parent: Cohort | None = None, pick: np.ndarray | None = None):
        self.wave = wave
        self.ids = ids
        self.size = len(ids)
        self.parent = parent
        self.pick = ids if pick is None else pick  # where these threads are in the parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.dirty = 0  # registers that are newer here than in the parent
        self.pointers: dict[int, Pointers] = {}

    def __missing__(self, key: int | str) -> np.ndarray:
        if self.parent is None:
            value = fixed_value(key, self.wave, self.ids) if isinstance(key, str) else self._unset(key)
        else:
            value = self.parent[key]
            if len(value) > 1:
                value = value.take(self.pick)
        self[key] = value
        return value

    def _unset(self, key: int) -> np.ndarray:
        """Not zero, or a variable that was never initialised would pass for one that was."""
        dtype = np.dtype(self.wave.launch.kernel.register_dtypes[key])
        return np.zeros(1, bool) if dtype.kind == "b" else np.full(dtype.itemsize, 0x7B, np.uint8).view(dtype)

    @_Derived
    def slot(self) -> np.ndarray:
        return self.wave.slots.take(self.ids)

    @_Derived
    def tid(self) -> np.ndarray:
        return self.wave.tids.take(self.ids)

    @_Derived
    def warp(self) -> np.ndarray:
        """Each thread's warp, numbered through the whole wave."""
        return self.ids >> _WARP_SHIFT

    @_Derived
    def lane(self) -> np.ndarray:
        return self.ids & 31

    @_Derived
    def actor(self) -> np.ndarray:
        """Each thread's name in the race detector: its block's place in the launch, and its number in the block."""
        return self.wave.actors.take(self.ids)

    @_Derived
    def whole_warps(self) -> bool:
        if self.size % 32:
            return False
        return [first + 31 for first in self.ids[::32].tolist() if not first % 32] == self.ids[31::32].tolist()

    @_Derived
    def warps(self) -> np.ndarray:
        """The distinct warps."""
        return self.ids[::32] >> 5 if self.whole_warps else np.flatnonzero(self.lanes_present)

    @_Derived
    def lanes_present(self) -> np.ndarray:
        """For every warp of the wave, a mask of its lanes that are in this cohort."""
        return self.lane_masks(np.ones(1, bool))

    def lane_masks(self, chosen: np.ndarray) -> np.ndarray:
        """Return, for every warp of the wave, a mask of its lanes that are in this cohort and chosen."""
        flags = np.zeros(self.wave.size, bool)
        flags[self.ids] = chosen
        return np.packbits(flags, bitorder="little").view(np.uint32)

    def full(self, value: np.ndarray) -> np.ndarray:
        """Give a value one element for each thread, even if it is uniform."""
        return value if len(value) == self.size else value.repeat(self.size, axis=0)

    def subset(self, pick: np.ndarray) -> Cohort:
        """Return the threads at these positions. Repeat a position to let a thread make several accesses at once."""
        return Cohort(self.wave, self.ids.take(pick), self, pick)

    def fault(self, where: np.ndarray | int, kind: Kind, message: str) -> ThreadFault:
        """Blame the thread at a position, or the first in a mask."""
        return ThreadFault(kind, message, int(self.ids[where.argmax() if isinstance(where, np.ndarray) else where]))

    def split(self, mask: np.ndarray, live: int) -> tuple[Cohort, Cohort]:
        """Return the threads in a mask, and the others."""
        if self.depth >= _MAX_DEPTH:
            self._hoist(live)
        return self.subset(mask.nonzero()[0]), self.subset((~mask).nonzero()[0])

    def absorb(self, child: Cohort, keys: list[int]) -> None:
        """Take these registers from a child."""
        for key in keys:
            new, old = child[key], self[key]
            if new is old:
                continue
            if new.dtype != old.dtype:
                new, old = bits_of(new), bits_of(old)
            if len(old) > 1:
                old = old.copy()
            elif len(new) == 1 and new.tobytes() == old.tobytes():
                continue
            else:
                old = old.repeat(self.size)
            old[child.pick] = new
            self[key] = old

    def merge(self, other: Cohort, live: int) -> Cohort:
        """Join two cohorts that have reached the same instruction, where only the `live` registers matter."""
        while self.parent is not other.parent:
            (self if self.depth >= other.depth else other)._hoist(live)
        parent = self.parent
        assert parent is not None
        changed = (self.dirty | other.dirty) & live
        both = members(self.dirty & other.dirty & live)
        agreed = {key: self[key] for key in both if _same_uniform(self[key], other[key])}
        for child in (self, other):
            parent.absorb(child, [key for key in members(child.dirty & live) if key not in agreed])
        parent.dirty |= changed
        if self.size + other.size == parent.size:
            merged = parent
        else:
            merged = parent.subset(np.sort(np.concatenate((self.pick, other.pick)), kind="stable"))
        for key, value in agreed.items():
            merged[key] = value
            merged.dirty |= 1 << key
        return merged

    def _hoist(self, live: int) -> None:
        """Become a child of the grandparent."""
        parent = self.parent
        assert parent is not None
        for key in members(parent.dirty & live & ~self.dirty):
            self[key]  # fetched while it is within reach
        self.dirty |= parent.dirty & live
        self.parent, self.pick, self.depth = parent.parent, parent.pick.take(self.pick), parent.depth


Step = Callable[[Cohort], None]  # runs one instruction
Gate = Callable[[Cohort], bool | np.ndarray]  # tells which threads may run one now


def _same_uniform(a: np.ndarray, b: np.ndarray) -> bool:
    return len(a) == len(b) == 1 and a.dtype == b.dtype and a.tobytes() == b.tobytes()
