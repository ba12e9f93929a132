"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.instructions.floating import FLOATS, TINY
from opspec.runtime.sim.ptx.formats import bits_of, decode, encode, flush
from opspec.runtime.sim.ptx.syntax import DTYPES, Register

_Comparison = Callable[[np.ndarray, np.ndarray], np.ndarray]
_COMPARISONS: dict[str, _Comparison] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINERS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(op: Decoder, packed: str) -> _Comparison:
    """Return the comparison. For a packed type its result has a column for each half."""
    relation, name = op.need(*_COMPARISONS), packed.removesuffix("x2")
    compare = _COMPARISONS["neu" if relation == "ne" and name not in FLOATS else relation]
    flushing, narrow = op.take("ftz"), name in ("f16", "bf16")
    if not flushing and not narrow:
        return compare

    def value(x: np.ndarray) -> np.ndarray:
        if narrow:
            x = decode(x if name == packed else x.view(np.uint16).reshape(-1, 2), name)
        return flush(x, TINY[name]) if flushing else x

    return lambda a, b: compare(value(a), value(b))


@instruction("setp")
def _set_predicate(op: Decoder) -> Step:
    name = op.take_type()
    compare, combine = _comparison(op, name), _COMBINERS.get(op.take(*_COMBINERS))
    if not combine and len(op.items(0)) == 1 and not name.endswith("x2"):
        return op.compute(compare, "pred", name, name)
    targets, a, b = op.targets(0, "pred"), op.source(1, name), op.source(2, name)
    other = op.source(3, "pred") if combine else a

    def step(c: Cohort) -> None:
        holds, extra = compare(a(c), b(c)), other(c)
        for write, result in zip(targets, holds.T.copy() if holds.ndim == 2 else (holds, ~holds), strict=False):
            write(c, combine(result, extra) if combine else result)

    return step


@instruction("set")
def _set(op: Decoder) -> Step:
    result, name = op.take_type(), op.take_type()
    compare, combine = _comparison(op, name), _COMBINERS.get(op.take(*_COMBINERS))
    one = np.ones(1, np.float32)
    if result in FLOATS:
        true = one if result == "f32" else encode(one, result.removesuffix("x2"))
    else:
        true = ~np.zeros(1, np.uint16 if name.endswith("x2") else DTYPES[result])

    def apply(a: np.ndarray, b: np.ndarray, other: np.ndarray | None = None) -> np.ndarray:
        holds = compare(a, b)
        if combine and other is not None:
            holds = combine(holds.T, other).T
        return (holds * true).ravel().view(DTYPES[result])

    return op.compute(apply, result, name, name, *["pred"] * bool(combine))


def select(a: np.ndarray, b: np.ndarray, first: np.ndarray) -> np.ndarray:
    if len(first) == 1:
        return a if first[0] else b
    if a.dtype != b.dtype:
        a, b = bits_of(a), bits_of(b)
    return np.where(first, a, b)


@instruction("selp")
def _select(op: Decoder) -> Step:
    name = "b" + op.take_type()[1:]
    d, x, y = op.operands[:3]
    if not (isinstance(d, Register) and isinstance(x, Register) and isinstance(y, Register)):
        return op.compute(select, name, name, name, "pred")
    key, a, b, first = op.key(d), op.key(x), op.key(y), op.source(3, "pred")
    return lambda c: c.__setitem__(key, select(c[a], c[b], first(c)))


@instruction("slct")
def _select_by_sign(op: Decoder) -> Step:
    flushing, name, kind = op.take("ftz"), "b" + op.take_type()[1:], op.need("s32", "f32")
    return op.compute(lambda a, b, c: select(a, b, (flush(c) if flushing else c) >= 0), name, name, name, kind)
