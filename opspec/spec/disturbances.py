"""Hooks for a traced reference, which make its f64 steps behave as a kernel's: they round, underflow and overflow."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from opspec.spec.tracing import Hook, Step


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The steps that round, by what the error is relative to. Any other, such as `maximum` or `floor`, is exact.
_TO_RESULT = _names("""multiply mul rmul imul divide div truediv rtruediv itruediv reciprocal power pow rpow square
    sqrt rsqrt cbrt exp exp2 hypot linear softmax arctan arctan2 arcsin arccos cosh atan atan2 asin acos
    rms_norm normalize cosine_similarity""")
_TO_OPERANDS = _names("add radd iadd subtract sub rsub isub")
_SUMS = _names("sum mean cumsum")
_MATMULS = _names("matmul mm bmm einsum dot")
# Kernels compute these from a sum that has a 1 in it, as `logf(1 + x)`, so a result near 0 has an absolute error.
_TO_ONE = _names("""log log2 log10 log1p expm1 logaddexp logaddexp2 logsumexp log_softmax tanh sinh sin cos tan
    arcsinh arccosh arctanh asinh acosh atanh erf erfc ndtr expit log_expit sigmoid log_sigmoid softplus elu selu celu
    cross_entropy binary_cross_entropy_with_logits""")
_TO_FIRST_OPERAND = _names("logistic gelu silu mish")  # x times a factor of that kind
_ROUNDING = _TO_RESULT | _TO_OPERANDS | _SUMS | _MATMULS | _TO_ONE | _TO_FIRST_OPERAND
_JUMPING = _names("""greater greater_equal less less_equal equal not_equal gt ge lt le eq ne
    floor ceil trunc rint round sign heaviside""")
_WRAPPING = _names("add subtract multiply matmul square power negative absolute left_shift")

_POOL = 1 << 16
_LARGEST_LOGIT = 2.0**10  # beyond it, a softmax is still expected to be near 1 at its peak


@functools.cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 * _POOL)


def gaussians(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Cut from a pool, since drawing them would take longer than the reference."""
    count = math.prod(shape)
    runs = [_pool()[start : start + min(count, _POOL)] for start in rng.integers(_POOL, size=count // _POOL + 1)]
    return (runs[0] if len(runs) == 1 else np.concatenate(runs)[:count]).reshape(shape)


def _is_wide_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.itemsize >= 4


def _numbers(step: Step) -> list[np.ndarray]:
    arrays = (np.asarray(value) for value in step.operands if isinstance(value, np.ndarray | np.generic | int | float))
    return [array for array in arrays if array.dtype.kind in "fiu"]


def _are_short(array: np.ndarray) -> np.ndarray:
    """Which elements have at most 20 significant bits, as indices and their halves do."""
    return np.asarray(np.asarray(array, np.float64).view(np.uint64) & np.uint64(2**33 - 1) == 0)


def _is_short(array: np.ndarray) -> bool:
    return all(_are_short(part).all() for part in (array.flat[-1:], array))  # the last element usually settles it


def _scale(step: Step, operands: list[np.ndarray], result: np.ndarray) -> Any:
    size = np.abs(result)
    if step.name == "softmax" and operands:  # a kernel may take `exp(x - logsumexp(x))`, and round the logsumexp
        return size * (1 + np.minimum(np.abs(operands[0]), _LARGEST_LOGIT))
    if step.method in ("", "__call__") and step.name in _TO_OPERANDS | _TO_FIRST_OPERAND:
        for operand in operands[: 1 if step.name in _TO_FIRST_OPERAND else 2]:
            size = np.maximum(size, np.abs(operand, dtype=np.float64))
    return size + (step.name in _TO_ONE)


def _sum_scale(step: Step, operands: list[np.ndarray], result: np.ndarray) -> Any:
    """Each partial sum is rounded. Where the terms cancel, those are as large as the root of their squares."""
    size, first = np.abs(result), operands[0] if operands else result
    terms = max(first.shape[-1:], default=1) if step.name in _MATMULS else first.size / result.size
    if step.again is not None:
        squares = (x * x if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in step.operands)
        size = np.fmax(size, np.sqrt(np.abs(step.again(*squares)) / (terms if step.name == "mean" else 1)))
    return size * max(1.0, math.sqrt(terms) / 4)


class Rounding:
    """Adds a Gaussian error of relative size `unit` to each step that rounds, and flushes results below `least`."""

    def __init__(self, unit: float, least: float, rng: np.random.Generator) -> None:
        self.unit, self.least, self.rng = unit, least, rng

    def __call__(self, step: Step, result: np.ndarray) -> np.ndarray:
        if step.name not in _ROUNDING or not _is_wide_float(result) or not result.size:
            return result
        operands = _numbers(step)
        is_sum = step.name in _SUMS | _MATMULS or (step.name == "add" and step.method in ("reduce", "accumulate"))
        if _is_short(result) and all(_is_short(x) and not (is_sum and (x % 1).any()) for x in operands):
            return result
        scale = _sum_scale(step, operands, result) if is_sum else _scale(step, operands, result)
        moved = result + self.unit * scale * gaussians(result.shape, self.rng)
        return np.where(np.isfinite(result), moved * (np.abs(moved) >= self.least), result)


class ExactJumps:
    """Keeps a perturbed input from crossing a jump, such as `floor`'s, that it reaches with no rounding on the way.

    A kernel has that input exactly, and so has no excuse there. A perturbed value is known again by its random bits.
    Only short inputs are put back, beside short constants: in a kernel, 1 + 1e-9 is 1.
    """

    def __init__(self, exact: Iterable[np.ndarray], perturbed: Iterable[np.ndarray], then: Hook | None) -> None:
        self.inputs, self.then, self.has_acted = list(zip(exact, perturbed, strict=True)), then, False

    def __call__(self, step: Step, result: np.ndarray) -> np.ndarray:
        if step.name not in _JUMPING or step.again is None or step.method not in ("", "__call__"):
            return self.then(step, result) if self.then else result
        if not all(_is_short(x) for x in _numbers(step) if not x.ndim and self._restored(x) is x):
            return result
        operands = [self._restored(x) if isinstance(x, np.ndarray) else x for x in step.operands]
        if all(map(operator.is_, operands, step.operands)):
            return result
        exact = np.asarray(step.again(*operands))
        self.has_acted |= not np.array_equal(exact, result, equal_nan=True)
        return exact

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The perturbed magnitudes in order, and the exact ones. A NaN comes last, so that every search ends within."""
        short = [np.abs([new[_are_short(old)], old[_are_short(old)]]) for old, new in self.inputs]
        pairs = np.concatenate([*short, [[np.nan], [np.nan]]], axis=1)
        perturbed, exact = pairs[:, np.argsort(pairs[0])]
        return perturbed, exact

    def _restored(self, array: np.ndarray) -> np.ndarray:
        if array.dtype != np.float64:
            return array
        perturbed, exact = self._table
        place = np.searchsorted(perturbed, np.abs(array))
        found = (perturbed[place] == np.abs(array)) & (perturbed[place] != exact[place])
        return np.where(found, np.copysign(exact[place], array), array) if found.any() else array


class Underflow:
    """Adds a Gaussian error of size `tiny` to each step that rounds."""

    def __init__(self, tiny: float, rng: np.random.Generator) -> None:
        self.tiny, self.rng = tiny, rng

    def __call__(self, step: Step, result: np.ndarray) -> np.ndarray:
        return self.disturb(result) if step.name in _ROUNDING and _is_wide_float(result) else result

    def disturb(self, array: np.ndarray) -> np.ndarray:
        return array + np.minimum(np.abs(array), self.tiny) * gaussians(array.shape, self.rng)


class Overflow:
    """Turns each float beyond `limit` into NaN, which then marks what depends on it. Notes an integer that wraps."""

    def __init__(self, limit: float) -> None:
        self.limit, self.wrapped = limit, False

    def __call__(self, step: Step, result: np.ndarray) -> np.ndarray:
        if result.dtype.kind in "iu" and result.size:
            exact, limits = self._unwrapped(step), np.iinfo(result.dtype)
            self.wrapped |= exact is not None and not ((exact >= limits.min) & (exact < limits.max + 1)).all()
        return self.mark(result) if step.name in _ROUNDING and _is_wide_float(result) else result

    def mark(self, array: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(array) & (np.abs(array) > self.limit), np.nan, array)

    def _unwrapped(self, step: Step) -> np.ndarray | None:
        if step.name == "astype":
            return np.trunc(np.asarray(step.operands[0], np.float64))
        if step.name not in _WRAPPING or step.again is None or step.method in ("at", "reduceat", ""):
            return None
        wide = [np.asarray(operand, np.float64) for operand in step.operands]
        return np.asarray(wide[0] * 2 ** wide[1] if step.name == "left_shift" else step.again(*wide, dtype=np.float64))
