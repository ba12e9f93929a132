"""Which template lines ran on the simulator."""

from opspec.runtime.host_calls import simulated_module
from opspec.runtime.program import Program
from opspec.spec.declaration import Declaration
from opspec.testing.trial import Outcome


class Coverage:
    def __init__(self, op: Declaration) -> None:
        self._op = op
        self._programs: set[Program] = set()
        self._ran: set[tuple[str, int]] = set()

    def add(self, outcome: Outcome) -> None:
        if outcome.program is not None and outcome.launched:
            self._programs.add(outcome.program)
            self._ran |= outcome.lines

    def unreached(self) -> dict[str, list[int]]:
        compiled = {
            line
            for program in self._programs
            for kernel in range(len(program.plan.kernels))
            for line in simulated_module(program, kernel).lines
        }
        found: dict[str, list[int]] = {}
        for file, number in sorted(compiled - self._ran):
            found.setdefault(file, []).append(number)
        return found
