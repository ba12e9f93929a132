"""Special registers such as `%tid.x`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.layout import GRID_WORKSPACE, segment_start
from opspec.runtime.sim.engine.order import Extents
from opspec.runtime.sim.engine.wave import Wave

SM_COUNT = 132
CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
_Value = Callable[[Wave], np.ndarray | int]  # one for each thread of the wave, or one for all


def _axis(linear: np.ndarray, extents: Extents, axis: int) -> np.ndarray:
    if extents[axis] == 1:
        return np.zeros(1, np.uint32)
    return linear // (1, extents[0], extents[0] * extents[1])[axis] % extents[axis]


def _per_block(wave: Wave, values: np.ndarray) -> np.ndarray:
    return values if len(values) == 1 else values.astype(np.uint32).take(wave.slots)


def _axes(axis: int) -> dict[str, _Value]:
    def block_index(wave: Wave) -> np.ndarray:
        return _per_block(wave, _axis(wave.blocks, wave.launch.grid, axis))

    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda wave: _axis(wave.tids.astype(np.uint32), wave.launch.block, axis),
        f"%ntid.{name}": lambda wave: wave.launch.block[axis],
        f"%ctaid.{name}": block_index,
        f"%nctaid.{name}": lambda wave: wave.launch.grid[axis],
        f"%clusterid.{name}": lambda wave: block_index(wave) // wave.launch.order.cluster[axis],
        f"%nclusterid.{name}": lambda wave: wave.launch.order.clusters[axis],
        f"%cluster_ctaid.{name}": lambda wave: block_index(wave) % wave.launch.order.cluster[axis],
        f"%cluster_nctaid.{name}": lambda wave: wave.launch.order.cluster[axis],
    }


def _grid_workspace(wave: Wave) -> int:
    """The driver gives a cooperative launch some memory for its barrier, and any other a null pointer."""
    return segment_start(GRID_WORKSPACE) * wave.launch.cooperative


# These never change, so the cohort of all threads computes each once.
FIXED: dict[str, _Value] = {
    **_axes(0),
    **_axes(1),
    **_axes(2),
    "%laneid": lambda wave: wave.tids & 31,
    "%warpid": lambda wave: wave.tids >> 5,
    "%nwarpid": lambda wave: 64,
    "%smid": lambda wave: _per_block(wave, wave.blocks % SM_COUNT),
    "%nsmid": lambda wave: SM_COUNT,
    "%lanemask_eq": lambda wave: 1 << (wave.tids & 31),
    "%lanemask_lt": lambda wave: (1 << (wave.tids & 31)) - 1,
    "%lanemask_le": lambda wave: (2 << (wave.tids & 31)) - 1,
    "%lanemask_gt": lambda wave: -(2 << (wave.tids & 31)),
    "%lanemask_ge": lambda wave: -(1 << (wave.tids & 31)),
    "%dynamic_smem_size": lambda wave: wave.launch.shared_bytes,
    "%cluster_ctarank": lambda wave: wave.slots % wave.launch.cluster_size if wave.launch.cluster_size > 1 else 0,
    "%cluster_nctarank": lambda wave: wave.launch.cluster_size,
    "%is_explicit_cluster": lambda wave: int(wave.launch.cluster_size > 1),
    "%envreg1": lambda wave: _grid_workspace(wave) >> 32,
    "%envreg2": lambda wave: _grid_workspace(wave) & 0xFFFFFFFF,
}


def fixed_value(name: str, wave: Wave, ids: np.ndarray) -> np.ndarray:
    values = np.atleast_1d(FIXED[name](wave)).astype(np.uint32, copy=False)
    return values if len(values) in (1, len(ids)) else values.take(ids)


def clock(wave: Wave) -> np.ndarray:
    wave.version += 1  # a loop that waits for the clock is not stuck
    return np.array([wave.steps], np.uint64)
