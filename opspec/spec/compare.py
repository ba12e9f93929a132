"""Judge a result against the reference's, element by element."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opspec.spec.accuracy import Within
from opspec.spec.formats import Format, f32, f64, find_format

Results = Mapping[str, np.ndarray]

_RUNS = 8
_LEAST_STEP = 2.0**-40  # a smaller one is lost in the reference's own rounding
_NARROW_ROUNDINGS = 3  # a narrow format is rounded to a few times; the long sums are still in f32


@dataclass(frozen=True)
class Mismatch:
    """The worst element. `bound` is None where equal bits were expected."""

    index: tuple[int, ...]
    got: float
    expected: float
    bound: float | None
    wrong: int
    total: int

    def describe(self, name: str) -> str:
        allowed = "exactly" if self.bound is None else f"within {self.bound:.3g}"
        return (
            f"{name}{list(self.index)} is {self.got!r}, expected {self.expected!r} {allowed}. "
            f"{self.wrong} of {self.total} elements are wrong."
        )


def _wide(array: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def same_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.view(f"u{a.itemsize}") == b.view(f"u{b.itemsize}")


def _worst(
    got: np.ndarray, expected: np.ndarray, wrong: np.ndarray, badness: np.ndarray, bound: np.ndarray | None
) -> Mismatch | None:
    if not wrong.any():
        return None
    flat = np.where(wrong, np.where(np.isnan(badness), np.inf, badness), -1).argmax()
    index = tuple(map(int, np.unravel_index(flat, got.shape)))
    limit = None if bound is None else float(bound[index])
    return Mismatch(index, got[index].item(), expected[index].item(), limit, int(wrong.sum()), got.size)


def compare_bits(got: np.ndarray, expected: np.ndarray, nans_equal: bool = True) -> Mismatch | None:
    """Both have the same dtype."""
    a, b = _wide(got), _wide(expected)
    wrong = ~(same_bits(got, expected) | (np.isnan(a) & np.isnan(b) & nans_equal))
    with np.errstate(all="ignore"):
        return _worst(got, expected, wrong, np.abs(a - b), None)


def compare_within(
    got: np.ndarray, expected: np.ndarray, bound: np.ndarray, format: Format
) -> tuple[Mismatch | None, float]:
    """Also return the largest share of its bound that a finite element uses. `expected` need not be rounded."""
    a, b = _wide(got), _wide(expected)
    with np.errstate(all="ignore"):
        share = np.abs(a - b) / bound
        close = np.isfinite(a) & np.isfinite(b) & (np.abs(a - b) <= bound)
        right = close | (a == b) | (np.isnan(a) & np.isnan(b))
        if format.kind == "float":
            overflow = _wide(format.round(np.inf))  # an 8-bit format saturates
            slack = np.where(np.isfinite(b), bound, 0)
            right |= ((a == overflow) & (b + slack >= format.max)) | ((a == -overflow) & (b - slack <= -format.max))
    return _worst(got, b, ~right, share, bound), float(np.max(share, where=close & (a != b), initial=0))


def _own_rounding(expected: np.ndarray, format: Format) -> np.ndarray:
    return format.eps * np.abs(_wide(expected)) + format.tiny


def declared_bound(within: Within, expected: np.ndarray, format: Format, arguments: Mapping[str, Any]) -> np.ndarray:
    rtol, atol = (t.get(format, 0.0) if isinstance(t, Mapping) else t for t in (within.rtol, within.atol))
    with np.errstate(all="ignore"):
        own = 0.0 if within.bound is None else _wide(within.bound(expected, **arguments))
        bound = atol + rtol * np.abs(_wide(expected)) + own + _own_rounding(expected, format)
    return np.broadcast_to(bound, expected.shape)


def _is_float(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_float, value))
    format = find_format(value.dtype) if isinstance(value, np.ndarray | np.generic) else None
    return format is not None and format.kind == "float"


def _largest(array: Any) -> float:
    magnitudes = np.abs(_wide(array))
    return float(np.max(magnitudes, where=np.isfinite(magnitudes), initial=0))


class Sensitivities:
    """How far the results of one call move when its float inputs are rounded. `evaluate` runs the reference."""

    def __init__(self, evaluate: Callable[[Mapping[str, Any]], Results], arguments: Mapping[str, Any]) -> None:
        self._evaluate, self._arguments = evaluate, arguments
        self._floats = {name: _wide(value) for name, value in arguments.items() if _is_float(value)}
        self._spreads: dict[Format, dict[str, np.ndarray]] = {}

    def _run(self, floats: Results) -> dict[str, np.ndarray]:
        arguments = dict(self._arguments)
        for name, value in floats.items():
            like = arguments[name]
            arguments[name] = (
                tuple(value)
                if isinstance(like, tuple)
                else np.array(value)
                if isinstance(like, np.ndarray)
                else value[()]
            )
        return {name: _wide(result) for name, result in self._evaluate(arguments).items()}

    @cached_property
    def _centre(self) -> dict[str, np.ndarray]:
        return self._run(self._floats)

    def _spread(self, working: Format) -> dict[str, np.ndarray]:
        if working not in self._spreads:
            rng = np.random.default_rng(0)
            spread = {name: np.zeros(result.shape) for name, result in self._centre.items()}
            step = max(working.eps, _LEAST_STEP)
            for _ in range(_RUNS):
                moved = {n: x * (1 + step * rng.standard_normal(x.shape)) for n, x in self._floats.items()}
                for name, result in self._run(moved).items():
                    spread[name] = np.fmax(spread[name], np.abs(result - self._centre[name]) * (working.eps / step))
            self._spreads[working] = spread
        return self._spreads[working]

    def bound(
        self, name: str, expected: np.ndarray, format: Format, precision: Format, axis_cap: float = np.inf
    ) -> np.ndarray:
        """A longer axis than `axis_cap` counts as that long."""
        working = f64 if precision is f64 else f32
        arrays = [expected, *(value for value in self._arguments.values() if isinstance(value, np.ndarray))]
        longest = min(axis_cap, max(max(array.shape, default=1) for array in arrays))
        largest = max(map(_largest, (expected, *self._floats.values())))
        with np.errstate(all="ignore"):
            spread = self._spread(working)[name]
            bound = _own_rounding(expected, format) + (8 + 4 * longest) * spread + 4 * working.eps * largest
            # A reference that computes in its inputs' dtype has an error of its own.
            bound += np.nan_to_num(np.abs(self._centre[name] - _wide(expected)), posinf=0)
            if precision.eps > working.eps:
                bound += _NARROW_ROUNDINGS * precision.eps / working.eps * spread
                bound += precision.tiny * longest * max(1.0, largest)
        return np.asarray(bound)
