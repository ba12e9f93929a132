"""Special registers such as `%tid.x`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort

SM_COUNT = 132


def _axis(linear: np.ndarray, extents: tuple[int, int, int], axis: int) -> np.ndarray:
    if extents[axis] == 1:
        return np.zeros(1, np.uint32)
    return linear // (1, extents[0], extents[0] * extents[1])[axis] % extents[axis]


def _per_block(c: Cohort, values: np.ndarray) -> np.ndarray:
    return values if len(values) == 1 else values.astype(np.uint32).take(c.slot)


def _axes(axis: int) -> dict[str, Callable[[Cohort], np.ndarray | int]]:
    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda c: _axis(c.tid.astype(np.uint32), c.wave.launch.block, axis),
        f"%ntid.{name}": lambda c: c.wave.launch.block[axis],
        f"%ctaid.{name}": lambda c: _per_block(c, _axis(c.wave.blocks, c.wave.launch.grid, axis)),
        f"%nctaid.{name}": lambda c: c.wave.launch.grid[axis],
    }


# These never change, so the cohort of all threads computes each once.
FIXED: dict[str, Callable[[Cohort], np.ndarray | int]] = {
    **_axes(0),
    **_axes(1),
    **_axes(2),
    "%laneid": lambda c: c.lane,
    "%warpid": lambda c: c.tid >> 5,
    "%nwarpid": lambda c: 64,
    "%smid": lambda c: _per_block(c, c.wave.blocks % SM_COUNT),
    "%nsmid": lambda c: SM_COUNT,
    "%lanemask_eq": lambda c: 1 << c.lane,
    "%lanemask_lt": lambda c: (1 << c.lane) - 1,
    "%lanemask_le": lambda c: (2 << c.lane) - 1,
    "%lanemask_gt": lambda c: -(2 << c.lane),
    "%lanemask_ge": lambda c: -(1 << c.lane),
    "%dynamic_smem_size": lambda c: c.wave.launch.shared_bytes,
    "%cluster_ctarank": lambda c: 0,
    "%cluster_nctarank": lambda c: 1,
}


def _clock(c: Cohort) -> np.ndarray:
    c.wave.version += 1  # a loop that waits for the clock is not stuck
    return np.array([c.wave.steps], np.uint64)


def special_register(name: str) -> Callable[[Cohort], np.ndarray] | None:
    if name in ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"):
        return _clock
    return (lambda c: c[name]) if name in FIXED else None
