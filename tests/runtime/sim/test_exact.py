"""A fused multiply-add rounds once, even where rounding through float64 would round twice."""

import numpy as np
import pytest

from opspec.runtime.sim.ptx.exact import fma32

ULP = 2.0**-23


@pytest.mark.parametrize(
    ("a", "b", "c", "expected"),
    [
        # The product is half a unit of c, less 2**-46 of that: the sum is just below a tie that would round up.
        (1 + ULP, (1 - ULP) * 2.0**-24, 1 + ULP, 1 + ULP),
        ((1 + ULP) * 2.0**-75, (1 - ULP) * 2.0**-75, 2.0**-127 + 2.0**-149, 2.0**-127 + 2.0**-149),
        # The product is a tie by itself, and a tiny addend breaks it.
        (1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80, 1 + 2.0**-11 + ULP),
        (1 + 2.0**-12, 1 + 2.0**-12, 0, 1 + 2.0**-11),
    ],
)
def test_a_near_tie_is_broken_by_the_exact_sum(a, b, c, expected):
    assert fma32(*(np.array([value], np.float32) for value in (a, b, c))).item() == expected
