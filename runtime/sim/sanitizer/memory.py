"""Global memory: the caller's NumPy arrays, used in place."""

from __future__ import annotations

import math
import mmap
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from opspec.errors import ArgumentError
from opspec.runtime.sim.engine.layout import FIRST_ARRAY, SEGMENT_BITS, segment_start
from opspec.runtime.sim.ptx.syntax import WIDEST
from opspec.runtime.sim.reports import Fault
from opspec.runtime.sim.sanitizer.history import Timeline
from opspec.runtime.sim.sanitizer.region import Region, padded_size

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
_LARGEST_WITH_GAPS = 1 << 31  # a larger array can only be sparse, and a map of its gaps would not be
_ROLES = ("input", "inout", "output", "scratch")


def sparse_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that take memory only where they are written, for a sample of a huge grid."""
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


class _HostArray(Region):
    def __init__(self, name: str, array: np.ndarray, role: str, segment: int) -> None:
        host = array.__array_interface__["data"][0]
        axes = list(zip(array.shape, array.strides, strict=True))
        size = sum((extent - 1) * stride for extent, stride in axes) + array.itemsize if array.size else 0
        if size > 1 << SEGMENT_BITS - 2:
            raise ArgumentError(f"{name} spans {size} bytes, which is more than the simulator can address.")
        data = None
        if size:  # padded to whole accesses; the padding is on the same page as the array, and is never touched
            layout = {"data": (host - host % WIDEST, False), "shape": (padded_size(host, size),), "typestr": "|u1"}
            data = np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}, array=array))
        super().__init__(
            f"the {role} `{name}`" if role in ("input", "output") else f"`{name}`",
            segment_start(segment) + host % 256,
            size,
            data=data,
            writable=role != "input",
            initialised=role in ("input", "inout"),
        )
        self.array, self.label, self.role = array, name, role
        self.is_argument = role != "scratch"
        covered = array.itemsize
        for extent, stride in sorted(axes, key=lambda axis: axis[1]):
            if stride <= covered:
                covered += (extent - 1) * stride
        if covered < size <= _LARGEST_WITH_GAPS:
            self.gaps = np.zeros(len(self.data), np.uint8)
            self._by_element(self.gaps, 1)[...] = 1

    def _by_element(self, table: np.ndarray, granule: int) -> np.ndarray:
        """View a table with an entry for each granule in the array's shape, with one more axis within an element."""
        strides = [stride // granule * table.itemsize for stride in self.array.strides]
        shape = (*self.array.shape, self.array.itemsize // granule)
        return as_strided(table[(self.start - self.origin) // granule :], shape, (*strides, table.itemsize))

    def describe(self, offset: int) -> str:
        array, rest = self.array, offset
        index = [0] * array.ndim
        for axis in sorted(range(array.ndim), key=lambda axis: -array.strides[axis]):
            if array.strides[axis] and (array.shape[axis] > 1 or array.size <= 1):
                index[axis], rest = divmod(rest, array.strides[axis])
        return f"element {index} (byte {offset}) of {self.name}"

    def extent(self) -> str:
        return f"shape {self.array.shape} and {super().extent()}"

    def check_written(self) -> None:
        shadow, array = self.shadow, self.array
        if shadow is None or not array.size:
            return
        if shadow.granule and self.gaps is None:
            first, last = self.start - self.origin, self.end - self.origin - 1
            if shadow.stamps["write"][first // shadow.granule : last // shadow.granule + 1].all():
                return
        table = shadow.table("write", math.gcd(array.itemsize, self.start, WIDEST, *array.strides)).ravel()
        unwritten = ~self._by_element(table, shadow.granule).all(axis=-1)
        if count := np.count_nonzero(unwritten):
            index = [int(item) for item in np.unravel_index(unwritten.argmax(), array.shape)]
            raise Fault(
                f"output left unwritten: no thread wrote {self.label}{index}. "
                f"Of its {array.size} elements, in shape {array.shape}, {count} were never written.",
                "unwritten",
            )


class Memory:
    """The arrays of one op call. It serves all of the call's launches, in order."""

    def __init__(self) -> None:
        self.timeline = Timeline()
        self.regions: dict[int, _HostArray] = {}

    def map(self, name: str, array: np.ndarray, role: str) -> int:
        """Return the device address of the array's first element, which equals the host's modulo 256.

        An "input" is read-only, and an "inout" is not. An "output" or "scratch" must be written before it is read,
        and an "output" must end wholly written.
        """
        if role not in _ROLES:
            raise ArgumentError(f"{name} has the role {role!r}, expected one of {_ROLES}.")
        if array.size and any(stride < 0 and n > 1 for n, stride in zip(array.shape, array.strides, strict=True)):
            raise ArgumentError(f"{name} has strides {array.strides}, expected none to be negative.")
        if role != "input" and not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only, but its role is {role!r}.")
        segment = FIRST_ARRAY + len(self.regions)
        self.regions[segment] = _HostArray(name, array, role, segment)
        return self.regions[segment].start

    def stop_checking(self) -> None:
        """Keep no record of accesses from now on. Bounds are still checked."""
        for region in self.regions.values():
            region.shadow = None

    def granules_written(self) -> int:
        shadows = [region.shadow for region in self.regions.values() if region.shadow]
        return sum(int(np.count_nonzero(shadow.stamps.get("write", 0))) for shadow in shadows)

    def finish(self) -> None:
        """Raise `KernelFault` if an element of an output was never written."""
        for region in self.regions.values():
            if region.role == "output":
                region.check_written()
