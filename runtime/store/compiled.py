"""A plan with its binaries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.lowering.entry import bound_plan
from opspec.codegen.lowering.plan import Plan


@dataclass(frozen=True, eq=False)
class CompiledPlan:
    plan: Plan
    fetch: Callable[[], tuple[Binary, ...]]

    @cached_property
    def binaries(self) -> tuple[Binary, ...]:
        """One for each kernel, fetched or compiled on first use."""
        return self.fetch()

    @cached_property
    def launchable(self) -> Plan:
        """The plan with each kernel's symbol and parameters. An `entry` or a shared type takes a compile."""
        if not any(kernel.entry or kernel.shared_type for kernel in self.plan.kernels):
            return self.plan
        return bound_plan(self.plan, [binary.signature for binary in self.binaries])

    @property
    def is_compiled(self) -> bool:
        return "binaries" in vars(self)
