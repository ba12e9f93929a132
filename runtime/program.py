"""A plan with its binaries, and the choice between an op's plans."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from opspec.codegen.choices import Choices, describe
from opspec.codegen.nvrtc import Binary
from opspec.codegen.plan import Plan
from opspec.codegen.specialisation import plans
from opspec.errors import ArgumentError
from opspec.runtime import registry
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, evaluate, show


@dataclass(frozen=True, eq=False)
class Program:
    plan: Plan
    fetch: Callable[[Plan], tuple[Binary, ...]]

    @cached_property
    def binaries(self) -> tuple[Binary, ...]:
        """One for each kernel, fetched or compiled on first use."""
        return self.fetch(self.plan)


@dataclass(frozen=True)
class Selection:
    program: Program
    guards: tuple[Size, ...]  # a call with the same choices gets the same program whenever all of these hold


class Selector:
    """Chooses among an op's variants. `pins` fixes Params, and perhaps the `variant`."""

    def __init__(self, op: Declaration, pins: Choices) -> None:
        self.op, self.pins = op, pins
        self._candidates: dict[tuple[object, ...], list[Program]] = {}

    def candidates(self, choices: Choices, arch: str) -> list[Program]:
        key = (arch, *choices.values())
        if key not in self._candidates:
            self._candidates.setdefault(
                key, [Program(p, self._fetch) for p in plans(self.op, choices, arch, self.pins)]
            )
        return self._candidates[key]

    def _fetch(self, plan: Plan) -> tuple[Binary, ...]:
        return tuple(registry.current().binary(plan, kernel, self.op.folder) for kernel in plan.kernels)

    def select(self, choices: Choices, arch: str, values: Mapping[str, int]) -> Selection:
        guards: list[Size] = []
        for program in self.candidates(choices, arch):
            plan = program.plan
            condition = plan.when if "variant" in self.pins else Node("and", (plan.when, plan.prefer))
            try:
                chosen = evaluate(condition, values)
            except ZeroDivisionError:
                raise ArgumentError(f"variant {plan.variant}'s condition divides by zero: {show(condition)}.") from None
            if chosen:
                return Selection(program, (*guards, condition))
            guards.append(Node("not", (condition,)))
        pinned = next(variant for variant in self.op.variants if variant.name == self.pins["variant"])
        raise ArgumentError(
            f"the pinned variant {pinned.name} cannot take this call on {arch} ({describe(choices)}): "
            f"it needs {show(pinned.when)}."
        )
