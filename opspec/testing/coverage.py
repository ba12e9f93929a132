"""Which template lines ran on the simulator."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import Plan
from opspec.runtime.call.host_calls import simulated_module
from opspec.runtime.store.compiled import CompiledPlan
from opspec.spec.declaration import Declaration
from opspec.testing.trial import Outcome

Line: TypeAlias = tuple[str, int]

_COMMENT = re.compile(r"\{#.*?#\}|\{%.*?%\}|/\*.*?\*/|//[^\n]*", re.DOTALL)


def code_lines(text: str) -> list[str]:
    """A template's lines, with comments and Jinja's statements blanked out."""
    return _COMMENT.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text).split("\n")


def rendered_lines(op: Declaration, plan: Plan) -> set[Line]:
    """The template lines that Jinja puts into the plan's CUDA."""
    from opspec.codegen.cuda.render import render

    return {line for kernel in plan.kernels for line in render(kernel, Sources.of(kernel, op.folder)).origins}


class Coverage:
    def __init__(self) -> None:
        self._ops: dict[CompiledPlan, Declaration] = {}
        self.ran: dict[CompiledPlan, set[Line]] = {}

    def add(self, op: Declaration, outcome: Outcome) -> None:
        if outcome.program is not None and outcome.launched:
            self._ops[outcome.program] = op
            self.ran.setdefault(outcome.program, set()).update(outcome.lines)

    def unreached(self) -> dict[str, list[int]]:
        """Lines with instructions that never ran, and statements of the op's own that Jinja always left out."""
        compiled, rendered, statements = set[Line](), set[Line](), set[Line]()
        for program in self.ran:
            compiled.update(*(simulated_module(program, index).lines for index in range(len(program.plan.kernels))))
            own = rendered_lines(self._ops[program], program.plan)
            statements.update(self._statements(program, {file for file, _ in own - rendered}))
            rendered |= own
        found: dict[str, list[int]] = {}
        for file, number in sorted((compiled | (statements - rendered)).difference(*self.ran.values())):
            found.setdefault(file, []).append(number)
        return found

    def _statements(self, program: CompiledPlan, files: Iterable[str]) -> Iterator[Line]:
        for file in files:
            texts = (Sources.of(kernel, self._ops[program].folder).text(file) for kernel in program.plan.kernels)
            lines = [] if file.startswith("lib/") else code_lines(next(filter(None, texts), ""))
            yield from ((file, number) for number, line in enumerate(lines, 1) if line.rstrip().endswith(";"))
