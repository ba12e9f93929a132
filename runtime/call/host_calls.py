"""The executor for arrays in host memory. It copies and fills there, and launches on the simulator or a GPU."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from opspec.codegen.lowering.steps import Launch, Role
from opspec.errors import DeviceError, KernelFault
from opspec.runtime import settings
from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call.checks import Call
from opspec.runtime.call.interpreter import KernelLaunch, MapEncoder
from opspec.runtime.call.planning import Planned, Target
from opspec.runtime.call.selection import Selector
from opspec.runtime.call.staging import Staging
from opspec.runtime.gpu import device as gpu
from opspec.runtime.store.compiled import CompiledPlan
from opspec.spec.formats import FORMATS, Format, u8

if TYPE_CHECKING:
    from opspec.runtime import sim


class Session(Protocol):
    """The memory of one call. Results are in the mapped arrays once the session ends without an error."""

    def map(self, name: str, array: np.ndarray, role: str) -> int:
        """Return the array's device address. The role is input, inout, output or scratch."""

    @property
    def encode_map(self) -> MapEncoder: ...

    def launch(self, program: CompiledPlan, launch: KernelLaunch, parameters: Sequence[bytes]) -> None: ...


class Backend(Protocol):
    @property
    def arch(self) -> str: ...

    @property
    def sm_count(self) -> int: ...

    def session(self) -> AbstractContextManager[Session]: ...


def prepare(
    call: Call, selector: Selector, backend: Backend
) -> tuple[CompiledPlan, list[KernelLaunch], dict[str, int]]:
    """Choose and compile the program, and return it with its launches and the values of its slots."""
    planned = HostExecutor(call, selector, backend).planned
    return planned.program, planned.launches, planned.state.slots


def run(call: Call, selector: Selector, backend: Backend) -> dict[str, Any]:
    """Return the outputs by name."""
    return HostExecutor(call, selector, backend).run()


class HostExecutor:
    session: Session

    def __init__(self, call: Call, selector: Selector, backend: Backend) -> None:
        self.call, self.backend = call, backend
        device = backend.device if isinstance(backend, Staging) else None
        self.planned = Planned(call.state, selector, Target(backend.arch, backend.sm_count, device))
        self.outputs: dict[str, Any] = dict(call.out)

    def run(self) -> dict[str, Any]:
        state, steps = self.planned.state, self.planned.steps
        state.executor = self
        try:
            state.run([*steps.allocations, *steps.before])
            if self.planned.launches:
                with self.backend.session() as self.session:
                    state.run(steps.launches)
            state.run(steps.after)
        finally:
            state.executor = None  # a cycle would keep the arrays alive until the garbage collector runs
        self.planned.log_copies()
        return self.outputs

    def allocate(self, output: str, shape: tuple[int, ...], format: Format, strides: tuple[int, ...] | None) -> int:
        self.outputs[output] = self.call.library.empty(shape, format, HOST, strides)
        return self.call.library.address(self.outputs[output])

    def reserve(self, size: int) -> int:
        self.workspace = aligned_empty((size,), u8)
        return self.workspace.ctypes.data

    def fresh_seed(self) -> tuple[int, int]:
        return self.call.library.fresh_seed(HOST, 0)

    def fill(self, address: int, count: int, pattern: bytes) -> None:
        words = View.dense(address, (count,), FORMATS[f"u{8 * len(pattern)}"], HOST)
        words.numpy()[...] = int.from_bytes(pattern, "little")

    def copy(self, source: View, target: View) -> None:
        target.numpy()[...] = source.numpy()

    def hand_over(self, name: str, view: View, role: Role) -> int:
        if role == "output" and self.call.op.outputs[name].unused is not None and not isinstance(self.backend, Staging):
            role = "scratch"  # which the simulator does not expect to be wholly written
        return self.session.map(name, dataclasses.replace(view, writable=role != "input").numpy(), role)

    @property
    def encode_map(self) -> MapEncoder:
        return self.session.encode_map

    def launch(self, step: Launch, launch: KernelLaunch, parameters: Sequence[bytes]) -> None:
        self.session.launch(self.planned.program, launch, parameters)


_modules: "weakref.WeakKeyDictionary[CompiledPlan, dict[int, sim.Module]]" = weakref.WeakKeyDictionary()


def simulated_module(program: CompiledPlan, kernel: int) -> "sim.Module":
    from opspec.runtime import sim

    loaded = _modules.setdefault(program, {})
    if kernel not in loaded:
        loaded[kernel] = sim.load(program.binaries[kernel].ptx)
    return loaded[kernel]


@dataclass(frozen=True)
class Simulator:
    arch: str
    sm_count: int = 8  # few, so that small inputs already make persistent kernels loop
    schedule: "sim.Schedule | None" = None

    @contextmanager
    def session(self) -> Iterator[Session]:
        from opspec.runtime import sim

        session = _SimulatorSession(sim.Memory(), self.schedule or sim.Schedule())
        yield session
        session.memory.finish()


@dataclass(frozen=True)
class _SimulatorSession:
    memory: "sim.Memory"
    schedule: "sim.Schedule"

    def map(self, name: str, array: np.ndarray, role: str) -> int:
        return self.memory.map(name, array, role)

    @property
    def encode_map(self) -> MapEncoder:
        from opspec.runtime import sim

        return sim.encode_tensor_map

    def launch(self, program: CompiledPlan, launch: KernelLaunch, parameters: Sequence[bytes]) -> None:
        from opspec.runtime import sim

        module, kernel = simulated_module(program, launch.kernel), program.launchable.kernels[launch.kernel]
        geometry = launch.grid, launch.block, launch.shared
        try:
            sim.launch(module, kernel.symbol, *geometry, parameters, self.memory, self.schedule, **launch.attributes)
        except KernelFault as fault:
            if entry := program.plan.kernels[launch.kernel].entry:  # the simulator knows only its mangled name
                fault.args = (str(fault).replace(kernel.symbol, entry.name),)
            raise


def default_backend(announce: bool = True) -> Backend:
    """Where host arrays go: as OPSPEC_BACKEND says, or else to a GPU if there is one."""
    choice = settings.backend()
    if choice != "sim":
        absence = gpu.absence()
        if absence is None:
            return Staging(gpu.get(gpu.current_ordinal()))
        if choice == "gpu":
            raise DeviceError(f"OPSPEC_BACKEND is gpu, but {absence}.")
        if announce:
            _announce(absence)
    return Simulator(settings.sim_arch())


@functools.cache
def _announce(absence: str) -> None:
    notice = "Running opspec's kernels on its CPU simulator, since %s. Set OPSPEC_BACKEND=sim to silence this notice."
    settings.logger().warning(notice, absence)
