"""Judge a result against the reference's, element by element."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.spec.accuracy import Within
from opspec.spec.formats import Format

Results = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Mismatch:
    """The worst element. `bound` is None where equal bits were expected."""

    index: tuple[int, ...]
    got: float
    expected: float
    bound: float | None
    wrong: int
    total: int

    @property
    def is_unbounded(self) -> bool:
        return bool(np.isnan(self.bound or 0) and np.isfinite([self.got, self.expected]).all())

    def describe(self, name: str) -> str:
        allowed = " exactly" if self.bound is None else f" within {self.bound:.3g}" * bool(np.isfinite(self.expected))
        return (
            f"{name}{list(self.index)} is {self.got!r}, expected {self.expected!r}{allowed}. "
            f"{self.wrong} of {self.total} elements are wrong."
        )


def wide(array: Any) -> np.ndarray:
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


def compare_bits(
    got: np.ndarray, expected: np.ndarray, nans_equal: bool = True, excused: np.ndarray | bool = False
) -> Mismatch | None:
    """Both have the same dtype."""
    if (same := same_bits(got, expected)).all():
        return None
    a, b = wide(got), wide(expected)
    wrong = ~(same | (np.isnan(a) & np.isnan(b) & nans_equal) | excused)
    with np.errstate(all="ignore"):
        return _worst(got, expected, wrong, np.abs(a - b), None)


def compare_within(
    got: np.ndarray, expected: np.ndarray, bound: np.ndarray, format: Format, excused: np.ndarray | bool = False
) -> tuple[Mismatch | None, float]:
    """Also return the largest share of its bound that an element uses, the output's own rounding aside."""
    a, b = wide(got), wide(expected)
    b = np.maximum(b, format.min) if format.min > 0 else b  # e8m0 has no zero and no sign, and saturates
    with np.errstate(all="ignore"):
        rounding = with_rounding(np.zeros(()), b, format)
        share = (np.abs(a - b) - rounding) / (bound - rounding)
        excess = np.abs(a - b) / bound
        close = np.isfinite(a) & np.isfinite(b) & (np.abs(a - b) <= bound)
        right = close | (a == b) | (np.isnan(a) & np.isnan(b)) | excused
        if format.kind == "float":
            overflow = wide(format.round(np.inf))  # an 8-bit format saturates
            slack = np.where(np.isfinite(b), bound, 0)
            right |= ((a == overflow) & (b + slack >= format.max)) | ((a == -overflow) & (b - slack <= -format.max))
    return _worst(got, b, ~right, excess, bound), float(
        np.max(share, where=close & (share > 0) & ~np.asarray(excused), initial=0)
    )


def with_rounding(error: np.ndarray, exact: np.ndarray, format: Format) -> np.ndarray:
    """Add half a step of `format`, taken at the largest value that lies within `error` of `exact`."""
    if format.kind != "float":
        return np.asarray(error)
    with np.errstate(all="ignore"):
        power = (np.asarray(np.abs(exact) + error).view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
        step = np.maximum(power * format.eps, format.tiny)
        # A value may be rounded to f32 on its way to a narrower format, and can then land on a tie.
        return np.asarray(error + step / 2 + (power * 2.0**-24 if format.size < 4 else 0))


def declared_bound(within: Within, expected: np.ndarray, format: Format, arguments: Mapping[str, Any]) -> np.ndarray:
    rtol, atol = (t.get(format, 0.0) if isinstance(t, Mapping) else t for t in (within.rtol, within.atol))
    with np.errstate(all="ignore"):
        own = 0.0 if within.bound is None else wide(within.bound(expected.copy(), **arguments))
        error = np.broadcast_to(atol + rtol * np.abs(wide(expected)) + own, expected.shape)
    return with_rounding(error, wide(expected), format)


def is_too_wide(expected: np.ndarray, bound: np.ndarray, format: Format) -> bool | None:
    """Whether most elements could be off by half of their value, and pass. None if there are none to tell by."""
    size = np.abs(wide(expected))
    telling = (size > 8 * format.tiny) & (size < format.max)
    if (unflushed := telling & (size > 2.0**-90)).any():
        telling = unflushed
    return bool(2 * np.count_nonzero(telling & (2 * bound >= size)) > telling.sum()) if telling.any() else None
