"""Judge a call's results by the op's reference and its declared accuracy. The fuzzer and the tuner both do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opspec.codegen.lowering.choices import format_of
from opspec.errors import SpecError
from opspec.runtime.call.checks import Call
from opspec.runtime.call.reference import evaluate_reference, reference_arguments
from opspec.spec import compare
from opspec.spec.accuracy import Predicate, Sensitivity, Within
from opspec.spec.callbacks import call_by_name, copies, unused_mask
from opspec.spec.compare import Results
from opspec.spec.formats import Format, bf16, f16, f32
from opspec.spec.sensitivity import Sensitivities

_SQUARE_FITS = 2.0**63  # a kernel may square a value that its reference does not
_REORDERED = 2.0**-16  # how far f32 sums of some thousand terms differ by their order


@dataclass
class Judgement:
    """error: the largest share of its bound that an element used. too_wide: for each result with values to test.

    beyond_declared: what would be the objection, had a declared bound not been widened.
    is_unbounded: the element objected to has NaN for its bound, as a declared one may have if an input does.
    at_kink: a gradient that is NaN or infinite where the reference has no derivative, though its slopes are finite.
    """

    objection: str | None = None
    beyond_declared: str | None = None
    is_unbounded: bool = False
    at_kink: str | None = None
    error: float = 0.0
    too_wide: dict[str, bool] = field(default_factory=dict)


class Oracle:
    """Make it before the kernels run, since it keeps the arguments as they are then.

    axis_cap: a longer axis counts as that long in the default bound.
    extreme: the arguments are far from the usual magnitudes, so an element is excused if its arithmetic leaves a
        kernel's range, and a tolerance that was stated for usual values is widened by the default bound.
    long: the sizes are far above the usual ones, and such a tolerance is widened likewise.
    reference: whether to run the reference. Without it only predicates judge.
    """

    def __init__(
        self, call: Call, axis_cap: float = math.inf, extreme: bool = False, long: bool = False, reference: bool = True
    ) -> None:
        self._slack = bf16 if extreme else f32 if long else None
        self.op, self.choices, self._axis_cap, self._extreme = call.op, call.match.choices, axis_cap, extreme
        self.arguments = reference_arguments(call)
        self.expected = evaluate_reference(call, self.arguments) if reference else None
        self.named = {**call.match.sizes, **self.arguments}
        self.sensitivities = Sensitivities(lambda *run: evaluate_reference(call, *run) or {}, self.arguments)

    def judge(self, results: Results) -> Judgement:
        judgement = Judgement()
        with np.errstate(all="ignore"):
            for name, got in results.items():
                if isinstance(accuracy := self.op.compare[name], Predicate):
                    judgement.objection = self._ask(accuracy, name, results)
                elif self.expected is not None and name in self.expected:
                    mismatch = self._compare(name, got, self.expected[name], judgement)
                    judgement.objection = mismatch.describe(name) if mismatch else None
                    judgement.is_unbounded = mismatch is not None and mismatch.is_unbounded
                if judgement.objection:
                    break
        return judgement

    def compare_kernels(self, results: Results, others: Results) -> str | None:
        """For an op with no reference: where two kernels' results differ by more than rounding, predicates aside."""
        for name, got in results.items():
            accuracy, format, other = self.op.compare[name], self._format(name), others[name]
            if isinstance(accuracy, Predicate) or not got.size:
                continue
            if isinstance(accuracy, Within):
                bound = 2 * compare.declared_bound(accuracy, other, format, copies(self.arguments))
            elif isinstance(accuracy, Sensitivity) and format.kind == "float":
                # Nothing says how far a sum cancels, so an element may be off by some steps of a typical one.
                size = np.nan_to_num(np.abs(compare.wide(other)), posinf=0)
                step = max(format.eps, format_of(accuracy.precision, self.choices).eps, _REORDERED)
                bound = 2 * step * (size + np.median(size)) + format.tiny
            elif mismatch := compare.compare_bits(got, other):
                return mismatch.describe(name)
            else:
                continue
            if mismatch := compare.compare_within(got, other, bound, format)[0]:
                return mismatch.describe(name)
        return None

    def unused(self, name: str) -> np.ndarray | bool:
        """The elements of a result that may hold anything. In an in-place input, those that the op leaves alone."""
        tensor = self.op.outputs.get(name) or self.op.tensors[name]
        if tensor.unused is None or self.expected is None or name not in self.expected:
            return False
        expected = self.expected[name]
        if name in self.op.outputs:
            return unused_mask(name, tensor.unused, expected.shape, self.expected | self.named)
        mask = unused_mask(name, tensor.unused, expected.shape, self.named)
        return np.asarray(mask & compare.same_bits(expected, self.arguments[name]))

    def _format(self, name: str) -> Format:
        return format_of((self.op.outputs.get(name) or self.op.tensors[name]).dtype, self.choices)

    def _ask(self, predicate: Predicate, name: str, results: Results) -> str | None:
        got, expected = results[name].copy(), copies(self.expected or {}).get(name)
        title = f"The predicate {getattr(predicate.check, '__name__', '')} rejects {name}"
        try:
            answer = np.asarray(call_by_name(predicate.check, {**results, **self.named}, got, expected))
        except AssertionError as error:
            return f"{title}: {error}"
        if answer.dtype != bool:
            raise SpecError(f"{self.op.name}: the predicate of {name} returned {answer!r}, expected True or False.")
        if answer.all():
            return None
        where = f" at {np.argwhere(~answer)[0].tolist()}" if answer.ndim else ""
        return f"{title}{where}. {name} is {np.array2string(results[name], threshold=16)}."

    def _compare(self, name: str, got: np.ndarray, expected: np.ndarray, found: Judgement) -> compare.Mismatch | None:
        format, accuracy = self._format(name), self.op.compare[name]
        excused = self.unused(name)
        if isinstance(accuracy, Within) or (isinstance(accuracy, Sensitivity) and format.kind == "float"):
            for bound in self._bounds(name, expected, accuracy):
                mismatch, share = compare.compare_within(got, expected, bound, format, excused)
                if mismatch is None and (share <= 0.5 or isinstance(accuracy, Within)):
                    break  # a share of a part of the default bound would otherwise look like a near miss
                if mismatch and isinstance(accuracy, Within) and found.beyond_declared is None:
                    found.beyond_declared = mismatch.describe(name)
            if mismatch and self._extreme:
                excused = excused | self._out_of_range(name, expected) | np.isnan(bound)
                mismatch, share = compare.compare_within(got, expected, bound, format, excused)
            found.error = max(found.error, share)
            too_wide = compare.is_too_wide(np.where(excused, 0, compare.wide(expected)), bound, format)
            if too_wide is not None:
                found.too_wide[name] = too_wide
            return mismatch
        rounded = format.round(expected)
        mismatch = compare.compare_bits(got, rounded, excused=excused)
        if mismatch and self._extreme:
            noise, exact = 8 * self.sensitivities.noise(f32)[name], compare.wide(expected)
            near = (noise > 0) & (np.abs(compare.wide(got) - exact) <= compare.with_rounding(noise, exact, format))
            mismatch = compare.compare_bits(got, rounded, excused=excused | near | self._out_of_range(name, expected))
        return mismatch

    def _bounds(self, name: str, expected: np.ndarray, accuracy: Within | Sensitivity) -> Iterator[np.ndarray]:
        format = self._format(name)
        if isinstance(accuracy, Sensitivity):
            precision = format_of(accuracy.precision, self.choices)
            yield from self.sensitivities.bounds(name, expected, format, precision, self._axis_cap)
            return
        yield (declared := compare.declared_bound(accuracy, expected, format, copies(self.arguments)))
        if self._slack:
            yield from (declared + bound for bound in self.sensitivities.bounds(name, expected, format, self._slack))

    def _out_of_range(self, name: str, expected: np.ndarray) -> Any:
        accuracy, format, exact = self.op.compare[name], self._format(name), compare.wide(expected)
        if isinstance(accuracy, Sensitivity):
            narrowest = format_of(accuracy.precision, self.choices)
        else:
            dtypes = (tensor.dtype for tensor in self.op.tensors.values())
            narrowest = f16 if any(format_of(dtype, self.choices) is f16 for dtype in dtypes) else f32
        unfit = ~np.isfinite(exact) if format.kind == "float" else ~((exact >= format.min) & (exact <= format.max))
        return unfit | self.sensitivities.out_of_range(min(narrowest.max / 4, _SQUARE_FITS))[name]
