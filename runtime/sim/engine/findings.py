"""Turns what a step finds into a fault or a note, unless a comment at its line waives it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from opspec.errors import KernelFault
from opspec.runtime.sim.ptx.syntax import Instruction, Location
from opspec.runtime.sim.reports import Fault, Note, NotSimulated

Kind = Literal[
    "alignment",
    "bounds",
    "cluster",
    "deadlock",
    "divergence",
    "mbarrier",
    "operand",
    "overflow",
    "pdl",
    "proxy",
    "race",
    "read-only",
    "runaway",
    "shuffle",
    "stale",
    "trap",
    "unwritten",
    "wait",
    "wgmma",
    "unsupported",  # not the kernel's fault
]


class ThreadFault(Exception):
    """Raised by a step, and ends the launch. The scheduler adds the line if there is none, and the thread's name."""

    def __init__(self, kind: Kind, message: str, thread: int, site: Instruction | None = None) -> None:
        super().__init__(message)
        self.kind, self.thread, self.site = kind, thread, site


class Findings:
    """`waivers` gives the kinds that are waived at each file and line, where "*" stands for all."""

    def __init__(self, waivers: Mapping[tuple[str, int], frozenset[str]], notes: list[Note] | None) -> None:
        self._waivers, self._notes = waivers, notes
        self._noted: set[tuple[Kind, Location]] = set()

    def is_waived(self, kind: Kind, *sites: Instruction | None) -> bool:
        """A waiver holds for its line and for all that is inlined there. A race may be waived at either access."""
        return bool(self._waivers) and any(
            not self._waivers.get(line, frozenset()).isdisjoint((kind, "*"))
            for site in sites
            if site
            for line in site.location.chain()
        )

    def report(self, fault: ThreadFault, site: Instruction, other: Instruction | None = None) -> None:
        """Raise a fault that the launch could go on from, unless it is waived."""
        if not self.is_waived(fault.kind, site, other):
            fault.site = site
            raise fault

    def note(self, kind: Kind, site: Instruction, message: str, other: Instruction | None = None) -> None:
        """Keep the first note of each kind at each line."""
        if self._notes is None or (kind, site.location) in self._noted or self.is_waived(kind, site, other):
            return
        self._noted.add((kind, site.location))
        file, line = site.location.own_lines()[0]
        if all((note.kind, note.file, note.line) != (kind, file, line) for note in self._notes):
            self._notes.append(Note(kind, file, line, message))

    def error(self, fault: ThreadFault, site: Instruction, thread: str) -> KernelFault:
        """Put the user's line and the cause first, then the thread, then the other frames."""
        frames, (file, line) = list(site.location.chain()), site.location.own_lines()[0]
        depth = frames.index((file, line)) if frames else 0
        lines = [f"{file}:{line}: {fault}", f"in {thread}, at `{site.opcode}` [{fault.kind}]"]
        lines += [f"inside {name.rpartition('/include/')[2]}:{number}" for name, number in reversed(frames[:depth])]
        lines += [f"called from {name}:{number}" for name, number in frames[depth + 1 :]]
        if fault.kind == "unsupported":
            return NotSimulated("\n  ".join(lines))
        if self.is_waived(fault.kind, site):
            return NotSimulated("\n  ".join([*lines, "This is waived, but the launch cannot go on from it."]))
        return Fault("\n  ".join(lines), fault.kind, file, line)
