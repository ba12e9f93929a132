"""Launch a case's kernels. The rest of the fuzzer reaches the call path only through this module."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from opspec.codegen.lowering.plan import Plan
from opspec.errors import Error
from opspec.operation import Operation
from opspec.runtime.arrays.view import View
from opspec.runtime.call import host_calls
from opspec.runtime.call.checks import Call, check_call
from opspec.runtime.call.host_calls import Backend, HostExecutor, Simulator
from opspec.runtime.call.staging import Staging
from opspec.runtime.store import registry
from opspec.runtime.store.compiled import CompiledPlan
from opspec.spec.declaration import Declaration
from opspec.testing.cases import Case
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.launchers import run_by_launcher

if TYPE_CHECKING:
    from opspec.runtime import sim

_MAX_STEPS, _MAX_STEPS_WHEN_LONG = 1_000_000, 20_000_000
_SECOND_POISON = 0x5B
_MOST_TOUCHED = 1 << 24  # elements of one array that a far case fills or copies


def checked_call(op: Declaration, arguments: Mapping[str, Any]) -> Call:
    """The outputs, if they are passed, are among `arguments`."""
    return check_call(op, {name: arguments[name] for name in op.inputs}, arguments.get(op.out_keyword))


def compile_ahead(op: Declaration, plan: Plan) -> None:
    with contextlib.suppress(Error):  # the case that needs it will say so
        for kernel in plan.kernels:
            registry.current().binary(plan, kernel, op.folder)


@dataclass
class Execution:
    """One case of one op, and what its launches showed."""

    op: Operation
    case: Case
    fuzz_target: FuzzTarget
    program: CompiledPlan | None = None
    blocks: int = 0  # of the largest launch
    lines: set[tuple[str, int]] = field(default_factory=set)
    notes: "list[sim.Note]" = field(default_factory=list)

    def prepare(self, call: Call) -> None:
        """Choose the program, and compile it."""
        target = (
            Simulator(self.fuzz_target.arch, self.case.sm_count)
            if self.fuzz_target.backend == "sim"
            else self.fuzz_target.staging
        )
        self.program, launches, _ = host_calls.prepare(call, self.op._runner.selector, target)
        self.blocks = max((math.prod(launch.grid) for launch in launches), default=0)

    def runs(self, fresh_call: Callable[[], Call]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Where each run was, "sim" or "gpu", and what it wrote. Each takes a call of its own."""
        backends: list[tuple[str, Backend]] = [] if self.fuzz_target.backend == "gpu" else [("sim", self._simulator())]
        if self.fuzz_target.backend != "sim":  # whatever is left unwritten cannot be right under both poisons
            staging = self.fuzz_target.staging
            backends += [("gpu", staging), ("gpu", dataclasses.replace(staging, poison=_SECOND_POISON))]
        for where, backend in backends:
            call = fresh_call()
            if isinstance(backend, Staging) and backend.poison == _SECOND_POISON:
                outputs = run_by_launcher(call, self.op._runner, backend)  # as a user's second call goes
            else:
                outputs = host_calls.run(call, self.op._runner.selector, backend)
            yield where, outputs | {name: np.array(call.views[name][0].numpy()) for name in call.written}

    def run_rolled(self, call: Call) -> None:
        from opspec.testing.rolled import RolledSimulator

        backend = RolledSimulator(self.fuzz_target.arch, self.case.sm_count, self.op._declaration.folder)
        host_calls.run(call, self.op._runner.selector, backend)

    def run_far(self, call: Call) -> None:
        """On the simulator, whatever the target. Only a few blocks run, and only an overflow is reported."""
        from opspec.runtime import sim

        backend = Simulator(self.fuzz_target.arch, self.case.sm_count, sim.Schedule(sample=True))
        _SparseExecutor(call, self.op._runner.selector, backend).run()

    def _simulator(self) -> Simulator:
        from opspec.runtime import sim

        case = self.case
        sm_count = case.sm_count if self.fuzz_target.backend == "sim" else self.fuzz_target.staging.sm_count
        # A kernel may count on one block for each SM being resident.
        resident = max(sm_count, -(-self.blocks // case.waves)) if case.waves > 1 else None
        steps = _MAX_STEPS_WHEN_LONG if case.long else _MAX_STEPS
        schedule = sim.Schedule(resident, case.seed if case.shuffle else None, steps, self.lines, notes=self.notes)
        return Simulator(self.fuzz_target.arch, sm_count, schedule)


class _SparseExecutor(HostExecutor):
    """Leaves huge arrays as untouched zeros, which take no memory."""

    def reserve(self, size: int) -> int:
        from opspec.runtime import sim

        self.workspace = sim.sparse_array((size,), np.dtype(np.uint8))
        return self.workspace.ctypes.data

    def fill(self, address: int, count: int, pattern: bytes) -> None:
        super().fill(address, min(count, _MOST_TOUCHED) if any(pattern) else 0, pattern)

    def copy(self, source: View, target: View) -> None:
        if math.prod(source.shape) <= _MOST_TOUCHED:
            super().copy(source, target)
