"""The default bound: how far each element of the reference's results moves when it is computed as a kernel would."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opspec.spec.compare import Results, wide, with_rounding
from opspec.spec.disturbances import ExactJumps, Overflow, Rounding, Underflow, gaussians
from opspec.spec.formats import Format, f32, f64, find_format
from opspec.spec.tracing import Hook

Evaluate = Callable[[Mapping[str, Any], Hook | None], Results]

_RUNS = 8
_LEAST_STEP = 2.0**-40  # a smaller one is lost in the reference's own rounding
_ENLARGED = 4  # steps are disturbed by this many roundings, so that a run crosses any jump that a kernel can
_NARROW_ROUNDINGS = 3  # a narrow format is rounded to a few times; the long sums are still in f32
_FEWEST_TERMS = 32
_FLUSHED = {f32: 2.0**-100, f64: 2.0**-1000}  # a factor may underflow before the product would


def _is_float(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_float, value))
    format = find_format(value.dtype) if isinstance(value, np.ndarray | np.generic) else None
    return format is not None and format.kind == "float"


def _like(original: Any, value: np.ndarray) -> Any:
    if isinstance(original, tuple):
        return tuple(value)
    return np.asarray(value) if isinstance(original, np.ndarray) else value[()]


class Sensitivities:
    """For one call. `evaluate` runs the reference, traced if it is given a hook. Runs are made on first need."""

    def __init__(self, evaluate: Evaluate, arguments: Mapping[str, Any]) -> None:
        self._evaluate, self._arguments = evaluate, arguments
        self._known: dict[tuple[object, ...], dict[str, np.ndarray]] = {}
        self._rng = np.random.default_rng(0)
        self._unstable: dict[str, np.ndarray] = {}
        self._has_jumps = False  # whether some input lies exactly at one, which the noise's runs find out

    def bounds(
        self, name: str, expected: np.ndarray, format: Format, precision: Format, axis_cap: float = math.inf
    ) -> Iterator[np.ndarray]:
        """Ever wider parts of the bound, the last being all of it. Most results fit an early one, which is cheaper.

        A longer axis than `axis_cap` counts as that long.
        """
        working, exact = f64 if precision is f64 else f32, wide(expected)
        arrays = [exact, *(value for value in self._arguments.values() if isinstance(value, np.ndarray))]
        longest = min(axis_cap, max(max(array.shape, default=1) for array in arrays))
        error = 4 * working.eps * np.abs(exact) + _FLUSHED[working]
        yield with_rounding(error, exact, format)
        # A reference that computes in its inputs' dtype has an error of its own.
        error = error + np.nan_to_num(np.abs(self._centre[name] - exact), posinf=0) + 8 * self.noise(working)[name]
        if precision.eps > working.eps:
            error += precision.eps * (np.abs(exact) + _NARROW_ROUNDINGS / working.eps * self._spread(working)[name])
            if precision.tiny > _FLUSHED[working]:
                error += precision.tiny * longest + (3 + math.sqrt(longest)) * self._underflow(precision)[name]
        yield with_rounding(error, exact, format)
        terms = np.full(exact.shape, limit := min(longest, _FEWEST_TERMS), np.float64)
        while True:
            yield with_rounding(error + (8 + 4 * terms) * self._spread(working)[name], exact, format)
            longer = (terms == limit) & (limit < longest and self._depends_on_more(limit)[name])
            if not longer.any():
                return
            terms[longer] = limit = min(longest, 8 * limit)

    def noise(self, working: Format) -> dict[str, np.ndarray]:
        """The most that each element moves when the inputs and every step are rounded."""
        step = max(_ENLARGED * working.eps, _LEAST_STEP)
        hook = Rounding(step, _FLUSHED[working] / 2**20, self._rng)
        return self._moved(("noise", working), lambda: self._run_rounded(step, hook), working.eps / step)

    def out_of_range(self, limit: float) -> dict[str, np.ndarray]:
        """The elements that depend on a value beyond `limit`, or that rounding makes infinite or NaN."""
        if ("range", limit) not in self._known:
            self.noise(f32)
            hook = Overflow(limit)
            limited = self._run({name: hook.mark(x) for name, x in self.floats.items()}, hook)
            self._known["range", limit] = {
                name: np.asarray((limited[name] != centre) | self._unstable[name] | hook.wrapped)
                for name, centre in self._centre.items()
            }
        return self._known["range", limit]

    def arguments_at(self, floats: Results) -> dict[str, Any]:
        return {**self._arguments, **{name: _like(self._arguments[name], x) for name, x in floats.items()}}

    @cached_property
    def floats(self) -> dict[str, np.ndarray]:
        """The float arguments, in f64."""
        return {name: wide(value) for name, value in self._arguments.items() if _is_float(value)}

    @cached_property
    def _centre(self) -> dict[str, np.ndarray]:
        return self._run(self.floats)

    def _run(self, floats: Results, hook: Hook | None = None) -> dict[str, np.ndarray]:
        arguments = self.arguments_at(floats)
        if hook is not None:
            with contextlib.suppress(Exception):  # not all code takes a subclass; its inputs are disturbed even so
                return {name: wide(result) for name, result in self._evaluate(arguments, hook).items()}
        return {name: wide(result) for name, result in self._evaluate(arguments, None).items()}

    def _run_rounded(self, step: float, hook: Hook | None = None) -> dict[str, np.ndarray]:
        rounded = {name: x * (1 + step * gaussians(x.shape, self._rng)) for name, x in self.floats.items()}
        jumps = ExactJumps(self.floats.values(), rounded.values(), hook)
        results = self._run(rounded, jumps if hook or self._has_jumps else None)
        self._has_jumps |= jumps.has_acted
        return results

    def _moved(self, key: tuple[object, ...], run: Callable[[], Results], factor: float = 1) -> dict[str, np.ndarray]:
        if key not in self._known:
            most = {name: np.zeros(centre.shape) for name, centre in self._centre.items()}
            for _ in range(_RUNS):
                for name, result in run().items():
                    most[name] = np.fmax(most[name], np.abs(result - self._centre[name]) * factor)
                    self._unstable[name] = self._unstable.get(name, False) | ~np.isfinite(result)
            self._known[key] = most
        return self._known[key]

    def _spread(self, working: Format) -> dict[str, np.ndarray]:
        """The most that each element moves when only the inputs are rounded."""
        step = max(working.eps, _LEAST_STEP)
        return self._moved(("spread", working), lambda: self._run_rounded(step), working.eps / step)

    def _underflow(self, precision: Format) -> dict[str, np.ndarray]:
        hook = Underflow(precision.tiny, self._rng)
        return self._moved(
            ("underflow", precision), lambda: self._run({n: hook.disturb(x) for n, x in self.floats.items()}, hook)
        )

    def _depends_on_more(self, terms: float) -> dict[str, np.ndarray]:
        """The elements that may depend on more than `terms` input elements.

        Each run moves another `4 / terms` of the inputs. An element that half of the runs miss depends on fewer.
        """
        if ("terms", terms) not in self._known:
            arrays = {name: x for name, x in self.floats.items() if x.size > 1}
            groups = {name: self._rng.integers(int(terms) // 4, size=x.shape) for name, x in arrays.items()}
            hits = {name: np.zeros(centre.shape, int) for name, centre in self._centre.items()}
            for run in range(_RUNS):
                moved = {name: np.where(groups[name] == run, x * (1 + 2.0**-12), x) for name, x in arrays.items()}
                for name, result in self._run(self.floats | moved).items():
                    hits[name] += result != self._centre[name]
            self._known["terms", terms] = {name: np.asarray(count > _RUNS // 2) for name, count in hits.items()}
        return self._known["terms", terms]
