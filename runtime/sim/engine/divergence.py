"""Tells a thread that skips a barrier, which is a fault, from one that returns early, which is allowed."""

from __future__ import annotations

from functools import lru_cache

from opspec.runtime.sim.engine.routine import Block
from opspec.runtime.sim.ptx.flow import Node, is_block_barrier


def lies_beyond(block: Block, barrier: Block) -> bool:
    """Tell whether the threads at a barrier are bound to run this block later, with work still to do."""
    while barrier.routine is not block.routine and barrier.routine.caller:
        barrier = barrier.routine.caller
    if barrier.routine is not block.routine or block.position <= barrier.position:
        return False
    return _rejoins(block.node, barrier.node)


@lru_cache(maxsize=1024)
def _rejoins(node: Node, barrier: Node) -> bool:
    between = barrier.reachable(avoiding=node)
    if any(not item.successors for item in between):
        return False
    # The compiler turns `if (c) { *p = a; return; } barrier; *p = b;` into a skip to one shared store.
    is_tail = not node.successors and not is_block_barrier(node.instructions[0])
    if is_tail and any(item.writes & node.live_in for item in between):
        return False
    later = (instruction for item in node.reachable() for instruction in item.instructions)
    return any(item.opcode.startswith(("st.", "atom.", "red.")) or is_block_barrier(item) for item in later)
