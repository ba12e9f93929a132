"""Tensor maps: the simulator's own 128 bytes, under the driver's rules."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from opspec.errors import ArgumentError

SIZE = 128
_MAGIC = b"tmap"
_LAYOUT = struct.Struct("<4sBBBxQ5Q5Q5H")
_MAX_BOX_BYTES = 228 * 1024


def swizzled(addresses: np.ndarray, span: int, base: int = 0) -> np.ndarray:
    """Permute the 16-byte pieces in each `span` bytes of shared memory. The pattern starts at 128-byte line `base`."""
    return addresses ^ ((addresses >> 3) - 16 * base & span - 16) if span else addresses


@dataclass(frozen=True)
class TensorMap:
    """Axes are outermost first, and `strides` has one in bytes for each."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    @cached_property
    def pieces(self) -> np.ndarray:
        """Where in the box each 16-byte piece starts, as [axis, piece]."""
        per_piece = 16 // self.itemsize
        starts = np.indices((*self.box[:-1], self.box[-1] // per_piece)).reshape(len(self.box), -1)
        starts[-1] *= per_piece
        return starts

    @cached_property
    def shared_offsets(self) -> np.ndarray:
        """Where in shared memory each piece lies, before swizzling. A narrow row still takes the swizzle's span."""
        row_bytes = self.box[-1] * self.itemsize
        row, offset = np.divmod(16 * np.arange(self.pieces.shape[1]), row_bytes)
        return row * (self.swizzle or row_bytes) + offset


def _broken_rule(m: TensorMap) -> str | None:
    rank = len(m.shape)
    if not 1 <= rank <= 5 or len(m.box) != rank or len(m.strides) != rank:
        return "1 to 5 axes, each with a box size, and all but the last with a stride"
    row_bytes = m.box[-1] * m.itemsize
    rules = {
        "elements of 1, 2, 4 or 8 bytes": m.itemsize in (1, 2, 4, 8),
        "a swizzle of 0, 32, 64 or 128": m.swizzle in (0, 32, 64, 128),
        "an address that is a multiple of 16": m.address % 16 == 0,
        "sizes from 1 to 2**32": all(1 <= size <= 1 << 32 for size in m.shape),
        "strides that are multiples of 16 below 2**40": all(0 <= s < 1 << 40 and s % 16 == 0 for s in m.strides[:-1]),
        "box sizes from 1 to 256": all(1 <= size <= 256 for size in m.box),
        "a box whose rows are a multiple of 16 bytes": row_bytes % 16 == 0,
        "a box whose rows are no wider than the swizzle": row_bytes <= (m.swizzle or row_bytes),
        "a box that fits in shared memory": math.prod(m.box) * m.itemsize <= _MAX_BOX_BYTES,
    }
    return next((rule for rule, kept in rules.items() if not kept), None)


def encode_tensor_map(
    address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
) -> bytes:
    """Return a kernel parameter. Axes are outermost first; `strides` are in bytes, for every axis but the last."""
    layout = TensorMap(address, itemsize, tuple(shape), (*strides, itemsize), tuple(box), swizzle)
    if rule := _broken_rule(layout):
        raise ArgumentError(
            f"A tensor map needs {rule}. This one has shape {layout.shape}, byte strides {layout.strides}, "
            f"box {layout.box}, swizzle {swizzle} and address {address:#x}."
        )
    padding = (0,) * (5 - len(shape))
    axes = (*shape, *padding, *layout.strides, *padding, *box, *padding)
    return _LAYOUT.pack(_MAGIC, len(shape), itemsize, swizzle, address, *axes).ljust(SIZE, b"\0")


@lru_cache(maxsize=64)
def decode_tensor_map(data: bytes) -> TensorMap | None:
    magic, rank, itemsize, swizzle, address, *axes = _LAYOUT.unpack_from(data)
    shape, strides, box = (tuple(axes[start : start + rank]) for start in (0, 5, 10))
    return TensorMap(address, itemsize, shape, strides, box, swizzle) if magic == _MAGIC else None
