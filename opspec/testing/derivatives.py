"""Judge a backward's results by differences of the forward's reference, in f64.

Moving an input along a direction `v` changes `sum(grad_out * out)` at the rate `sum(v * grad_input)`. Dense directions
test every element at once, and sparse ones test an element, or an edge of the array, without the others' rounding.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from opspec.codegen.lowering.choices import format_of
from opspec.runtime.call.checks import Call
from opspec.runtime.call.reference import evaluate_reference
from opspec.runtime.oracle import Judgement, Oracle
from opspec.spec.accuracy import Predicate, Sensitivity, Within
from opspec.spec.callbacks import copies, unused_mask
from opspec.spec.compare import Results, declared_bound, wide, with_rounding
from opspec.spec.declaration import GRAD
from opspec.spec.formats import Format, f32
from opspec.spec.symbols import Maybe

_STEP, _COARSE_STEP = 2.0**-24, 2.0**-9  # relative to each element; the second is for a reference that rounds to f32
_SHORTEST_STEP = 2.0**-48
_SINGLES = 24  # for each case, shared among the gradients
_JITTERS = 16
_MOST_NONFINITE = 8  # elements looked into, for each gradient
_SQUARE_FITS = 2.0**63
_TILES = (8, 16, 32, 64, 128, 256)

Point = Mapping[str, np.ndarray]


def _norm(terms: np.ndarray) -> float:
    return float(np.linalg.norm(terms.ravel()))


def _worst_sum(terms: np.ndarray, independent: bool) -> float:
    """The most that errors of these sizes add up to."""
    total = float(np.abs(terms).sum())
    return min(total, 6 * _norm(terms)) if independent else total


@dataclass(frozen=True)
class _Rate:
    """terms: each output element's share of the rate. bend: the gap between the one-sided rates, beyond rounding.

    doubt: what a kink, or the differences' own rounding, leaves.
    """

    terms: np.ndarray
    bend: float
    doubt: float

    @property
    def value(self) -> float:
        return float(self.terms.sum())


class Derivatives:
    """`forward` and `backward` are calls with the same inputs. With `few`, only the directions that matter most."""

    def __init__(self, forward: Call, backward: Call, seed: int, few: bool = False) -> None:
        self.call, self.few, self.rng = forward, few, np.random.default_rng(seed)
        self.forward, self.backward = Oracle(forward), Oracle(backward, reference=False)
        self.expected = self.forward.expected
        upstream = {name: self.backward.arguments.get(GRAD + name) for name in forward.op.outputs}
        self.upstream = {name: wide(gradient) for name, gradient in upstream.items() if gradient is not None}
        self.weights = self.joined(self.upstream)

    def judge(self, results: Results) -> Judgement:
        judgement = self.backward.judge(results)  # which hears only predicates
        accuracies = self.backward.op.compare
        names = [name for name in results if not isinstance(accuracies[name], Predicate)]
        with np.errstate(all="ignore"):
            for name in names if self.expected is not None else ():
                source = self.forward.arguments[name.removeprefix(GRAD)]
                if judgement.objection is None and source is not None and source.size:
                    _Gradient(self, name, results[name]).check(judgement, max(4, _SINGLES // len(names)))
        return judgement

    def joined(self, outputs: Results) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(wide(outputs[name]).ravel() for name in self.upstream)])

    def outputs(self, point: Point) -> np.ndarray:
        """The outputs that have a gradient, as one vector."""
        return self.joined(evaluate_reference(self.call, self.forward.sensitivities.arguments_at(point)) or {})

    @cached_property
    def centre(self) -> np.ndarray:
        return self.outputs(self.forward.sensitivities.floats)

    @cached_property
    def noise(self) -> np.ndarray:
        """Each output's rounding in f32, times its gradient."""
        return np.nan_to_num(self.weights * self.joined(self.forward.sensitivities.noise(f32)))

    @cached_property
    def is_in_range(self) -> bool:
        """Whether the backward is given no value so large that a NaN or an infinity could follow from it alone."""
        given = (wide(array) for array in self.backward.arguments.values() if isinstance(array, np.ndarray))
        return all((np.abs(array) < _SQUARE_FITS).all() for array in (self.centre, *given))


class _Gradient:
    """The gradient of one input."""

    def __init__(self, derivatives: Derivatives, name: str, got: np.ndarray) -> None:
        self.derivatives, self.name, self.source, self.rng = derivatives, name, name.removeprefix(GRAD), derivatives.rng
        self.point = derivatives.forward.sensitivities.floats
        self.x, backward = self.point[self.source], derivatives.backward
        tensor, accuracy = backward.op.outputs[name], backward.op.compare[name]
        self.format = format_of(tensor.dtype, backward.choices)
        bound = with_rounding(4 * f32.eps * np.abs(wide(got)) + 2.0**-100, wide(got), self.format)
        if isinstance(accuracy, Within):
            bound = declared_bound(accuracy, wide(got), self.format, copies(backward.arguments))
        unused = tensor.unused and unused_mask(name, tensor.unused, got.shape, backward.named)
        self.got, self.bound = self._like_input(wide(got)), self._like_input(bound)
        self.used = self._like_input(np.zeros(got.shape) + (0 if unused is None else unused)) == 0
        typical = float(np.median(np.abs(self.x[self.x != 0]))) if self.x.any() else 1.0
        self.scale = np.where(self.x == 0, typical, np.abs(self.x))
        self.precision = self._precision(accuracy)

    def _like_input(self, array: np.ndarray) -> np.ndarray:
        """A gradient has every declared axis, where the input may be flat or may have left one out."""
        tensor = self.derivatives.forward.op.tensors[self.source]
        left_out = [index for index, axis in enumerate(tensor.shape) if isinstance(axis, Maybe)]
        return np.asarray(array.sum(left_out[0]) if left_out and array.ndim > self.x.ndim else array).reshape(
            self.x.shape
        )

    def _precision(self, accuracy: object) -> Format:
        """The coarsest of the declared one, and of the dtypes in which the forward hands its results over."""
        forward, backward = self.derivatives.forward.op, self.derivatives.backward
        dtypes = [t.dtype for name, t in backward.op.tensors.items() if name in (*forward.outputs, *forward.saved)]
        dtypes += [accuracy.precision] if isinstance(accuracy, Sensitivity) else []
        return max([f32, *(format_of(dtype, backward.choices) for dtype in dtypes)], key=lambda format: format.eps)

    def check(self, judgement: Judgement, singles: int) -> None:
        finite = np.isfinite(self.got)
        for index in map(tuple, self.rng.permutation(np.argwhere(~finite & self.used))[:_MOST_NONFINITE]):
            rate = self._rate(direction := self._single(index), self.point, self.derivatives.centre)
            if (place := self._place(index, rate)) == "smooth":
                judgement.objection = self._describe(direction, rate, rate.doubt)
                return
            if place == "kink":
                judgement.at_kink = f"{self.name}{list(map(int, index))} is {self.got[index]} at {self.x[index]:.7g}."
        self.used &= finite
        self.got = np.where(self.used, self.got, 0)
        for number, direction in enumerate(self._directions(singles)):
            direction = np.where(self.used, direction, 0)
            rate, tolerance = self._compare(direction, independent=number > 0)
            if self._miss(direction, rate) > tolerance:
                tolerance += self._jitter(direction, rate)
            if number == 0 and rate.value:
                judgement.too_wide[self.name] = not 2 * tolerance < abs(rate.value)
            if self._miss(direction, rate) > tolerance:
                judgement.objection = self._describe(*self._narrowed(direction, rate, tolerance))
                return

    def _place(self, index: tuple[int, ...], rate: _Rate) -> Literal["smooth", "kink", "pole"]:
        """With a longer step, a pole's slopes are less, and a kink's bend is no more. Overflow counts as a pole."""
        if not abs(rate.value) / self.scale[index] < self.format.max / 4:
            return "pole"
        if rate.doubt <= abs(rate.value) / 1000 and rate.value and self.x[index]:
            return "smooth"
        centre = self.derivatives.centre
        short, long = (self._rate(k * self._single(index), self.point, centre, weighted=False) for k in (1, 64))
        is_pole = not np.abs(short.terms).sum() <= 1.1 * np.abs(long.terms).sum() / 64 + short.doubt
        if is_pole or not self.derivatives.is_in_range:
            return "pole"
        return "smooth" if short.bend <= long.bend / 64 / 8 else "kink" if short.bend <= long.bend / 32 else "pole"

    def _directions(self, singles: int) -> Iterator[np.ndarray]:
        """First along the gradient itself, where a wrong factor adds up. A zero may be at a kink, or a domain's end."""
        shape, moving = self.x.shape, self.scale * (self.x != 0)

        def dense() -> np.ndarray:
            return moving * self.rng.choice([-1, 1], shape) * self.rng.uniform(0.5, 1, shape)

        yield moving * np.sign(self.got)
        yield dense()
        yield self._single(tuple(size - 1 for size in shape))
        if self.derivatives.few:
            return
        for axis, size in ((axis, size) for axis, size in enumerate(shape) if 1 < size < self.x.size):
            position = np.arange(size).reshape(-1, *[1] * (len(shape) - 1 - axis))
            yield dense() * (position == self._edge(size))
        if self.x.size <= singles:
            yield from map(self._single, np.ndindex(shape))
            return
        for _ in range(singles // 2):
            yield self._single(tuple(map(self._edge, shape)))
            yield self._single(np.unravel_index(self._edge(self.x.size), shape))

    def _edge(self, size: int) -> int:
        edges = [tile * k - side for tile in _TILES for k in (1, 2) for side in (0, 1) if tile * k <= size - 1 + side]
        return int(self.rng.choice([0, size - 1, size - 1, int(self.rng.integers(size)), *edges]))

    def _single(self, index: tuple[int | np.integer, ...]) -> np.ndarray:
        direction = np.zeros(self.x.shape)
        direction[index] = self.scale[index]
        return direction

    @cached_property
    def _step(self) -> float:
        def changed(step: float) -> int:
            moved = self.x * (1 + step * self.rng.uniform(0.5, 1, self.x.shape))
            return int((self.derivatives.outputs({**self.point, self.source: moved}) != centre).sum())

        centre = self.derivatives.centre
        return _COARSE_STEP if 2 * changed(2.0**-34) < changed(_COARSE_STEP) else _STEP

    def _rate(self, direction: np.ndarray, point: Point, centre: np.ndarray, weighted: bool = True) -> _Rate:
        """Unless `weighted`, every output's gradient is 1, so that a gradient of 0 hides no pole."""
        weights = self.derivatives.weights if weighted else 1.0

        def slopes(step: float) -> np.ndarray:
            moved = self.derivatives.outputs({**point, self.source: point[self.source] + step * direction})
            change = np.where(moved == centre, 0, moved - centre)  # a masked output may be infinite
            return np.asarray(weights * change / step)

        right, left = slopes(self._step), slopes(-self._step)
        gap, blur = float(np.abs(right - left).sum()), self._blur((weights * centre)[(right != 0) | (left != 0)])
        return _Rate((right + left) / 2, float(np.maximum(gap - 4 * blur, 0)), gap + blur)

    def _blur(self, outputs: np.ndarray) -> float:
        """How far the reference's own rounding of these outputs moves a rate."""
        own = f32.eps if self._step == _COARSE_STEP else 2.0**-52
        return 4 * own * _norm(outputs) / self._step

    def _dependents(self, direction: np.ndarray, rate: _Rate) -> np.ndarray:
        """The outputs that depend on the elements that move, also where a step is too short to show it."""
        centre, found = self.derivatives.centre, rate.terms != 0
        try:
            for far in (np.nan, self.x + self.scale, self.x - self.scale):
                moved = np.where(direction != 0, far, self.x)
                found |= self.derivatives.outputs({**self.point, self.source: moved}) != centre
        except Exception:  # the reference may refuse such values
            found[:] = True
        return np.asarray(found & np.isfinite(centre))

    def _miss(self, direction: np.ndarray, rate: _Rate) -> float:
        return abs(float((direction * self.got).sum()) - rate.value)

    def _compare(self, direction: np.ndarray, independent: bool = True) -> tuple[_Rate, float]:
        """The rate, and how far from it a right gradient may be. Both are NaN where there is no derivative."""
        rate, narrow = self._rate(direction, self.point, self.derivatives.centre), self.precision.eps > f32.eps
        longest = max((max(array.shape, default=1) for array in self.point.values()), default=1)
        unit = f32.eps * (16 + min(longest, np.count_nonzero(rate.terms)) / 4) + narrow * self.precision.eps
        own = np.where(direction != 0, direction * self.bound, 0)
        tolerance = rate.doubt + _worst_sum(own, independent) + unit * _worst_sum(rate.terms, independent)
        if self._miss(direction, rate) > tolerance:
            # A derivative's formula may cancel, as `1 - tanh(x)**2` does, so it is known no better than the outputs.
            noise, reach = self.derivatives.noise, max(1.0, float(np.abs(direction).max()))
            dependents = self._dependents(direction, rate)
            tolerance += 32 * reach * _norm(noise[dependents])
            blur = self._blur((self.derivatives.weights * self.derivatives.centre)[dependents])
            tolerance += blur + self._truncation(direction, rate, blur)
            tolerance += 2 * narrow * self.precision.eps / f32.eps * reach * _worst_sum(noise[rate.terms != 0], True)
        return rate, tolerance

    def _truncation(self, direction: np.ndarray, rate: _Rate, blur: float) -> float:
        """What the step's length costs: doubling a short step changes the rate by 3 times that.

        A step can also span a whole bend, as that of `x / sqrt(x**2 + eps)` at 0. Then it is cut until it settles,
        and a kink that the long step had flattened counts in full. Where the two sides mirror each other, the rate
        stays 0, and only their gap shows that the step is too long.
        """

        def rate_at(length: float) -> tuple[float, float]:
            found = self._rate(length * direction, self.point, self.derivatives.centre)
            return found.value / length, found.bend / length

        length, value, bend = 1.0, rate.value, rate.bend
        while True:
            doubled, doubled_bend = rate_at(2 * length)
            drift = abs(doubled - value)
            is_unsettled = max(drift, bend - doubled_bend) > max(abs(value) / 8, 8 * blur / length)
            if not is_unsettled or length * self._step <= _SHORTEST_STEP:
                break
            length /= 16
            value, bend = rate_at(length)
        return float(np.nan_to_num(abs(value - rate.value) + drift + max(bend - rate.bend, 0)))

    def _jitter(self, direction: np.ndarray, rate: _Rate) -> float:
        """How much the rate differs nearby. That is large near a kink, where a kernel may be on the other side."""
        most, size = 0.0, max(8 * f32.eps, self.precision.eps if self._rounds_inputs else 0)
        for _ in range(_JITTERS):
            point = {name: x * (1 + size * self.rng.standard_normal(x.shape)) for name, x in self.point.items()}
            point[self.source] = point[self.source] + (self.x == 0) * size * self.scale * self.rng.standard_normal(
                self.x.shape
            )
            nearby = self._rate(direction, point, self.derivatives.outputs(point))
            most = max(most, abs(nearby.value - rate.value) + nearby.doubt if math.isfinite(nearby.value) else math.inf)
        return 3 * most

    @property
    def _rounds_inputs(self) -> bool:
        accuracy = self.derivatives.backward.op.compare[self.name]
        choices = self.derivatives.backward.choices
        return isinstance(accuracy, Sensitivity) and format_of(accuracy.precision, choices).eps > f32.eps

    def _narrowed(self, direction: np.ndarray, rate: _Rate, tolerance: float) -> tuple[np.ndarray, _Rate, float]:
        """Halve the direction while a half still fails, to name one element."""
        while len(support := np.flatnonzero(direction)) > 1:
            early = np.arange(direction.size).reshape(direction.shape) < support[len(support) // 2]
            halves = ((half, *self._compare(half)) for half in (direction * early, direction * ~early))
            if (found := next((half for half in halves if self._miss(*half[:2]) > half[2]), None)) is None:
                break
            direction, rate, tolerance = found
        return direction, rate, tolerance

    def _describe(self, direction: np.ndarray, rate: _Rate, tolerance: float) -> str:
        support, forward = np.argwhere(direction), self.derivatives.forward.op.name
        if len(support) == 1:
            index, size = support[0].tolist(), direction[tuple(support[0])]
            return (
                f"{self.name}{index} is {self.got[*index]:.7g}, but differences of {forward}'s reference give "
                f"{rate.value / size:.7g} within {tolerance / abs(size):.3g}."
            )
        return (
            f"{self.name} gives the rate {(direction * self.got).sum():.7g} along {len(support)} elements, "
            f"but differences of {forward}'s reference give {rate.value:.7g} within {tolerance:.3g}."
        )
