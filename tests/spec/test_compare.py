import numpy as np
import pytest

from opspec import Within, e4m3, f16, f32
from opspec.spec.compare import compare_bits, compare_within, declared_bound

INF, NAN = np.inf, np.nan


def passes(got, expected, bound, format):
    return compare_within(format.round([got]), np.array([expected]), np.array([bound]), format)[0] is None


def test_exact_means_equal_bits_except_between_nans():
    nans = np.array([0x7FC00000, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert compare_bits(nans, nans[::-1].copy()) is None
    assert compare_bits(nans, nans[::-1].copy(), nans_equal=False).wrong == 2
    assert compare_bits(np.float32([0.0]), np.float32([-0.0])).wrong == 1
    assert compare_bits(np.int64([2**60]), np.int64([2**60 + 1])).wrong == 1


def test_the_worst_element_is_the_furthest_beyond_its_own_bound():
    got, expected = np.float32([[1, 110], [3, 4]]), np.array([[1, 100], [2.5, 4]])
    mismatch, _ = compare_within(got, expected, np.array([[1, 5], [0.125, 1]]), f32)
    assert mismatch.describe("y") == "y[1, 0] is 3.0, expected 2.5 within 0.125. 2 of 4 elements are wrong."


@pytest.mark.parametrize(
    ("got", "expected", "bound", "format", "right"),
    [
        (NAN, NAN, NAN, f32, True),
        (NAN, 1.0, INF, f32, False),
        (1.0, NAN, INF, f32, False),
        (1.0, 2.0, NAN, f32, False),
        (INF, INF, INF, f32, True),
        (-INF, INF, INF, f32, False),
        (5.0, INF, INF, f32, False),
        (INF, 65500.0, 30.0, f16, True),
        (INF, 65400.0, 30.0, f16, False),
        (-INF, -1e6, 1.0, f16, True),
        (448.0, 1e6, 1.0, e4m3, True),
    ],
)
def test_nan_and_infinity_pass_only_where_they_belong(got, expected, bound, format, right):
    assert passes(got, expected, bound, format) == right


def test_a_declared_bound_adds_its_terms_to_half_a_step_of_the_output():
    within = Within(rtol={f16: 0.25, f32: 0.0}, atol=1.0, bound=lambda expected, x: x * 2)
    bound = declared_bound(within, np.array([-8.0]), f16, {"x": np.array([3.0])})
    assert bound == [1 + 2 + 6 + 16 / 2048 + 16 * 2**-24]
