"""Where an array's elements are, whichever library owns it."""

import dataclasses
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
    device: int = HOST
    writable: bool = True
    owner: object = None  # keeps the memory alive
    is_snapshot: bool = False  # it is a copy that was made for reading, and does not follow the caller's array

    @classmethod
    def dense(cls, address: int, shape: tuple[int, ...], format: Format, device: int, owner: object = None) -> "View":
        return cls(address, shape, dense_strides(shape, format.size), format, device, True, owner)

    @classmethod
    def laid_out(cls, shape: tuple[int, ...], format: Format, device: int, strides: tuple[int, ...] | None) -> "View":
        """An output that has no memory yet: its span says how much it needs. Strides are in elements."""
        in_bytes = dense_strides(shape, format.size) if strides is None else tuple(s * format.size for s in strides)
        return cls(0, shape, in_bytes, format, device)

    def at(self, address: int, owner: object) -> "View":
        return dataclasses.replace(self, address=address, owner=owner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.format.size

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address that it covers, and one past the highest."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, self.address + sum(reach for reach in reaches if reach > 0) + self.format.size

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
    strides: tuple[int, ...] | None = None  # in elements, of an output that declares them
