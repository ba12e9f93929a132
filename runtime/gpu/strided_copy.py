"""Copy between two device views of one shape, whatever their strides."""

import functools
import math
import struct

from opspec.runtime.arrays.view import View
from opspec.spec.arguments import MAX_RANK
from opspec.templates import ROOT

SYMBOL = "opspec_strided_copy"
BLOCK = (256, 1, 1)
_MAX_BLOCKS = 2**16


@functools.cache
def ptx() -> str:
    return (ROOT / "host" / "strided_copy.ptx").read_text()


def arrange(source: View, target: View) -> tuple[tuple[int, int, int], list[bytes]]:
    """Return the grid and the parameters. The views must not be empty."""
    # Start from the bytes of one element, and fold in each axis that continues the one inside it in both views.
    axes = [(source.format.size, 1, 1)]
    for size, read, write in zip(source.shape[::-1], source.strides[::-1], target.strides[::-1], strict=True):
        inner, inner_read, inner_write = axes[-1]
        if (read, write) == (inner * inner_read, inner * inner_write):
            axes[-1] = (inner * size, inner_read, inner_write)
        elif size > 1:
            axes.append((size, read, write))
    unit = math.gcd(
        8, axes[0][0], source.address, target.address, *(stride for axis in axes[1:] for stride in axis[1:])
    )
    axes[0] = (axes[0][0] // unit, unit, unit)
    count = source.nbytes // unit
    table = b"".join(struct.pack("=3q", *axis) for axis in axes).ljust(24 * (MAX_RANK + 1), b"\0")
    header = [struct.pack("=Q", number) for number in (source.address, target.address, count)]
    grid = (min(-(-count // BLOCK[0]), _MAX_BLOCKS), 1, 1)
    return grid, [*header, struct.pack("=I", unit), struct.pack("=I", len(axes)), table]
