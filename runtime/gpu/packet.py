"""The packed buffer that one launch is made from."""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opspec.codegen.lowering.plan import Attributes
from opspec.codegen.python.snippets import CONFIG, padded
from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device

_NOT_CURRENT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and CUDA_ERROR_INVALID_HANDLE
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6  # CUlaunchAttributeID


@dataclass(frozen=True)
class LoadedKernel:
    device: Device
    symbol: str
    handle: int  # a CUkernel, which runs in whichever context is current
    attributes: Attributes = field(default_factory=Attributes)


@functools.cache
def _attribute_array(attributes: Attributes) -> tuple[Any, int]:
    """An array of CUlaunchAttribute, which lives as long as the process, and its length."""
    listed = [(_CLUSTER_DIMENSION, *attributes.cluster)] * (attributes.cluster != (1, 1, 1))
    listed += [(_COOPERATIVE, 1, 0, 0)] * attributes.cooperative
    listed += [(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * attributes.pdl
    return ctypes.create_string_buffer(b"".join(struct.pack("=I4x3I52x", *one) for one in listed)), len(listed)


class Packet:
    """A launch configuration followed by the parameters. Calling it launches them."""

    def __init__(self, kernel: LoadedKernel, sizes: Sequence[int]) -> None:
        *offsets, end = itertools.accumulate(map(padded, sizes), initial=struct.calcsize(CONFIG))
        array, count = _attribute_array(kernel.attributes)
        self.kernel, self.sizes, self.attributes = kernel, sizes, (ctypes.addressof(array), count)
        self.buffer = (ctypes.c_uint64 * (end // 8))()
        start = ctypes.addressof(self.buffer)
        self.pointers = (ctypes.c_void_p * len(sizes))(*(start + offset for offset in offsets))
        # The buffer, and then the arguments of cuLaunchKernelEx. from_param does ctypes' conversion now, once.
        addresses = (start, kernel.handle, ctypes.addressof(self.pointers))
        self.parts: tuple[Any, ...] = (memoryview(self.buffer).cast("B"), *map(ctypes.c_void_p.from_param, addresses))

    @classmethod
    def filled(
        cls,
        kernel: LoadedKernel,
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        parameters: Sequence[bytes],
        stream: int,
    ) -> "Packet":
        packet = cls(kernel, [len(parameter) for parameter in parameters])
        config = struct.pack(CONFIG, *grid, *block, shared, stream, *packet.attributes)
        packet.parts[0][:] = config + b"".join(data.ljust(padded(len(data)), b"\0") for data in parameters)
        return packet

    def __call__(self) -> None:
        with self.kernel.device.current():
            driver.check(driver.raw("cuLaunchKernelEx")(*self.parts[1:], None), f"Launching {self.kernel.symbol}")

    def recover(self, status: int) -> None:
        """Deal with a launch that was made without looking at the thread's context, and failed."""
        if status in _NOT_CURRENT:
            self()
        else:
            driver.check(status, f"Launching {self.kernel.symbol}")


class PerThread(Packet, threading.local):
    """A packet that is packed anew for each launch, and so has a buffer for each thread."""
