"""Warp collectives: shuffles, votes, matches and reductions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.table import Gate, Step, instruction

FULL = 0xFFFFFFFF
_UNDEFINED = 0x7F7F7F7F  # what a shuffle from an absent lane gives: large as an integer and as a float
_LANE_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


def members_gate(op: Decoder) -> Gate:
    """Wait for the lanes named by the last operand, except those that have exited."""
    read = op.source(len(op.operands) - 1, "b32")

    def gate(c: Cohort) -> bool | np.ndarray:
        mask = read(c)
        if len(mask) == 1 and mask[0] == FULL and c.whole_warps:
            return True
        if np.count_nonzero(outside := mask & _LANE_BITS[c.lane] == 0):
            named = int(c.full(mask)[outside.argmax()])
            raise c.fault(outside, f"the member mask {named:#010x} leaves out this thread's own lane")
        return mask & (c.wave.alive_lanes & ~c.lanes_present)[c.warp] == 0

    return gate


def whole_warp_gate(op: Decoder) -> Gate:
    """Wait for all 32 lanes, for an instruction that is undefined without them."""

    def gate(c: Cohort) -> bool | np.ndarray:
        if c.whole_warps:
            return True
        if np.count_nonzero(short := c.wave.alive_lanes[c.warp] != FULL):
            raise c.fault(short, "divergent warp: all 32 lanes must run this instruction, but some have exited")
        return c.lanes_present[c.warp] == FULL

    return gate


def _by_lane(c: Cohort, values: np.ndarray, absent: int = 0) -> np.ndarray:
    """Spread values over every lane of the wave."""
    spread = np.full(c.wave.size, absent, values.dtype)
    spread[c.ids] = values
    return spread


@instruction("activemask")
def _active_mask(op: Decoder) -> Step:
    write = op.target(0, op.need("b32"))
    return lambda c: write(c, np.array([FULL], np.uint32) if c.whole_warps else c.lanes_present[c.warp])


@instruction("bar.warp.sync", first="read", gate=members_gate)
def _sync_warp(op: Decoder) -> Step:
    return lambda c: c.wave.clocks.sync_warps(c)


@instruction("elect.sync", gate=members_gate)
def _elect(op: Decoder) -> Step:
    (leader, elected), mask = op.items(0), op.source(1, "b32")
    write_leader, write_elected = op.target(leader, "b32"), op.target(elected, "pred")

    def step(c: Cohort) -> None:
        lanes = mask(c) & c.lanes_present[c.warp]
        lowest = np.bitwise_count(~lanes & lanes - 1)
        write_leader(c, lowest.astype(np.uint32))
        write_elected(c, lowest == c.lane)
        c.wave.clocks.converge(c)

    return step


def _source_lanes(mode: str, lane: np.ndarray, b: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    b, segment = b & 31, control >> 8 & 31
    bound = lane & segment | control & 31 & ~segment
    if mode == "idx":
        source = lane & segment | b & ~segment
    else:
        source = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), valid


@instruction("shfl.sync", gate=members_gate)
def _shuffle(op: Decoder) -> Step:
    mode, name = op.need("up", "down", "bfly", "idx"), op.need("b32")
    to, *flag = op.items(0)
    write, write_valid = op.target(to, name), op.target(flag[0], "pred") if flag and op.is_used(flag[0]) else None
    a, b, control, mask = op.source(1, name), op.source(2, "s32"), op.source(3, "s32"), op.source(4, name)
    patterns: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def step(c: Cohort) -> None:
        values, delta, bounds, members = a(c), b(c), control(c), mask(c)
        c.wave.clocks.converge(c)
        if len(delta) == len(bounds) == len(members) == 1 and members[0] == FULL and c.whole_warps:
            key = delta.item() & 31, bounds.item()
            if key not in patterns:
                patterns[key] = _source_lanes(mode, np.arange(32), delta, bounds)
            source, valid = patterns[key]
            write(c, values if len(values) == 1 else values.reshape(-1, 32).take(source, axis=1).ravel())
            valid = np.tile(valid, c.size // 32) if write_valid else valid
        else:
            source, valid = _source_lanes(mode, c.lane, delta, bounds)
            fetched = _by_lane(c, values, _UNDEFINED)[c.ids - c.lane + source]
            write(c, np.where(members & _LANE_BITS[source], fetched, _UNDEFINED))
        if write_valid:
            write_valid(c, valid)

    return step


@instruction("vote.sync", gate=members_gate)
def _vote(op: Decoder) -> Step:
    outcomes: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "ballot": lambda ayes, voters: ayes,
        "any": lambda ayes, voters: ayes != 0,
        "all": lambda ayes, voters: ayes == voters,
        "uni": lambda ayes, voters: (ayes == voters) | (ayes == 0),
    }
    outcome, write = outcomes[op.need(*outcomes)], op.target(0, op.need("b32", "pred"))
    votes, mask = op.source(1, "pred"), op.source(2, "b32")

    def step(c: Cohort) -> None:
        voters = mask(c) & c.lanes_present[c.warp]
        write(c, outcome(c.lane_masks(votes(c))[c.warp] & voters, voters))
        c.wave.clocks.converge(c)

    return step


def _peers(c: Cohort, values: np.ndarray) -> np.ndarray:
    """Return, for each thread, the values of its warp's 32 lanes."""
    return _by_lane(c, values).reshape(-1, 32)[c.warp]


@instruction("match", gate=members_gate)
def _match(op: Decoder) -> Step:
    everyone, _, name = op.need("any", "all") == "all", op.need("sync"), op.need("b32", "b64")
    to, *flag = op.items(0)
    write, write_flag = op.target(to, "b32"), op.target(flag[0], "pred") if flag else None
    read, mask = op.source(1, name), op.source(2, "b32")

    def step(c: Cohort) -> None:
        values, members = read(c), mask(c) & c.lanes_present[c.warp]
        equal = np.packbits(_peers(c, values) == values[:, None], bitorder="little").view(np.uint32) & members
        write(c, equal * (equal == members) if everyone else equal)
        if write_flag:
            write_flag(c, equal == members)
        c.wave.clocks.converge(c)

    return step


@instruction("redux.sync", gate=members_gate)
def _reduce(op: Decoder) -> Step:
    operations = {
        "add": np.add,
        "min": np.minimum,
        "max": np.maximum,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }
    operation, name = op.need(*operations), op.need("u32", "s32", "b32")
    reduce, write, read, mask = (
        operations[operation].reduce,
        op.target(0, name),
        op.source(1, name),
        op.source(2, "b32"),
    )

    def step(c: Cohort) -> None:
        values, members = c.full(read(c)), mask(c)
        if len(members) == 1 and members[0] == FULL and c.whole_warps:
            write(c, reduce(values.reshape(-1, 32), axis=1, dtype=values.dtype).repeat(32))
        else:
            inside = (members & c.lanes_present[c.warp])[:, None] & _LANE_BITS != 0
            neutral = 0 if operation in ("add", "xor") else values[:, None]
            write(c, reduce(np.where(inside, _peers(c, values), neutral), axis=1, dtype=values.dtype))
        c.wave.clocks.converge(c)

    return step
