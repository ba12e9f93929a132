"""Where an array's elements are, whichever library owns it."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from opspec.spec.formats import Format

HOST = -1  # the device number of ordinary memory


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class View:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    format: Format
    device: int
    writable: bool = True
    owner: object = None  # keeps the memory alive

    @classmethod
    def dense(cls, address: int, shape: tuple[int, ...], format: Format, device: int, owner: object = None) -> "View":
        return cls(address, shape, dense_strides(shape, format.size), format, device, True, owner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.format.size

    @property
    def is_dense(self) -> bool:
        expected = self.format.size
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return self.address % self.format.size == 0 or expected == 0

    @property
    def has_dense_rows(self) -> bool:
        """Whether whole, non-negative strides and a dense last axis describe it."""
        strides = [stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        whole = all(stride >= 0 and stride % self.format.size == 0 for stride in (self.address, *strides))
        return whole and (not self.shape or self.shape[-1] <= 1 or self.strides[-1] == self.format.size)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address that it covers, and one past the highest."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, self.address + sum(reach for reach in reaches if reach > 0) + self.format.size

    @property
    def may_overlap_itself(self) -> bool:
        extent = self.format.size
        for stride, size in sorted((abs(stride), size) for size, stride in zip(self.shape, self.strides, strict=True)):
            if size > 1 and stride < extent:
                return 0 not in self.shape
            extent += (size - 1) * stride
        return False

    def overlaps(self, other: "View") -> bool:
        (low, high), (other_low, other_high) = self.span, other.span
        if max(low, other_low) >= min(high, other_high):
            return False
        try:
            return np.shares_memory(self.numpy(), other.numpy(), max_work=100_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def numpy(self) -> np.ndarray:
        """A NumPy array over the same addresses. Only one in host memory may be read."""
        if 0 in self.shape:
            return np.empty(self.shape, self.format.numpy)
        interface = {"version": 3, "shape": self.shape, "strides": self.strides, "typestr": f"=u{self.format.size}"}
        holder = SimpleNamespace(__array_interface__=interface | {"data": (self.address, not self.writable)}, view=self)
        return np.asarray(holder).view(self.format.numpy)


@dataclass(frozen=True, slots=True)
class Shaped:
    """What an array's place in a declaration depends on."""

    shape: tuple[int, ...]
    format: Format
