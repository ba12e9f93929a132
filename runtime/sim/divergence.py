"""Tells a thread that skips a barrier, which is a fault, from one that returns early, which is allowed."""

from __future__ import annotations

from functools import lru_cache

from opspec.runtime.sim.flow import Node
from opspec.runtime.sim.routine import Block


def lies_beyond(block: Block, barrier: Block) -> bool:
    """Tell whether the threads at a barrier are bound to run this block later, with work still to do."""
    while barrier.routine is not block.routine and barrier.routine.caller:
        barrier = barrier.routine.caller
    if barrier.routine is not block.routine or block.position <= barrier.position:
        return False
    return _rejoins(block.node, barrier.node)


@lru_cache(maxsize=1024)
def _rejoins(node: Node, barrier: Node) -> bool:
    if any(not item.successors for item in barrier.reachable(avoiding=node)):
        return False
    # A store that the compiler merged from two lines may be the one before an early return.
    later = (instruction for item in node.reachable() for instruction in item.instructions)
    return any(item.opcode.startswith(("st.", "atom.", "red.", "bar")) and not item.merged for item in later)
