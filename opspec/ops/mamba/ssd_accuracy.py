"""How close `ssd_scan` and its backward come to their references.

Tensor cores take operands rounded to x's dtype, so each term of a sum is off by a few roundings, or by an underflow.
"""

from typing import Any

import numpy as np

from opspec.ops.mamba.ssd_reference import Recurrence, silu
from opspec.spec.accuracy import Within

_F32_ROUNDING = 2**-19


def _rounding_and_underflow(x: np.ndarray) -> tuple[float, float]:
    return {"float16": (2**-9, 2**-19), "bfloat16": (2**-7, 2**-100)}.get(x.dtype.name, (_F32_ROUNDING, 2**-100))


def magnitudes(arguments: dict[str, Any]) -> Recurrence:
    """A decay's relative error grows with its exponent; taking the square root of each decay covers that."""
    terms = Recurrence(magnitudes=True, **arguments)
    terms.decay = np.sqrt(terms.decay)
    return terms


def y_error(arguments: dict[str, Any]) -> np.ndarray:
    terms, (rounding, underflow) = magnitudes(arguments), _rounding_and_underflow(arguments["x"])
    lost = (1 + terms.B.max(initial=0)) * terms.C.sum(axis=-1).max(initial=0) + terms.x.max(initial=0)
    return np.asarray((rounding * terms.scan()[0] + underflow * lost) * np.abs(silu(arguments["z"])))


def state_error(terms: Recurrence, state: np.ndarray) -> np.ndarray:
    """For any state that these `magnitudes` reach."""
    rounding, underflow = _rounding_and_underflow(terms.arguments["x"])
    return np.asarray(rounding * state + underflow * (1 + terms.B.max(initial=0)))


def scan_bound(result: int) -> Within:
    """For `y` (0) or `final_state` (1)."""

    def bound(expected: np.ndarray, **arguments: Any) -> np.ndarray:
        if result == 0:
            return y_error(arguments)
        terms = magnitudes(arguments)
        return state_error(terms, terms.scan()[1])

    return Within(bound=bound)


def gradient_bound(name: str) -> Within:
    """For the gradient of this input."""

    def bound(expected: np.ndarray, **arguments: Any) -> np.ndarray:
        if expected.size == 0:
            return expected
        terms, (rounding, underflow) = magnitudes(arguments), _rounding_and_underflow(arguments["x"])
        sums = terms.gradients()
        # An operand that underflows is then multiplied by at most a row of B or C, a row of x or dy, and a step.
        dy = np.abs(arguments["grad_y"].astype(np.float64) * silu(arguments["z"]))
        rows = (terms.B + terms.C, terms.x + dy, terms.step)
        lost = underflow * np.prod([1 + array.sum(axis=-1).max(initial=0) for array in rows])
        if name not in ("dt", "A", "dt_bias"):
            return np.asarray(rounding * sums[name] + lost * (dy[..., 0, 0].size if name == "D" else 1))
        # A log decay's gradient is a running sum in f32, in which the terms of the chunk's other tokens cancel.
        largest = (sums["log_decay"] + terms.step * sums["direct"]).max(axis=1, keepdims=True, initial=0)
        log_decay = rounding * sums["log_decay"] + _F32_ROUNDING * largest + lost
        return terms.step_gradients(rounding * sums["direct"] + lost, log_decay)[name]

    return Within(bound=bound)
