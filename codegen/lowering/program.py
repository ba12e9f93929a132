"""The call program: all that a call with one signature has to check and do, as steps.

Its sections are taken in this order, and a consumer may stop early:

    shapes                   after which a tracer knows the outputs
    scalars, layouts, aliasing
    (the choice of a plan)
    checks of that plan      after which XLA, or a C caller, knows the workspace's size
    allocations, before, launches, after
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from opspec.codegen.lowering.aliasing import lower_aliasing
from opspec.codegen.lowering.launches import Launches
from opspec.codegen.lowering.layouts import Layouts
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.scalars import lower_scalars
from opspec.codegen.lowering.shapes import Shapes
from opspec.codegen.lowering.signature import Signature
from opspec.codegen.lowering.steps import Let, Pass, Read, ReadScalar, Repeat, Require, Step, Steps
from opspec.spec.expr import Expr, Node, Size, substitute, where


class CallProgram:
    """Each section is lowered on first use, since the later ones mean nothing for a signature that is refused."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.shapes = Shapes(signature)
        self._plans: dict[Plan, Launches] = {}

    @cached_property
    def scalars(self) -> Sequence[ReadScalar]:
        return lower_scalars(self.signature)

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.shapes)

    @cached_property
    def aliasing(self) -> Steps:
        return list(lower_aliasing(self.layouts))

    def for_plan(self, plan: Plan) -> Launches:
        if plan not in self._plans:
            self._plans[plan] = Launches(self.layouts, plan)
        return self._plans[plan]


lower = functools.lru_cache(maxsize=512)(CallProgram)


class Specialiser:
    """Rewrites sections, in order, for arrays in device memory and for known values of some slots.

    `known` slots are constants. A step that sets an `assumed` slot becomes a check that it has the assumed value.
    """

    def __init__(self, known: Mapping[str, Size], assumed: Mapping[str, int]) -> None:
        self.known: dict[str, Size] = dict(known)
        self.assumed = assumed

    def __call__(self, steps: Steps) -> list[Step]:
        return list(self._rewrite(steps, in_loop=False))

    def fork(self) -> "Specialiser":
        """For one of several branches."""
        return Specialiser(self.known, self.assumed)

    def _rewrite(self, steps: Steps, in_loop: bool) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Pass):
                if step.item is not None:
                    continue
                step = Let(step.slot, where(step.when, step.layout.address, 0))
            if isinstance(step, Repeat):
                yield from self._repeat(step)
                continue
            step = self._substituted(step)
            if isinstance(step, Let) and step.slot in self.assumed:
                self.known[step.slot] = self.assumed[step.slot]
                step = Require(
                    _equals(step.value, self.assumed[step.slot]), "BAD_POINTER", f"{step.slot} differs".format_map
                )
            if isinstance(step, Let) and isinstance(step.value, int) and not in_loop:
                self.known[step.slot] = step.value
            elif not _is_idle(step):
                self.known.pop(getattr(step, "slot", ""), None)
                yield step

    def _repeat(self, loop: Repeat) -> Iterator[Step]:
        count = substitute(loop.count, self.known)
        if isinstance(count, int) and count <= 0:
            return
        changed = [step.slot for step in loop.steps if isinstance(step, Let) and step.slot in self.known]
        yield from [Let(slot, self.known.pop(slot)) for slot in dict.fromkeys(changed)]
        body = tuple(self._rewrite(loop.steps, in_loop=True))
        if not all(isinstance(step, Read) for step in body):
            yield Repeat(loop.slot, count, body)

    def _substituted(self, part: Any) -> Any:
        if isinstance(part, Expr):
            return substitute(part, self.known)
        if type(part) is tuple:
            return tuple(map(self._substituted, part))
        if type(part).__module__ == Let.__module__:
            return type(part)(**{name: self._substituted(value) for name, value in vars(part).items()})
        return part


def _equals(value: Size, assumed: int) -> Size:
    return value.args[0] if isinstance(value, Node) and value.op == "not" and not assumed else value == assumed


def _is_idle(step: Step) -> bool:
    if isinstance(step, Require):
        return isinstance(step.condition, int) and bool(step.condition)
    when = getattr(step, "when", True)
    return isinstance(when, int) and not when and not hasattr(step, "slot")
