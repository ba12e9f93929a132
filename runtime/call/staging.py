"""Take host arrays to a GPU and back, with their strides and alignment as they are."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from opspec.errors import KernelFault
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.transfer import download, fetch, mirror, send
from opspec.runtime.arrays.view import View
from opspec.runtime.call.interpreter import KernelLaunch
from opspec.runtime.gpu.device import Device
from opspec.runtime.gpu.modules import kernel_of
from opspec.runtime.gpu.packet import Packet
from opspec.runtime.store.compiled import CompiledPlan

GUARD_BYTES = 4096
POISON = 0xFF  # a NaN in every float format, and -1 in every signed integer


@dataclass(frozen=True)
class Staging:
    """A backend for host arrays.

    guarded: start outputs and scratch as `poison`, and fault on a write to an input or next to an array.
    older_arch: run the kernels of an older architecture, through their PTX.
    """

    device: Device
    guarded: bool = False
    older_arch: str | None = None
    poison: int = POISON

    @property
    def arch(self) -> str:
        return self.older_arch or self.device.arch

    @property
    def sm_count(self) -> int:
        return self.device.sm_count

    @contextmanager
    def session(self) -> Iterator["_Session"]:
        session = _Session(self)
        with self.device.current():
            yield session
            session.finish()


@dataclass
class _Staged:
    name: str
    array: np.ndarray
    role: str
    view: View  # on the device
    start: int  # of the allocation
    before: np.ndarray | None  # all of its bytes, if it is guarded


@dataclass
class _Session:
    staging: Staging
    staged: list[_Staged] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.device = self.staging.device
        self.encode_map = self.device.encode_map

    def map(self, name: str, array: np.ndarray, role: str) -> int:
        host = NUMPY.view(array)
        length, guard = host.span[1] - host.span[0], GUARD_BYTES * self.staging.guarded
        low = host.span[0]
        offset = guard + (low % 256 if length else 0)
        memory = self.device.allocate(offset + length + guard)
        address = memory.address + offset + host.address - low
        view = dataclasses.replace(host, address=address, device=self.device.ordinal, owner=memory)
        before = None
        if self.staging.guarded:
            before = np.full(offset + length + guard, self.staging.poison, np.uint8)
            if role in ("input", "inout"):
                mirror(view, before, memory.address)[...] = array
            send(self.device, memory.address, before.ctypes.data, before.size, 0)
        elif role in ("input", "inout"):
            send(self.device, view.span[0], low, length, 0)
        self.staged.append(_Staged(name, array, role, view, memory.address, before))
        return view.address

    def launch(self, program: CompiledPlan, launch: KernelLaunch, parameters: Sequence[bytes]) -> None:
        kernel = kernel_of(self.device, program, launch.kernel)
        Packet.filled(kernel, launch.grid, launch.block, launch.shared, parameters, 0)()

    def finish(self) -> None:
        self.device.synchronize(0)
        for staged in self.staged:
            if staged.before is not None:
                self._check_guards(staged, staged.before)
        for staged in self.staged:
            if staged.role in ("output", "inout"):
                staged.array[...] = download(self.device, staged.view, 0)

    def _check_guards(self, staged: _Staged, before: np.ndarray) -> None:
        after = fetch(self.device, staged.start, staged.start + before.size, 0)
        if staged.role != "input":
            mirror(staged.view, before, staged.start)[...] = mirror(staged.view, after, staged.start)
        changed = np.flatnonzero(before != after)
        if changed.size:
            offset = int(changed[0]) - (staged.view.address - staged.start)
            what = f"to its input {staged.name}" if staged.role == "input" else f"outside {staged.name}"
            raise KernelFault(f"A kernel wrote {what}, {offset} bytes from the array's start.")
