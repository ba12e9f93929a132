"""Which lanes a warp collective waits for, and which lane a shuffle reads."""

from __future__ import annotations

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Gate
from opspec.runtime.sim.engine.decoder import Decoder

FULL = 0xFFFFFFFF
LANE_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


def members_gate(op: Decoder) -> Gate:
    """Wait for the lanes named by the last operand, except those that have exited."""
    read = op.source(len(op.operands) - 1, "b32")

    def gate(c: Cohort) -> bool | np.ndarray:
        mask = read(c)
        if len(mask) == 1 and mask[0] == FULL and c.whole_warps:
            return True
        if np.count_nonzero(outside := mask & LANE_BITS[c.lane] == 0):
            named = int(c.full(mask)[outside.argmax()])
            raise c.fault(outside, "operand", f"the member mask {named:#010x} leaves out this thread's own lane")
        return mask & (c.wave.alive_lanes & ~c.lanes_present)[c.warp] == 0

    return gate


def whole_warp_gate(op: Decoder) -> Gate:
    """Wait for all 32 lanes, for an instruction that is undefined without them."""

    def gate(c: Cohort) -> bool | np.ndarray:
        if c.whole_warps:
            return True
        if np.count_nonzero(short := c.wave.alive_lanes[c.warp] != FULL):
            raise c.fault(
                short, "divergence", "divergent warp: all 32 lanes must run this instruction, but some have exited"
            )
        return c.lanes_present[c.warp] == FULL

    return gate


def by_lane(c: Cohort, values: np.ndarray, absent: int = 0) -> np.ndarray:
    """Spread values over every lane of the wave."""
    spread = np.full(c.wave.size, absent, values.dtype)
    spread[c.ids] = values
    return spread


def source_lanes(mode: str, lane: np.ndarray, b: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lane that each reads, and whether that was in range; if not, it reads its own value."""
    b, segment = b & 31, control >> 8 & 31
    bound = lane & segment | control & 31 & ~segment
    if mode == "idx":
        source = lane & segment | b & ~segment
    else:
        source = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), valid
