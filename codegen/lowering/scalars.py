"""Which numbers a scalar argument accepts."""

import dataclasses
import functools
import math
import sys

import numpy as np

from opspec.codegen.lowering.choices import format_of
from opspec.codegen.lowering.signature import Signature
from opspec.codegen.lowering.steps import ReadScalar
from opspec.spec.arguments import Scalar
from opspec.spec.formats import Format, f64


def lower_scalars(signature: Signature) -> list[ReadScalar]:
    return [
        read_scalar(name, kind, format_of(kind.dtype, signature.choices))
        for name, kind in signature.op.inputs.items()
        if isinstance(kind, Scalar) and signature.choices.get(name, True)
    ]


@functools.lru_cache(maxsize=1024)
def read_scalar(name: str, kind: Scalar, format: Format) -> ReadScalar:
    """The declared bounds are rounded as the value is, so that a bound itself is always accepted."""
    if format.kind != "float":
        lows = [format.min, -math.inf if kind.min is None else kind.min]
        lows += [-math.inf if kind.above in (None, -math.inf) else kind.above // 1 + 1]
        limits = max(lows), min(format.max, math.inf if kind.max is None else kind.max)
        return ReadScalar(name, name, kind, format, math.inf, limits)
    # Up to half a step above the largest value rounds down to it.
    largest = min(format.max + 2.0 ** (math.frexp(format.max)[1] - 2) * format.eps * 0.999, sys.float_info.max)
    if (kind.min, kind.max, kind.above) == (None, None, None):
        return ReadScalar(name, name, kind, format, largest, None)
    low = -math.inf if kind.min is None else format.round(kind.min).item()
    if kind.above is not None:
        low = max(low, _next_up(format.round(kind.above).item(), format))
    high = math.inf if kind.max is None else format.round(kind.max).item()
    return ReadScalar(name, name, kind, format, largest, (low, high))


def converted_scalar(signature: Signature, name: str, format: Format) -> ReadScalar:
    """Read a scalar again for a parameter of another format, which must hold it. Its own bounds are checked already."""
    kind = signature.op.inputs[name]
    assert isinstance(kind, Scalar)
    declared = format_of(kind.dtype, signature.choices)
    unbounded = dataclasses.replace(kind, min=None, max=None, above=None)
    through = declared if declared.kind == "float" and declared is not f64 else None
    return dataclasses.replace(read_scalar(name, unbounded, format), slot=f"{name}.as_{format}", through=through)


def _next_up(value: float, format: Format) -> float:
    """The least number of the format that is above this one."""
    with np.errstate(all="ignore"):
        above = np.nextafter(format.round(value), format.round(math.inf)).item()
    return above if above > value else math.inf
