"""Encode TMA descriptors."""

import ctypes

from opspec.errors import ArgumentError
from opspec.runtime.gpu import driver

_DATA_TYPE = {1: 0, 2: 1, 4: 2, 8: 4}  # a copy needs only the size, so each is the unsigned integer of that size
_SWIZZLE = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2
_INVALID_VALUE = 1


def encode_tensor_map(
    address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int
) -> bytes:
    """Axes go outermost first here, and innermost first in the driver."""
    rank, room = len(shape), ctypes.create_string_buffer(256)
    aligned = -(-ctypes.addressof(room) // 128) * 128
    status = driver.raw("cuTensorMapEncodeTiled")(
        ctypes.c_void_p(aligned),
        _DATA_TYPE[itemsize],
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 5)(*shape[::-1]),
        (ctypes.c_uint64 * 5)(*strides[::-1]),
        (ctypes.c_uint32 * 5)(*box[::-1]),
        (ctypes.c_uint32 * 5)(1, 1, 1, 1, 1),
        0,
        _SWIZZLE[swizzle],
        _PROMOTE_128_BYTES,
        0,
    )
    if status == _INVALID_VALUE:
        raise ArgumentError(
            f"the driver refused a tensor map of shape {shape}, strides {strides}, box {box} and swizzle {swizzle} at "
            f"{address:#x}. The address, the strides and a box's row must be multiples of 16 bytes, a box at most 256 "
            "along each axis, and its row no longer than the swizzle: say so in the variant's `when`."
        )
    driver.check(status, "cuTensorMapEncodeTiled")
    return ctypes.string_at(aligned, 128)


def mend_small_tensor(encoded: bytes, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    """Drivers up to CUDA 13.1 can set bit 85 for a tensor that spans under 128 KiB; Blackwell then reads past it."""
    last = sum((size - 1) * stride for size, stride in zip(shape, (*strides, itemsize), strict=True))
    is_small = last + itemsize < 128 * 1024
    return (int.from_bytes(encoded, "little") & ~(is_small << 85)).to_bytes(128, "little")
