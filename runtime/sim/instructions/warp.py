"""Warp collectives: shuffles, votes, matches and reductions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.lanes import FULL, LANE_BITS, by_lane, members_gate, source_lanes
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.sanitizer.clocks import clocks_of

_UNDEFINED = 0x7F7F7F7F  # what a shuffle from an absent lane gives: large as an integer and as a float


@instruction("activemask")
def _active_mask(op: Decoder) -> Step:
    write = op.target(0, op.need("b32"))
    return lambda c: write(c, np.array([FULL], np.uint32) if c.whole_warps else c.lanes_present[c.warp])


@instruction("bar.warp.sync", first="read", gate=members_gate)
def _sync_warp(op: Decoder) -> Step:
    return lambda c: clocks_of(c).sync_warps(c)


@instruction("elect.sync", gate=members_gate)
def _elect(op: Decoder) -> Step:
    (leader, elected), mask = op.items(0), op.source(1, "b32")
    write_leader, write_elected = op.target(leader, "b32"), op.target(elected, "pred")

    def step(c: Cohort) -> None:
        lanes = mask(c) & c.lanes_present[c.warp]
        lowest = np.bitwise_count(~lanes & lanes - 1)
        write_leader(c, lowest.astype(np.uint32))
        write_elected(c, lowest == c.lane)
        clocks_of(c).converge(c)

    return step


@instruction("shfl.sync", gate=members_gate)
def _shuffle(op: Decoder) -> Step:
    mode, name = op.need("up", "down", "bfly", "idx"), op.need("b32")
    to, *flag = op.items(0)
    write, write_valid = op.target(to, name), op.target(flag[0], "pred") if flag and op.is_used(flag[0]) else None
    a, b, control, mask = op.source(1, name), op.source(2, "s32"), op.source(3, "s32"), op.source(4, name)
    patterns: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def step(c: Cohort) -> None:
        values, delta, bounds, members = a(c), b(c), control(c), mask(c)
        clocks_of(c).converge(c)
        if len(delta) == len(bounds) == len(members) == 1 and members[0] == FULL and c.whole_warps:
            key = delta.item() & 31, bounds.item()
            if key not in patterns:
                patterns[key] = source_lanes(mode, np.arange(32), delta, bounds)
            source, valid = patterns[key]
            write(c, values if len(values) == 1 else values.reshape(-1, 32).take(source, axis=1).ravel())
            valid = np.tile(valid, c.size // 32) if write_valid else valid
        else:
            source, valid = source_lanes(mode, c.lane, delta, bounds)
            fetched = by_lane(c, values, _UNDEFINED)[c.ids - c.lane + source]
            write(c, np.where(members & LANE_BITS[source], fetched, _UNDEFINED))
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
        clocks_of(c).converge(c)

    return step


def _peers(c: Cohort, values: np.ndarray) -> np.ndarray:
    """Return, for each thread, the values of its warp's 32 lanes."""
    return by_lane(c, values).reshape(-1, 32)[c.warp]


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
        clocks_of(c).converge(c)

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
            inside = (members & c.lanes_present[c.warp])[:, None] & LANE_BITS != 0
            neutral = 0 if operation in ("add", "xor") else values[:, None]
            write(c, reduce(np.where(inside, _peers(c, values), neutral), axis=1, dtype=values.dtype))
        clocks_of(c).converge(c)

    return step
