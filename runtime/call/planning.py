"""Choose the plan for a checked call, and run that plan's checks."""

import math
from dataclasses import dataclass

from opspec.codegen.architecture import shared_limit
from opspec.codegen.lowering.launches import WORKSPACE
from opspec.runtime import settings
from opspec.runtime.call.checks import match_of
from opspec.runtime.call.interpreter import Interpreter, KernelLaunch
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import modules
from opspec.runtime.gpu.device import Device
from opspec.runtime.store.compiled import CompiledPlan

_SM_THREADS, _SM_BLOCKS = 2048, 32  # the most that any SM holds


@dataclass(frozen=True)
class Target:
    """The GPU that a call is planned for. A simulated one has no device."""

    arch: str
    sm_count: int
    device: Device | None = None

    @classmethod
    def of(cls, device: Device) -> "Target":
        return cls(device.arch, device.sm_count, device)

    def ask(self, program: CompiledPlan, fact: str, kernel: int, *operands: int) -> int:
        """Answer an Ask step."""
        limit, static = shared_limit(program.plan.arch), program.binaries[kernel].static_shared_bytes
        if fact == "shared_limit":
            return limit - static
        *block, shared = operands
        if self.device is not None:
            return modules.resident_blocks(modules.kernel_of(self.device, program, kernel), tuple(block), shared)
        return self.sm_count * min(_SM_BLOCKS, _SM_THREADS // math.prod(block), limit // max(static + shared, 1))


class Planned:
    """After this, nothing refuses the call, and `state` is ready for an executor."""

    def __init__(self, checked: Interpreter, selector: Selector, target: Target) -> None:
        self.state, self.selector, self.target = checked.fork(), selector, target
        self.state.slots["SM_COUNT"] = target.sm_count
        self.selection = selector.select(match_of(checked).choices, target.arch, self.state.slots)
        self.program = program = self.selection.program
        self.steps = checked.program.for_plan(program.launchable)
        self.state.ask = lambda *question: target.ask(program, *question)
        self.state.run(self.steps.checks)
        if self.launches:
            program.binaries  # noqa: B018 - a compile fails here, before anything is written

    @property
    def launches(self) -> list[KernelLaunch]:
        rehearsal = self.state.fork()
        rehearsal.run(self.steps.launches)
        return rehearsal.launches

    @property
    def workspace_bytes(self) -> int:
        return self.state.value(WORKSPACE.shape[0])

    def log_copies(self) -> None:
        """Once for each argument: the message begins with its name."""
        for message in self.state.copies:
            if (argument := message.partition(" ")[0]) not in self.selector.logged:
                self.selector.logged.add(argument)
                settings.logger().info("%s: %s.", self.selector.op.name, message)
