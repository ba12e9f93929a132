"""The packed buffer that one launch is made from."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device

CONFIG = "=7I4xQ16x"  # CUlaunchConfig: grid, block, shared bytes and stream, with no attributes
_NOT_CURRENT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and CUDA_ERROR_INVALID_HANDLE


def padded(size: int) -> int:
    return -(-size // 8) * 8


class Packet:
    """A launch configuration followed by the parameters, and the arguments of cuLaunchKernelEx that point into it."""

    def __init__(self, function: int, sizes: Sequence[int]) -> None:
        *offsets, end = itertools.accumulate(map(padded, sizes), initial=struct.calcsize(CONFIG))
        self.buffer = (ctypes.c_uint64 * (end // 8))()
        start = ctypes.addressof(self.buffer)
        self._pointers = (ctypes.c_void_p * len(sizes))(*(start + offset for offset in offsets))
        # from_param does ctypes' conversion now, once.
        addresses = (start, function, ctypes.addressof(self._pointers))
        self.arguments: tuple[Any, ...] = (*map(ctypes.c_void_p.from_param, addresses), None)

    @classmethod
    def filled(
        cls,
        function: int,
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        stream: int,
        parameters: Sequence[bytes],
    ) -> "Packet":
        packet = cls(function, [len(parameter) for parameter in parameters])
        data = struct.pack(CONFIG, *grid, *block, shared, stream)
        data += b"".join(parameter.ljust(padded(len(parameter)), b"\0") for parameter in parameters)
        ctypes.memmove(packet.buffer, data, len(data))
        return packet

    def launch(self, device: Device, symbol: str) -> None:
        with device.current():
            driver.check(driver.raw("cuLaunchKernelEx")(*self.arguments), f"Launching {symbol}")

    def recover(self, status: int, device: Device, symbol: str) -> None:
        """Deal with a launch that was made without looking at the thread's context, and failed."""
        if status in _NOT_CURRENT:
            self.launch(device, symbol)
        else:
            driver.check(status, f"Launching {symbol}")
