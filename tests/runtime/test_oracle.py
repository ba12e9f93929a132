"""NumPy in f32 stands in for the kernel here, so nothing is compiled."""

import math

import numpy as np
import pytest

from opspec import Dim, Exact, Kernel, Predicate, Sensitivity, SpecError, Tensor, Within, bf16, e4m3, f16, f32, i32, op
from opspec.runtime.call.checks import check_call
from opspec.runtime.oracle import Oracle
from opspec.spec.formats import find_format

ONE = np.float32(1)


def normal(*shape, scale=1.0, seed=0):
    return f32.round(scale * np.random.default_rng(seed).standard_normal(shape))


def declared(reference, got, arrays, compare=None, unused=None, library="numpy"):
    def tensor(name, array, **options):
        return Tensor(find_format(array.dtype), *(Dim(f"{name}{i}") for i in range(array.ndim)), **options)

    return op(
        inputs={name: tensor(name, array) for name, array in arrays.items()},
        outputs={"out": Tensor(got.dtype, *got.shape, unused=unused)},
        kernels=[Kernel("unused.cu.j2", grid=1, block=1)],
        compare=compare,
        arrays=library,
    )(reference)


def judged(reference, got, compare=None, unused=None, extreme=False, library="numpy", **arrays):
    reference.__name__ = "tried"
    call = check_call(declared(reference, got, arrays, compare, unused, library)._declaration, arrays)
    return Oracle(call, extreme=extreme).judge({"out": got})


def objection(*arguments, **options):
    return judged(*arguments, **options).objection


def wide(x):
    return np.asarray(x, np.float64)


def one_at_a_time(x):
    return np.cumsum(x, axis=-1, dtype=np.float32)[..., -1]


# A reference, and a way to compute it that a careful kernel might take.
RIGHT = {
    "elu": (lambda x: np.where(x > 0, x, np.expm1(wide(x))), lambda x: np.where(x > 0, x, np.exp(x) - ONE)),
    "cancellation after asarray": (lambda x: np.exp(np.asarray(x, float)) - 1, lambda x: np.exp(x) - ONE),
    "softplus": (lambda x: np.logaddexp(wide(x), 0), lambda x: np.maximum(x, 0) + np.log(ONE + np.exp(-np.abs(x)))),
    "sigmoid by tanh": (lambda x: 1 / (1 + np.exp(-wide(x))), lambda x: np.tanh(x / 2) / 2 + ONE / 2),
    "gelu with math.erf": (
        lambda x: x * (1 + np.vectorize(math.erf)(wide(x) / 2**0.5)) / 2,
        lambda x: x * (ONE + f32.round(np.vectorize(math.erf)(x / 2**0.5))) / 2,
    ),
    "a loop over math.exp": (
        lambda x: np.vectorize(lambda v: math.exp(-abs(v)) - 1)(wide(x)),
        lambda x: np.exp(-abs(x)) - ONE,
    ),
    "einsum alone": (lambda x: np.einsum("ij,ij->i", wide(x), wide(x)), lambda x: one_at_a_time(x * x)),
    "a sum of nearly equal terms": (lambda x: (wide(x) + 3).sum(1), lambda x: one_at_a_time(x + 3)),
    "a prefix sum": (lambda x: wide(x).cumsum(1), lambda x: x.cumsum(1)),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("scale", [0.001, 1, 30])
def test_f32_arithmetic_passes(name, scale):
    reference, kernel = RIGHT[name]
    x = normal(3, 700, scale=scale)
    with np.errstate(over="ignore"):
        assert objection(reference, kernel(x), x=x) is None


def softmax_by_division(x):
    e = np.exp(wide(x) - x.max(1, keepdims=True))
    return e / e.sum(1)[:, None]


def softmax_in_place(x):
    x = x.astype("float64")
    x -= x.max(1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(1, keepdims=True)
    return x


@pytest.mark.parametrize("reference", [softmax_by_division, softmax_in_place, lambda x: x.double().softmax(1)])
@pytest.mark.parametrize("scale", [1, 100, 2**13, 2**36])
def test_a_softmax_may_subtract_a_rounded_logsumexp(reference, scale):
    library = "numpy" if reference in (softmax_by_division, softmax_in_place) else pytest.importorskip("torch").__name__
    x = normal(3000, 5, scale=scale)
    peak = x.max(1, keepdims=True)
    got = np.exp(x - (peak + np.log(np.exp(x - peak).sum(1, keepdims=True))))
    assert objection(reference, got, library=library, x=x) is None
    assert objection(reference, got * np.float32(1 + 1e-4 * min(scale, 100)), library=library, x=x)


def test_a_softmax_is_not_taken_for_a_sigmoid_whose_error_is_absolute():
    def reference(x):
        return (e := np.exp(wide(x))) / e.sum(1, keepdims=True)

    got = f32.round(reference(x := normal(2, 50_000, scale=0.001)))
    assert objection(reference, got, x=x) is None
    assert objection(reference, got * np.float32(1.01), x=x)


@pytest.mark.parametrize("total", [lambda r: r.sum(1), lambda r: r @ np.ones(96), lambda r: np.einsum("ij->i", r)])
def test_a_sum_of_rounded_terms_may_cancel(total):
    """No small change to x moves these terms, so only the sum's own rounding can cover the error."""
    x = f32.round(bf16.round(normal(400, 48) * np.logspace(-5, 0, 48)))
    x = np.concatenate([x, -x[:, ::-1]], axis=1)
    assert one_at_a_time(x).any()
    assert objection(lambda x: total(bf16.round(x).astype("float64")), one_at_a_time(x), x=x) is None


def test_a_large_value_widens_no_other_bound():
    x = normal(50)
    x[0] = 1e12
    got = np.concatenate([x[:1], x[1:] * np.float32(1.001)])
    assert "49 of 50 elements are wrong" in objection(lambda x: x, got, x=x)
    assert "49 of 50" in objection(lambda x: x, got * 0 + x[0] * (x == x[0]), Sensitivity(f16), x=x)


def test_a_factor_may_be_flushed_to_zero_though_the_product_is_normal():
    x, y, zero = np.float32([-90, -60]), np.float32([1e12, 1e12]), np.zeros(2, np.float32)
    assert "out[1] is 0.0" in (message := objection(lambda x, y: np.exp(wide(x)) * y, zero, x=x, y=y))
    assert "1 of 2" in message


def test_small_results_are_tested_too():
    assert "50 of 50" in objection(lambda x: wide(x) * 1e-15, np.zeros(50, np.float32), x=normal(50))


def test_results_that_are_all_below_the_bounds_floor_are_said_to_be_untested():
    assert judged(lambda x: wide(x) * 1e-32, np.zeros(50, np.float32), x=normal(50)).too_wide == {"out": True}


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_torchs_normalisations_allow_for_a_rounded_mean(name):
    functional = pytest.importorskip("torch").nn.functional

    def reference(x, w):
        return getattr(functional, name)(x.double(), (2,) if name == "layer_norm" else 1, w.double())

    x, w = normal(2000, 2) + ONE, np.float32([1, -3])
    centred = x - x.mean(1, keepdims=True)
    got = centred / np.sqrt((centred * centred).mean(1, keepdims=True) + np.float32(1e-5)) * w
    assert objection(reference, got, library="torch", x=x, w=w) is None
    assert objection(reference, got * np.float32(1.0001), library="torch", x=x, w=w)


@pytest.mark.parametrize("width", [1, 16])
def test_a_long_axis_that_is_not_summed_widens_no_bound(width):
    x = np.abs(normal(100_000 // width, width))
    got = one_at_a_time(x)
    got[-1] *= 1.002
    assert "1 of" in objection(lambda x: wide(x).sum(1), got, x=x)


def test_a_long_sum_may_be_taken_one_term_at_a_time():
    x = np.abs(normal(1, 200_000))
    assert objection(lambda x: np.einsum("ij->i", wide(x)), one_at_a_time(x), x=x) is None


@pytest.mark.parametrize("compare", [None, Within()])
@pytest.mark.parametrize("format", [bf16, f16, e4m3])
def test_a_rounding_is_half_a_step(format, compare):
    x = 1 + np.abs(normal(500))
    assert objection(lambda x: x, format.round(x), compare, x=x) is None
    assert objection(lambda x: x, format.round(x * (1 - format.eps / 8)), compare, x=x)


def test_a_reference_cannot_spoil_its_arguments():
    def doubled(x):
        x *= 2
        return x

    x = normal(9)
    assert objection(doubled, 2 * x, x=x) is None and objection(doubled, x, x=x)


def test_a_bound_that_tests_nothing_is_told():
    x = normal(50)
    assert judged(lambda x: x, x, Within(atol=10), x=x).too_wide == {"out": True}
    assert judged(lambda x: x, x, Within(atol=0.01), x=x).too_wide == {"out": False}


class TestAProductOfRoundedOperands:
    a, b = normal(64, 256), normal(256, 64, seed=1)

    def objection(self, used, declared, terms=256):
        got = f32.round(used.round(self.a[:, :terms])) @ f32.round(used.round(self.b[:terms]))
        return objection(lambda a, b: wide(a) @ wide(b), got, Sensitivity(declared), a=self.a, b=self.b)

    @pytest.mark.parametrize("format", [f32, f16, bf16])
    def test_passes_at_the_precision_that_it_uses(self, format):
        assert self.objection(format, format) is None

    @pytest.mark.parametrize(("used", "declared"), [(f16, f32), (e4m3, bf16), (bf16, f16)])
    def test_fails_at_a_finer_precision(self, used, declared):
        assert self.objection(used, declared)

    def test_fails_in_bf16_with_one_term_of_256_missing(self):
        assert self.objection(bf16, bf16, terms=255)


class TestExtremeValues:
    def test_a_step_beyond_f32_excuses_only_what_depends_on_it(self):
        x = np.float32([1e30, 1e6])
        with np.errstate(over="ignore"):
            got = np.sqrt(x * x)
        assert objection(lambda x: np.sqrt(wide(x) ** 2), got, extreme=True, x=x) is None
        assert "out[1]" in objection(lambda x: np.sqrt(wide(x) ** 2), got * np.float32([1, 2]), extreme=True, x=x)

    def test_an_integer_that_wraps_in_the_reference_excuses_the_case(self):
        x, y = np.int32([2**30 + 2]), np.int32([2**30 + 4])
        assert objection(lambda x, y: (x + y) // 2, np.int32([2**30 + 3]), extreme=True, x=x, y=y) is None
        assert objection(lambda x, y: (x.astype("int64") + y) // 2, (x + y) // 2, extreme=True, x=x, y=y)

    def test_a_result_that_its_dtype_cannot_hold_is_excused(self):
        x, saturated = np.float32([1e12, 3.5]), np.int32([i32.max, 3])
        assert objection(lambda x: np.floor(x), saturated, Exact(), extreme=True, x=x) is None
        assert objection(lambda x: np.floor(x).astype("int32"), saturated, Exact(), extreme=True, x=x) is None


class TestSeveralRightAnswers:
    x = np.float32([3, 1, 2])

    def test_a_predicate_gets_the_answer_and_what_it_names(self):
        any_order = Predicate(lambda got, expected, x, x0: (np.sort(got) == np.sort(x)) & (x0 == len(expected)))
        assert objection(lambda x: x, np.float32([1, 2, 3]), any_order, x=self.x) is None
        assert "rejects out at [2]" in objection(lambda x: x, np.float32([1, 2, 2]), any_order, x=self.x)

    def test_a_predicate_that_forgets_to_answer_is_refused(self):
        with pytest.raises(SpecError, match="expected True or False"):
            objection(lambda x: x, self.x, Predicate(lambda got, expected: None), x=self.x)

    def test_a_name_that_the_op_lacks_is_refused_when_it_is_declared(self):
        with pytest.raises(SpecError, match="takes y, which is not one of: x, x0, out"):
            objection(lambda x: x, self.x, Predicate(lambda got, expected, y: True), x=self.x)

    def test_unused_elements_of_an_output_may_hold_anything(self):
        assert objection(lambda x: x, np.float32([3, np.nan, 2]), unused=lambda x: x < 2, x=self.x) is None
        assert objection(lambda x: x, np.float32([3, 1, np.nan]), unused=lambda x: x < 2, x=self.x)


def test_an_op_without_a_reference_says_so_when_asked_for_it():
    def bare(x):
        return NotImplemented

    x = normal(3)
    with pytest.raises(SpecError, match="bare has no reference"):
        declared(bare, x, {"x": x}).reference(x)


def test_a_reference_in_torch_gets_tensors_and_the_same_kind_of_bound():
    torch = pytest.importorskip("torch")

    def elu(x):
        return torch.nn.functional.elu(x.double())

    def doubled(x):
        return x.mul_(2)

    x = normal(300, scale=0.01)
    assert objection(elu, np.where(x > 0, x, np.exp(x) - ONE), library="torch", x=x) is None
    terms = np.float32([[1, 2**-30, -1]])
    assert objection(lambda x: x.bfloat16().double().sum(1), one_at_a_time(terms), library="torch", x=terms) is None
    assert objection(elu, x, library="torch", x=x)
    assert objection(doubled, bf16.round(2 * x), library="torch", x=bf16.round(x)) is None


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (lambda x: (x > 1) * x, [0, 0, 2.5], [0, 1, 2.5]),
        (lambda x: (abs(x) >= 2) * x, [-2, 0, 2.5], [0, 0, 2.5]),
        (lambda x: x.round(), [-2, 1, 2], [-2, 1, 3]),
    ],
    ids=["a threshold", "a magnitude's", "a rounding's tie"],
)
def test_an_input_exactly_at_a_jump_excuses_nothing(reference, right, wrong, library):
    pytest.importorskip(library)
    x = np.float32([-2, 1, 2.5])
    assert objection(reference, np.float32(right), x=x, library=library) is None
    assert objection(reference, np.float32(wrong), x=x, library=library)


@pytest.mark.parametrize("reference", [lambda x: np.floor(wide(x) / 3) - 1, lambda x: 1.0 * (wide(x) < 6 + 1e-9)])
def test_a_jump_that_rounding_can_cross_is_allowed_either_side(reference):
    assert objection(reference, np.float32([0]), x=np.float32([6])) is None
