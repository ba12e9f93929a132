"""The choice between an op's plans: those of a bundle, tuned ones, declared ones."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from opspec.codegen.architecture import capability, shared_limit
from opspec.codegen.bundle.reader import Bundle
from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.lowering.choices import Choices, describe, facts
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import candidates, plans, preference
from opspec.codegen.lowering.tuned import tuned_plans
from opspec.codegen.origin import build_command
from opspec.errors import ArgumentError, CompileError
from opspec.runtime import settings
from opspec.runtime.store import records, registry, tuning
from opspec.runtime.store.compiled import CompiledPlan
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, evaluate, show


class Selection(NamedTuple):
    program: CompiledPlan
    guards: tuple[Size, ...]  # a call with the same choices gets the same program whenever all of these hold


Candidate = tuple[CompiledPlan, Size]  # and the condition on which it is taken


@functools.cache
def _open(folder: Path) -> Bundle:
    return Bundle(folder)


def current_bundle() -> Bundle | None:
    folder = settings.bundle_folder()
    return None if folder is None else _open(folder)


class Selector:
    """Chooses among an op's variants. `pins` fixes Params, and perhaps the `variant`; a pinned op is not tuned.

    One that is not `serving` takes nothing from a bundle, and records nothing.
    """

    def __init__(self, op: Declaration, pins: Choices, serving: bool = True) -> None:
        self.op, self.pins, self.serving = op, pins, serving
        self._known: dict[tuple[object, ...], list[Candidate]] = {}
        self._recorded: set[tuple[Path, CompiledPlan]] = set()
        self.logged: set[str] = set()  # the arguments whose copies the log has mentioned

    def forget(self) -> None:
        """Read the tuning file again."""
        self._known, self._recorded = {}, set()

    def select(self, choices: Choices, arch: str, values: Mapping[str, int]) -> Selection:
        guards: list[Size] = []
        for program, condition in self._candidates(choices, arch):
            try:
                chosen = evaluate(condition, values)
            except ZeroDivisionError:
                variant = program.plan.variant
                raise ArgumentError(f"variant {variant}'s condition divides by zero: {show(condition)}.") from None
            if chosen:
                self._record(program)
                return Selection(program, (*guards, condition))
            guards.append(Node("not", (condition,)))
        known = facts(self.op, choices) | {"ARCH": capability(arch), "SHARED_LIMIT": shared_limit(arch), **values}
        for condition, reason in self.op.requires_arch:
            if not evaluate(condition, known):
                said = f"{reason.rstrip('.')}: it needs" if reason else "it needs"
                raise ArgumentError(f"{said} {show(condition)}, but this call is for {arch}.")
        pinned = next(variant for variant in self.op.variants if variant.name == self.pins["variant"])
        raise ArgumentError(
            f"the pinned variant {pinned.name} cannot take this call on {arch} ({describe(choices)}): "
            f"it needs {show(pinned.when)}."
        )

    def _record(self, program: CompiledPlan) -> None:
        if self.serving and (path := settings.record_file()) and (path, program) not in self._recorded:
            records.note(path, self.op, program.plan)
            self._recorded.add((path, program))

    def _candidates(self, choices: Choices, arch: str) -> Iterator[Candidate]:
        """Lazy, so that a call which a bundle serves depends on nothing else."""
        bundle, known = current_bundle() if self.serving else None, self._known
        for source in (self._bundled, self._compiled):
            key = (source.__name__, bundle, arch, *choices.values())
            if key not in known:
                known.setdefault(key, source(bundle, choices, arch))
            yield from known[key]

    def _bundled(self, bundle: Bundle | None, choices: Choices, arch: str) -> list[Candidate]:
        """A plan that is correct but not preferred is still better than a compile."""
        if bundle is None:
            return []
        programs = {
            stored.plan: CompiledPlan(stored.plan, functools.partial(bundle.binaries, stored))
            for stored in bundle.find(self.op, choices, arch)
            if all(stored.plan.settings.get(name, value) == value for name, value in self.pins.items())
        }
        return [(programs[plan], condition) for plan, condition in candidates(list(programs), self.pins)]

    def _compiled(self, bundle: Bundle | None, choices: Choices, arch: str) -> list[Candidate]:
        winners = [] if self.pins else tuning.winners_for(self.op, settings.tuning_file())
        found = [*tuned_plans(self.op, choices, arch, winners), *plans(self.op, choices, arch, self.pins)]
        return [
            (CompiledPlan(plan, functools.partial(self._fetch, bundle, plan)), preference(plan, self.pins))
            for plan in found
        ]

    def _fetch(self, bundle: Bundle | None, plan: Plan) -> tuple[Binary, ...]:
        if bundle is not None:
            held = bundle.architectures(self.op)
            elsewhere = f" It has {plan.op} only for {', '.join(held)}." if held and plan.arch not in held else ""
            if not settings.may_compile():
                raise CompileError(
                    f"{plan} is not in the bundle {bundle.folder}, and OPSPEC_JIT=0 forbids compiling it.{elsewhere} "
                    f"Add it to what you build:\n  {build_command(self.op, plan)}"
                )
            settings.logger().info("%s is not in the bundle %s.%s", plan, bundle.folder, elsewhere)
        try:
            return tuple(registry.current().binary(plan, kernel, self.op.folder) for kernel in plan.kernels)
        except CompileError as error:
            if settings.may_compile():
                raise
            advice = f"Build a bundle, and set OPSPEC_BUNDLE=DIR:\n  {build_command(self.op, plan)}"
            raise CompileError(f"{error} {advice}") from None
