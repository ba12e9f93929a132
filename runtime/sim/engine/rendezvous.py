"""Lanes that meet in a warp collective from different places in the code, as they may since Volta."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.lanes import members_gate
from opspec.runtime.sim.engine.routine import Block
from opspec.runtime.sim.engine.table import lookup
from opspec.runtime.sim.ptx.syntax import DTYPES, Register, Vector

_RESULTS = 2  # a value and a predicate; the sources take the registers after these


def rendezvous(parked: dict[Block, Cohort]) -> list[tuple[Block, Cohort]]:
    """Run a collective that is complete across several gates. Remove and return the threads that took part."""
    for opcode in dict.fromkeys(block.first.opcode for block in parked):
        definition = lookup(opcode)
        blocks = [block for block in parked if block.first.opcode == opcode]
        if definition and definition.gate is members_gate and len(blocks) > 1 and (met := _meet(blocks, parked)):
            return met
    return []


def _meet(blocks: list[Block], parked: dict[Block, Cohort]) -> list[tuple[Block, Cohort]]:
    site, routine = blocks[0].first, blocks[0].routine
    definition = lookup(site.opcode)
    assert definition
    ops = [Decoder(block.first, definition.mnemonic, block.routine, -1) for block in blocks]
    cohorts = [parked[block] for block in blocks]
    ids = np.concatenate([c.ids for c in cohorts])
    order = ids.argsort()
    joint = Cohort(cohorts[0].wave, ids[order])

    # One stand-in instruction, whose registers hold each site's operands.
    skip = int(definition.first == "written")
    sources = []
    for position in range(skip, len(site.operands)):
        name = "b32"
        if position == 1 and site.opcode.startswith(("vote", "match")):
            name = "pred" if site.opcode.startswith("vote") else site.opcode.rpartition(".")[2]
        values = [c.full(op.source(position, name)(c)) for op, c in zip(ops, cohorts, strict=True)]
        sources.append(Register(_RESULTS + position, DTYPES[name]))
        joint[routine.base + _RESULTS + position] = np.concatenate(values)[order]
    types = ["pred" if site.opcode.endswith("pred") else "b32", "pred"]
    results = Vector(tuple(Register(number, DTYPES[name]) for number, name in enumerate(types)))
    operands = (*[results.items[0] if site.opcode.startswith(("vote", "redux")) else results] * skip, *sources)
    stand_in = Decoder(replace(site, operands=operands), definition.mnemonic, routine, -1)
    passing = np.flatnonzero(np.broadcast_to(members_gate(stand_in)(joint), joint.size))
    if not len(passing):
        return []
    joint = joint.subset(passing)
    definition.decode(stand_in)(joint)

    met = []
    for block, op, c in zip(blocks, ops, cohorts, strict=True):
        going = np.isin(c.ids, joint.ids)
        if going.all():
            del parked[block]
        elif going.any():
            c, parked[block] = c.split(going, block.live)
        else:
            continue
        for number, item in enumerate(op.items(0) if skip else ()):
            op.target(item, types[number])(c, joint.full(joint[routine.base + number])[joint.ids.searchsorted(c.ids)])
        met.append((block, c))
    return met
