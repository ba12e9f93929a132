"""A function's control flow: basic blocks in the order that reconverges threads, and live registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from opspec.runtime.sim.ptx.syntax import Address, Function, Instruction, Label, Vector, registers_in

_TRANSFERS = ("bra", "brx", "call", "ret", "exit")
First = Literal["written", "read", "updated"]


class Traits(NamedTuple):
    """What control flow needs to know about an opcode."""

    first: First = "read"  # what happens to the registers of the first operand, unless it is an address
    waits: bool = False  # threads may be held up before it
    polls: bool = False  # a loop around it may be waiting for another thread


TraitsOf = Callable[[str], Traits]


@dataclass(eq=False)
class Node:
    """A basic block. Only its first instruction can have a gate, and only its last can be a transfer."""

    instructions: list[Instruction]
    transfer: str = ""
    successors: list[Node] = field(default_factory=list)  # a branch's targets come before the fall-through
    rank: int = 0
    polls: bool = False  # it heads a loop that may be waiting for another thread
    writes: int = 0
    live_in: int = 0
    live_out: int = 0
    effects: list[tuple[int, int, int]] = field(default_factory=list)  # of each instruction

    @cached_property
    def lines(self) -> set[tuple[str, int]]:
        locations = {instruction.location for instruction in self.instructions if not instruction.merged}
        return {line for location in locations for line in location.chain()}

    def live_after(self) -> list[int]:
        """Return the registers that are still needed after each instruction."""
        live, found = self.live_out, []
        for reads, _, kills in reversed(self.effects):
            found.append(live)
            live = live & ~kills | reads
        return found[::-1]

    def reachable(self, avoiding: Node | None = None) -> set[Node]:
        found, stack = {self}, [self]
        while stack:
            fresh = [node for node in stack.pop().successors if node not in found and node is not avoiding]
            found.update(fresh)
            stack += fresh
        return found


def _effects(instruction: Instruction, first: First) -> tuple[int, int, int]:
    """Return the registers that an instruction reads, may write, and is sure to overwrite."""
    operands = instruction.operands
    reads = 1 << instruction.guard.number if instruction.guard else 0
    if not operands or first == "read" or isinstance(operands[0], Address):
        return reads | registers_in(Vector(operands)), 0, 0
    for operand in operands[1:]:
        reads |= registers_in(operand)
    writes = registers_in(operands[0])
    if first == "updated":
        return reads | writes, writes, 0
    return reads, writes, 0 if instruction.guard else writes


def analyse(function: Function, traits: TraitsOf) -> list[Node]:
    """Return the function's reachable blocks by rank. The first is its entry."""
    nodes = _order(_split(function.body, traits), traits)
    for node in nodes:
        node.effects = [_effects(item, traits(item.opcode).first) for item in node.instructions]
    _find_live_registers(nodes)
    return nodes


def is_block_barrier(site: Instruction) -> bool:
    """Tell whether all of a block's threads must reach this very instruction."""
    name, *words = (word for word in site.opcode.split(".") if word != "cta")
    if name not in ("bar", "barrier") or words[0] not in ("sync", "red"):
        return False
    return (name == "bar" or "aligned" in words) and len(site.operands) == (3 if words[0] == "red" else 1)


def _transfer(instruction: Instruction) -> str:
    mnemonic = instruction.opcode.partition(".")[0]
    return mnemonic if mnemonic in _TRANSFERS else ""


def _split(body: list[Instruction], traits: TraitsOf) -> Node:
    labels = [label for item in body if item.label for label in item.label.table or (item.label,)]
    starts = {label.position for label in labels}
    nodes: list[Node] = []
    at: dict[int, Node] = {}
    closed = True
    for position, instruction in enumerate(body):
        transfer = _transfer(instruction)
        alone = transfer not in ("", "bra") or traits(instruction.opcode).waits
        if closed or position in starts or (alone and not transfer):
            at[position] = Node([])
            nodes.append(at[position])
        closed = bool(transfer)
        if alone and (guard := instruction.guard):  # `@p ret` becomes a branch around a plain `ret`
            skip = guard._replace(negated=not guard.negated)
            nodes[-1].instructions.append(
                replace(instruction, opcode="bra", operands=(), guard=skip, label=Label(position + 1))
            )
            nodes[-1].transfer = "bra"
            nodes.append(Node([]))
            instruction, closed = replace(instruction, guard=None), True
        nodes[-1].instructions.append(instruction)
        nodes[-1].transfer = transfer
    for number, node in enumerate(nodes):
        last = node.instructions[-1]
        if last.label:
            node.successors = [at[label.position] for label in last.label.table or (last.label,)]
        if (node.transfer in ("", "call") and last.opcode != "trap") or last.guard:
            node.successors.append(nodes[number + 1])
        elif not node.transfer:
            node.successors.append(nodes[-1])
    return nodes[0]


def _order(entry: Node, traits: TraitsOf) -> list[Node]:
    """Sort blocks topologically with each loop in one piece, so that running the lowest first reconverges threads."""
    finished: list[Node] = []
    predecessors: dict[Node, list[Node]] = {entry: []}
    latches: dict[Node, list[Node]] = {}
    path = {entry: iter(entry.successors)}
    while path:
        node = next(reversed(path))
        successor = next(path[node], None)
        if successor is None:
            finished.append(path.popitem()[0])
            continue
        if successor in path:
            latches.setdefault(successor, []).append(node)
        elif successor not in predecessors:
            path[successor] = iter(successor.successors)
        predecessors.setdefault(successor, []).append(node)

    number = {node: position for position, node in enumerate(reversed(finished))}
    headers: dict[Node, list[Node]] = {node: [] for node in finished}  # of the loops around a node, outermost first
    for header in sorted(latches, key=number.__getitem__):
        loop, stack = {header}, list(latches[header])
        while stack:
            if (node := stack.pop()) not in loop and number[node] > number[header]:
                loop.add(node)
                stack += predecessors[node]
        for node in loop:
            headers[node].append(header)

    nodes = sorted(finished, key=lambda node: [number[item] for item in (*headers[node], node)])
    for rank, node in enumerate(nodes):
        node.rank = rank
        if headers[node] and any(traits(item.opcode).polls for item in node.instructions):
            headers[node][-1].polls = True
    return nodes


def _find_live_registers(nodes: list[Node]) -> None:
    killed = {}
    for node in nodes:
        killed[node] = 0
        for reads, writes, kills in reversed(node.effects):
            node.live_in = node.live_in & ~kills | reads
            node.writes |= writes
            killed[node] |= kills
    changed = True
    while changed:
        changed = False
        for node in reversed(nodes):
            live = 0
            for successor in node.successors:
                live |= successor.live_in
            if live != node.live_out:
                node.live_out, changed = live, True
                node.live_in |= live & ~killed[node]
