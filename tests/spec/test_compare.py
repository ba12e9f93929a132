import numpy as np
import pytest

from opspec import Within, bf16, e4m3, f16, f32
from opspec.spec.compare import Sensitivities, compare_bits, compare_within, declared_bound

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


def test_a_declared_bound_adds_its_terms_to_the_outputs_rounding():
    within = Within(rtol={f16: 0.25, f32: 0.0}, atol=1.0, bound=lambda expected, x: x * 2)
    bound = declared_bound(within, np.array([-8.0]), f16, {"x": np.array([3.0])})
    assert bound == [1 + 2 + 6 + 8 / 1024 + 2**-24]


class TestAProductOfRoundedOperands:
    rng = np.random.default_rng(0)
    a, b = f32.round(rng.standard_normal((64, 256))), f32.round(rng.standard_normal((256, 64)))

    def wrong(self, got, precision):
        def reference(arguments):
            return {"c": arguments["a"].astype("float64") @ arguments["b"].astype("float64")}

        arguments = {"a": self.a, "b": self.b}
        expected = reference(arguments)["c"]
        bound = Sensitivities(reference, arguments).bound("c", expected, f32, precision)
        mismatch, _ = compare_within(got, expected, bound, f32)
        return mismatch.wrong / mismatch.total if mismatch else 0

    def product(self, format, terms=256):
        return f32.round(format.round(self.a[:, :terms])) @ f32.round(format.round(self.b[:terms]))

    @pytest.mark.parametrize("format", [f32, f16, bf16])
    def test_passes_at_the_precision_that_it_uses(self, format):
        assert self.wrong(self.product(format), format) == 0

    @pytest.mark.parametrize(("used", "declared"), [(f16, f32), (e4m3, bf16), (bf16, f16)])
    def test_fails_at_a_finer_precision(self, used, declared):
        assert self.wrong(self.product(used), declared) > 0

    def test_fails_in_bf16_with_one_term_of_256_missing(self):
        assert self.wrong(self.product(bf16, terms=255), bf16) > 0.1
