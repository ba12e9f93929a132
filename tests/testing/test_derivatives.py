import re

import pytest

from opspec import bf16, f32
from opspec.testing import Case, fuzz, replay
from opspec.testing.checks import check
from opspec.testing.search import Options
from opspec.testing.venue import Venue
from tests.samples import trainable
from tests.testing.samples.kinds import gate


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize(
    ("fault", "words"),
    [(1, r"grad_x\[\d+\] is"), (2, r"grad_x\[\d+\] is"), (3, r"grad_w\[64\] is 0, but differences of gate's")],
    ids=["a missing term", "a factor of 1.01", "one element at a tile's edge"],
)
def test_a_wrong_gradient_is_caught(fault, words, dtype):
    case = Case("portable", {"T": dtype.name}, {"N": 70}, gradient=("x", "w"))
    with pytest.raises(AssertionError, match=words):
        replay(gate(fault, [dtype]), case, backend="sim")


def test_fuzzing_the_forward_finds_it_and_names_the_backward():
    with pytest.raises(AssertionError) as failure:
        fuzz(gate(2), examples=8, backend="sim")
    assert re.search(r"gate_backward\[variant=portable.*\n(.*\n)+.*gradient=\('x', 'w'\)", str(failure.value))


@pytest.mark.parametrize("data", ["ties", "zeros"])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_values_at_the_kinks_of_relu_and_clamp_raise_no_alarm(data, dtype):
    op = gate(0)
    for seed in range(6):
        case = Case("portable", {"T": dtype}, {"N": 12}, data, seed, gradient=("x", "w"))
        replay(op, case, backend="sim")


def test_a_pinned_forward_gives_way_where_it_cannot_take_the_backwards_case():
    case = Case("portable", {"T": "f32"}, {"N": 3}, gradient=("x", "w"))
    assert replay(gate(0).specialize(variant="even"), case, backend="sim") is None


def test_a_quick_check_of_a_backward_without_a_reference_uses_its_forwards():
    report = check(trainable.wave_backward, Options(Venue("sim", "sm_90a")))
    assert (report.op, report.verdict, report.cases) == ("wave_backward", "ok", 4)


def test_a_right_gradient_passes_a_full_run():
    report = fuzz(gate(0), examples=32, backend="sim")
    assert report.verdict == "ok" and report.variants["gate_backward.portable"] >= 10


@pytest.mark.parametrize("name", ["wave", "shifted_exp", "dropout", "weighted_total", "wave_backward"])
def test_every_form_of_backward_can_be_checked(name):
    assert fuzz(getattr(trainable, name), examples=12, backend="sim").verdict == "ok"
