"""Cases are drawn here, and never compiled or run."""

import dataclasses
import math
import random

import numpy as np
import pytest

from opspec import (
    Axes,
    Dim,
    DType,
    Indices,
    Kernel,
    Maybe,
    Offsets,
    Param,
    Scalar,
    Tensor,
    TensorList,
    Values,
    Variant,
    aligned,
    bf16,
    ceil_div,
    e4m3,
    f16,
    f32,
    i32,
    op,
    u64,
)
from opspec.runtime.call.checks import check_call
from opspec.spec.expr import evaluate
from opspec.testing.layouts import LAYOUTS, lay_out
from opspec.testing.sizes import WORK
from opspec.testing.specialisations import Sampler
from opspec.testing.strategies import draw_case
from opspec.testing.values import KINDS, fill

LEAD, L, H, G = Axes("LEAD"), Dim("L"), Dim("H"), Dim("G")
P, TOP, COUNT = Dim("P", static=True, min=1), Dim("TOP", min=1), Dim("COUNT", min=1, fuzz_max=3)
T, TILE = DType("T", f32, bf16), Param("TILE", (48, 80))
KERNELS = [Kernel("unused.cu.j2", grid=ceil_div(L, TILE), block=32)]


@op(
    inputs={
        "x": Tensor(T, L, H, P, strided=True),
        "groups": Tensor(T, LEAD, G),
        "parts": TensorList(f32, COUNT, G),
        "skip": Tensor(f32, H, Maybe(P), optional=True),
        "top": TOP,
        "rate": Scalar(f32, above=0, max=1),
    },
    outputs={"y": Tensor(T, L, H, P)},
    requires=[H % G == 0, TOP <= L],
    variants=[
        Variant("picky", KERNELS, when=(P % 24 == 0) & (L >= 100) & aligned("x", 16) & aligned("y", 8) & (T.size == 2)),
        Variant("portable", KERNELS),
    ],
)
def awkward(x, groups, parts, skip, top, rate):
    return x


def drawn_calls(variant, count):
    declaration, rng = awkward._declaration, random.Random(0)
    sampler = Sampler(declaration, declaration.variants[variant], "sm_90a", (8,), {}, seed=0)
    pool = [sampler.take() for _ in range(4)]
    for specialisation in rng.choices(pool, k=count):
        arguments = draw_case(awkward, specialisation, rng.choice).arguments(awkward)
        out = arguments.pop("out")
        yield specialisation.plan, check_call(declaration, arguments, out)


@pytest.fixture(scope="module")
def portable():
    return list(drawn_calls(1, 400))


def test_every_case_suits_its_variant_with_none_thrown_away():
    calls = list(drawn_calls(0, 60))
    assert all(evaluate(plan.when, call.values) and call.match.choices["T"] == "bf16" for plan, call in calls)
    assert any(call.values["x.address"] == 16 for _, call in calls), "no array was only just aligned enough"


def test_sizes_reach_zero_one_and_both_sides_of_a_tile(portable):
    assert {1, 47, 48, 49, 79, 80, 81} <= {call.values["L"] for _, call in portable}
    assert any(call.values["H"] == 0 for _, call in portable)
    assert any(1 < call.values["G"] < call.values["H"] for _, call in portable)


def test_a_case_stays_small(portable):
    assert max(math.prod(call.match.outputs["y"].shape) for _, call in portable) < 2 * WORK


def test_each_form_of_an_argument_is_drawn(portable):
    arguments = [call.arguments for _, call in portable]
    assert {a["groups"].ndim for a in arguments} == {1, 2, 3, 4}
    assert {None if a["skip"] is None else a["skip"].ndim for a in arguments} == {None, 1, 2}
    assert {type(a["parts"]) for a in arguments} == {list, np.ndarray}
    assert max(len(a["parts"]) for a in arguments) > 256


def samples(domain, format, shape=(6, 50)):
    return [fill(domain, format, shape, k, np.random.default_rng(s), {"L": 40}) for k in KINDS for s in range(12)]


@pytest.mark.parametrize("format", [f32, f16, bf16, e4m3])
def test_floats_stay_in_their_range_after_rounding(format):
    values = np.array(samples(Values(0.1, 0.7), format)).astype("float64")
    assert 0.1 <= values.min() < 0.12 and 0.62 < values.max() <= 0.7


def test_special_values_come_only_when_asked_for():
    assert np.isfinite(samples(None, f16)).all()
    special = np.array(samples(Values(0, special=True), f16, (40, 50)))
    assert np.isnan(special).any() and np.isinf(special).any() and (special == 2**-24).any()
    assert not (special < 0).any()


def test_a_count_from_a_wide_range_is_often_small_and_often_large():
    counts = np.array(samples(Values(0, 1000), i32, ()))
    assert ((counts > 2) & (counts <= 32)).mean() > 0.15 and (counts > 500).mean() > 0.1


def test_four_specialisations_include_the_example_size_and_the_smallest_card():
    declaration = dataclasses.replace(awkward._declaration, example={"P": 53})
    sampler = Sampler(declaration, declaration.variants[1], "sm_90a", range(1, 100), {}, seed=0)
    pool = [sampler.take() for _ in range(4)]
    assert 53 in [item.plan.choices["P"] for item in pool] and 1 in [item.sm_count for item in pool]


def test_a_counter_uses_its_high_word():
    assert max(int(value) for value in samples(None, u64, ())) > 2**63


def test_distinct_indices_repeat_only_when_they_stray():
    for slots in samples(Indices(L, distinct=True, stray=True), i32, (60,)):
        inside = slots[(slots >= 0) & (slots < 40)]
        assert len(set(inside)) == len(inside)
    assert {*np.unique(samples(Indices(L), i32))} == {*range(40)}
    assert {-1, 40} <= {*np.unique(samples(Indices(L, stray=True), i32))}


def test_offsets_rise_from_zero_to_their_end():
    offsets = np.array(samples(Offsets(L), i32, (5,)))
    assert (offsets[:, 0] == 0).all() and (offsets[:, -1] == 40).all() and np.diff(offsets).min() == 0


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_layout_moves_the_elements_and_keeps_their_values(layout):
    array = np.arange(24, dtype="float32").reshape(2, 3, 4)
    placed = lay_out(array, f32, layout)
    assert (placed == (array[:1] if layout == "broadcast" else array)).all()
    assert placed.strides != array.strides or placed.ctypes.data % 16
