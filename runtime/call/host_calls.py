"""Run a call whose arrays are in host memory, on the simulator or through the GPU."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from opspec.errors import DeviceError
from opspec.runtime import settings
from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.arrays.view import HOST
from opspec.runtime.call import packing
from opspec.runtime.call.checks import Call
from opspec.runtime.call.packing import Launch
from opspec.runtime.call.program import Program, Selector
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu.staging import Staging
from opspec.spec.formats import Format

if TYPE_CHECKING:
    from opspec.runtime import sim


class Session(Protocol):
    """The memory of one call. Results are in the mapped arrays once the session ends without an error."""

    def map(self, name: str, array: np.ndarray, role: str) -> int:
        """Return the array's device address. The role is input, inout, output or scratch."""

    @property
    def encode_map(self) -> packing.MapEncoder: ...

    def launch(self, program: Program, launch: Launch, parameters: Sequence[bytes]) -> None: ...


class Backend(Protocol):
    @property
    def arch(self) -> str: ...

    @property
    def sm_count(self) -> int: ...

    def session(self) -> AbstractContextManager[Session]: ...


def prepare(call: Call, selector: Selector, backend: Backend) -> tuple[Program, list[Launch], dict[str, int]]:
    """Choose and compile the program, and return it with its launches and the values of its symbols."""
    values = call.values | {"SM_COUNT": backend.sm_count}
    program = selector.select(call.match.choices, backend.arch, values).program
    return program, packing.schedule(program, call, values), values


def run(call: Call, selector: Selector, backend: Backend) -> dict[str, Any]:
    """Return the outputs by name."""
    program, launches, values = prepare(call, selector, backend)
    counts = packing.scratch_counts(program.plan, values)
    outputs = dict(call.out) or {n: call.library.empty(o.shape, o.format, HOST) for n, o in call.match.outputs.items()}
    views = {name: [call.library.view(array, 0)] for name, array in outputs.items() if not call.out} | call.views
    addresses: dict[str, list[int]] = {}
    copies = []
    with backend.session() as session:
        for name, members in views.items():
            for index, view in enumerate(members):
                array = view.numpy()
                if call.needs_copy(name, view):
                    original, array = array, aligned_empty(view.shape, view.format)
                    array[...] = original
                    copies += [(original, array)] if name in call.written else []
                role = "inout" if name in call.written else "input"
                if name in outputs:
                    fill = call.op.outputs[name].fill
                    role = _start(array, view.format, 0 if fill is None and not launches else fill, "output")
                label = f"{name}[{index}]" if call.is_list(name) else name
                addresses.setdefault(name, []).append(session.map(label, array, role))
        for scratch in program.plan.scratch:
            array = aligned_empty((counts[scratch.name],), scratch.format)
            role = _start(array, scratch.format, scratch.fill, "scratch")
            addresses[scratch.name] = [session.map(scratch.name, array, role)]
        for launch in launches:
            session.launch(
                program, launch, packing.pack(program.plan, launch, call, values, addresses, session.encode_map)
            )
    for original, array in copies:
        original[...] = array
    return outputs


def _start(array: np.ndarray, format: Format, fill: float | None, unfilled_role: str) -> str:
    if fill is None:
        return unfilled_role
    array[...] = format.round(fill)
    return "inout"


_modules: "weakref.WeakKeyDictionary[Program, dict[int, sim.Module]]" = weakref.WeakKeyDictionary()


def simulated_module(program: Program, kernel: int) -> "sim.Module":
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
    def encode_map(self) -> packing.MapEncoder:
        from opspec.runtime import sim

        return sim.encode_tensor_map

    def launch(self, program: Program, launch: Launch, parameters: Sequence[bytes]) -> None:
        from opspec.runtime import sim

        module, symbol = simulated_module(program, launch.kernel), program.plan.kernels[launch.kernel].symbol
        sim.launch(module, symbol, launch.grid, launch.block, launch.shared, parameters, self.memory, self.schedule)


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
    notice = "Running opspec's kernels on its CPU simulator, since %s. Set OPSPEC_BACKEND=sim to say so yourself."
    settings.logger().warning(notice, absence)
