"""Copy between two device arrays of one shape, whatever their strides."""

import functools
import math
import struct
from typing import Any, NamedTuple

from opspec.codegen.python.snippets import CONFIG
from opspec.runtime.gpu import driver, modules
from opspec.runtime.gpu.device import Device
from opspec.runtime.gpu.packet import LoadedKernel, PerThread
from opspec.spec.arguments import MAX_RANK
from opspec.templates import ROOT

BLOCK = (256, 1, 1)
_MAX_BLOCKS = 2**16
_TILE = 64
_TABLE_BYTES = 32 + 24 * (MAX_RANK + 1)
_pack = struct.Struct(f"{CONFIG}QQ{_TABLE_BYTES}s").pack_into


class Axis(NamedTuple):
    size: int
    read: int  # the source's stride, in bytes
    write: int


class Arrangement(NamedTuple):
    """A launch of one of the two kernels. Its parameters are the source, the target and the table."""

    symbol: str
    ptx: str
    blocks: int
    table: bytes


@functools.cache
def _ptx(kernel: str, unit: int, width: int = 1) -> str:
    import jinja2

    source = (ROOT / "host" / f"{kernel}.ptx.j2").read_text()
    return jinja2.Template(source, trim_blocks=True).render(unit=unit, width=width, table_bytes=_TABLE_BYTES)


def _table(header: list[int], axes: list[Axis]) -> bytes:
    return struct.pack(f"=4q{3 * len(axes)}q", *header, *(n for axis in axes for n in axis)).ljust(_TABLE_BYTES, b"\0")


def arrange(
    shape: tuple[int, ...], reads: tuple[int, ...], writes: tuple[int, ...], itemsize: int, bits: int
) -> Arrangement:
    """`bits` are the low bits of both addresses. The arrays must not be empty."""
    # Start from the bytes of one element, and fold in each axis that continues the one inside it in both arrays.
    axes = [Axis(itemsize, 1, 1)]
    for axis in sorted(map(Axis, shape, reads, writes), key=lambda axis: abs(axis.write)):
        if axis[1:] == (axes[-1].size * axes[-1].read, axes[-1].size * axes[-1].write):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    (run, _, _), *outer = axes
    unit = math.gcd(16, run, bits, *(stride for axis in outer for stride in axis[1:]))
    across = min(outer[1:], key=lambda axis: abs(axis.read) or math.inf, default=None)
    is_crossed = across and unit == run <= 8 and 0 < abs(across.read) < abs(outer[0].read)
    if across and is_crossed and min(across.size, _TILE) * min(outer[0].size, _TILE) >= _TILE**2 // 8:  # or most idle
        return _transposing(unit, across, outer[0], [axis for axis in outer[1:] if axis is not across], bits)
    count = math.prod(shape) * itemsize // unit
    axes = [Axis(run // unit, unit, unit)] * (run > unit or not outer) + outer
    blocks = min(-(-count // BLOCK[0]), _MAX_BLOCKS)
    return Arrangement(
        "opspec_strided_copy", _ptx("strided_copy", unit), blocks, _table([count, len(axes), 0, 0], axes)
    )


def _transposing(unit: int, read: Axis, written: Axis, others: list[Axis], bits: int) -> Arrangement:
    """The source is densest along `read`, and the target along `written`."""
    width = 2 if unit == 8 else 4
    strides = (read.write, written.read, *(stride for axis in others for stride in axis[1:]))
    is_whole = read.size % width == written.size % width == math.gcd(bits, *strides) % (width * unit) == 0
    ptx = _ptx("transposing_copy", unit, width if is_whole and read.read == written.write == unit else 1)
    blocks = -(-read.size // _TILE) * -(-written.size // _TILE) * math.prod(axis.size for axis in others)
    return Arrangement("opspec_transposing_copy", ptx, blocks, _table([len(others), 0, 0, 0], [read, written, *others]))


class Copier:
    """Copies between arrays of one layout. The kernel depends on the addresses' alignment, so it is chosen late."""

    def __init__(self, device: Device, *layout: Any) -> None:
        self._device, self._layout, self._launch = device, layout, driver.raw("cuLaunchKernelEx")
        self._ready: dict[int, tuple[PerThread, int, bytes]] = {}

    def __call__(self, source: int, target: int, stream: int) -> None:
        bits = (source | target) % 16
        packet, blocks, table = self._ready.get(bits) or self._prepare(bits)
        buffer, config, function, pointers = packet.parts
        _pack(buffer, 0, blocks, 1, 1, *BLOCK, 0, stream, 0, 0, source, target, table)
        if status := self._launch(config, function, pointers, None):
            packet.recover(status)

    def _prepare(self, bits: int) -> tuple[PerThread, int, bytes]:
        shape, reads, writes, itemsize = self._layout
        symbol, ptx, blocks, table = arrange(shape, reads, writes, itemsize, bits)
        kernel = LoadedKernel(self._device, symbol, modules.load(self._device, ptx, symbol))
        return self._ready.setdefault(bits, (PerThread(kernel, (8, 8, _TABLE_BYTES)), blocks, table))


copier = functools.lru_cache(maxsize=256)(Copier)
