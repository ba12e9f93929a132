import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec.ops import ssd_scan
from opspec.ops.mamba.ssd_backward import ssd_scan_backward
from opspec.testing import Case, replay
from tests.ops.mamba.ssd_cases import arguments, assert_close, by_seq_idx

pytestmark = pytest.mark.usefixtures("on_simulated_hopper")

INPUTS = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")
PER_TOKEN = ("x", "dt", "B", "C", "z")
# One set of sizes for each variant, so that the tests share its kernels. Hopper's take two slices and two passes.
SIZES = {
    "hopper": {"dtype": bfloat16, "p": 72, "n": 136},
    "mma": {"dtype": np.float32, "p": 5, "n": 19, "heads": 6, "groups": 2},
    "portable": {"dtype": np.float32, "p": 3, "n": 33},
}
each_variant = pytest.mark.parametrize("variant", SIZES)


def with_gradients(a):
    rng = np.random.default_rng(1)
    grad_y, grad_final_state = (rng.standard_normal(a[n].shape).astype(a[n].dtype) for n in ("x", "initial_state"))
    return a | {"grad_y": grad_y, "grad_final_state": grad_final_state}


def run(a, variant):
    return dict(zip(INPUTS, ssd_scan_backward.specialize(variant=variant)(**a), strict=True))


def reference(a):
    return dict(zip(INPUTS, ssd_scan_backward.reference(**a), strict=True))


def assert_gradients_close(results, expected, dtype):
    """A head's parameters have one gradient each, a sum in which most terms cancel."""
    for name, exact in expected.items():
        loose = {bfloat16: 3e-2, np.float32: 1e-5}[dtype] if name in ("A", "dt_bias") else None
        assert_close([results[name]], [exact], dtype, loose)


@pytest.mark.parametrize("backward", [ssd_scan_backward, ssd_scan_backward.reference], ids=["kernel", "reference"])
def test_two_tokens_give_the_gradients_worked_by_hand(backward):
    # The decays are 1/2 and 1/4, so the states are 2 and 24.5. Their gradients are 1 + 20 / 4 = 6, and 20.
    x, dt, B, C, grad_y = np.float32([[2, 4], [1, 2], [1, 3], [1, 2], [1, 10]]).reshape(5, 1, 2, 1, 1)
    A = np.float32([-math.log(2)])
    expected = [[6, 120], [12, 240 + 10 * A[0]], [20], [12, 160], [2, 245]]
    for result, exact in zip(backward(grad_y, x, dt[..., 0], A, B, C)[:5], expected, strict=True):
        np.testing.assert_allclose(result.ravel(), exact, rtol=1e-6)


@pytest.mark.parametrize("backward", [ssd_scan_backward, ssd_scan_backward.reference], ids=["kernel", "reference"])
def test_equal_limits_leave_dt_no_gradient_even_where_it_lies_on_them(backward):
    ones = np.ones((1, 2, 1, 1), np.float32)
    grad_x, grad_dt = backward(ones, ones, ones[..., 0], np.float32([-1]), ones, ones, dt_limit=(1, 1))[:2]
    assert grad_x.all() and not grad_dt.any()


@pytest.mark.parametrize("mark", [dict, by_seq_idx], ids=["cu_seqlens", "seq_idx"])
def test_the_reference_is_the_derivative_of_the_forwards(mark):
    torch = pytest.importorskip("torch")
    a = with_gradients(mark(arguments([3, 0, 70], np.float32, heads=4, groups=2, p=3, n=5))) | {"dt_limit": (0.01, 0.1)}
    t = {name: torch.tensor(a[name], dtype=torch.float64, requires_grad=True) for name in INPUTS}
    step = torch.nn.functional.softplus(t["dt"] + t["dt_bias"]).clamp(*np.float32(a["dt_limit"]).tolist())[0]
    B, C = (t[name][0].repeat_interleave(2, dim=1)[:, :, None] for name in "BC")
    loss, packed = 0, a["cu_seqlens"] is not None
    for sequence, tokens in enumerate((range(3), range(0), range(3, 73))):
        h = t["initial_state"][sequence] if packed or sequence == 0 else 0
        for i in tokens:
            h = (step[i] * t["A"]).exp()[:, None, None] * h + (step[i, :, None] * t["x"][0, i])[..., None] * B[i]
            y = ((h * C[i]).sum(-1) + t["D"] * t["x"][0, i]) * torch.nn.functional.silu(t["z"][0, i])
            loss = loss + (y * torch.tensor(a["grad_y"][0, i])).sum()
        if packed or sequence == 2:
            loss = loss + (h * torch.tensor(a["grad_final_state"][sequence if packed else 0])).sum()
    expected = torch.autograd.grad(loss, list(t.values()))
    assert_close(reference(a).values(), [gradient.numpy() for gradient in expected], np.float32)


@each_variant
def test_packed_sequences_from_their_own_states_match_a_plain_loop(variant):
    a = with_gradients(arguments([1, 0, 5] if variant == "portable" else [1, 0, 259], **SIZES[variant]))
    a["dt_limit"] = (0.005, 0.1)
    assert_gradients_close(run(a, variant), reference(a), SIZES[variant]["dtype"])


@each_variant
def test_padding_gets_zeros_and_a_nan_stays_in_its_own_sequence(variant):
    a = with_gradients(arguments([4, 3, 5], **SIZES[variant])) | {"cu_seqlens": np.int32([1, 4, 7, 10])}
    clean, outside = run(a, variant), [0, 10, 11]
    for name in (*PER_TOKEN, "grad_y"):
        a[name][:, [4, 5, 6, *outside]] = np.nan
    results = run(a, variant)
    for name in PER_TOKEN:
        assert np.isnan(results[name][:, 4:7].astype(np.float32)).all()
        assert not results[name][:, outside].astype(np.float32).any()
        np.testing.assert_array_equal(results[name][:, np.r_[1:4, 7:10]], clean[name][:, np.r_[1:4, 7:10]])
    np.testing.assert_array_equal(results["initial_state"][::2], clean["initial_state"][::2])


@pytest.mark.parametrize("spoiled", [None, "x", "dt", "C", "grad_y"])
def test_seq_idx_parts_sequences_even_where_one_holds_a_nan(spoiled):
    a = with_gradients(by_seq_idx(arguments([4, 3, 5] if spoiled else [128, 3, 70], **SIZES["mma"])))
    expected = reference(a)
    if spoiled is None:
        return assert_gradients_close(run(a, "mma"), expected, np.float32)
    a[spoiled][:, 5] = np.nan
    results, kept = run(a, "mma"), np.r_[0:4, 7:12]
    assert_close([results[n][:, kept] for n in PER_TOKEN], [expected[n][:, kept] for n in PER_TOKEN], np.float32)
    assert_close([results["initial_state"]], [expected["initial_state"]], np.float32)


@pytest.mark.parametrize("lengths", [[1, 2, 9], [37, 1, 30]])
def test_with_seq_idx_the_rounding_of_a_huge_sequence_stays_in_it(lengths):
    a, before = with_gradients(by_seq_idx(arguments(lengths, **SIZES["mma"]))), sum(lengths[:2])
    clean = run(a, "mma")
    a["x"][:, before:] *= 1e9
    results = run(a, "mma")
    for name in PER_TOKEN:
        np.testing.assert_array_equal(results[name][:, :before], clean[name][:, :before])


def test_the_gradient_of_a_steep_decay_is_not_lost_beside_each_tokens_own_term():
    """Each decay is about exp(-20), so what passes from one token to the next is under f32's rounding of the rest."""
    a = with_gradients(arguments([40], **SIZES["mma"]))
    a["dt"][...], a["A"][...], a["dt_bias"][...], a["grad_final_state"][...] = 2, -10, 0, 0
    assert_close([run(a, "mma")["A"]], [reference(a)["A"]], np.float32, 1e-5)


@pytest.mark.parametrize("mark", [dict, by_seq_idx], ids=["cu_seqlens", "seq_idx"])
@pytest.mark.parametrize(("variant", "arch"), [("hopper", "sm_90a"), ("mma", "sm_90a"), ("mma", "sm_86")])
def test_rounding_the_states_to_bf16_does_not_reach_the_gradient_of_a(variant, arch, mark, monkeypatch):
    """Uncorrected, it leaves about 2e-3. The heads' states last from a part of a chunk to the whole sequence."""
    monkeypatch.setenv("OPSPEC_SIM_ARCH", arch)
    a = with_gradients(mark(arguments([300, 0, 140], **SIZES["hopper"], heads=3, groups=1))) | {"z": None}
    a["dt_bias"][...], a["A"][...] = -4, [-2, -0.3, 0]
    np.testing.assert_allclose(run(a, variant)["A"], reference(a)["A"], rtol=1e-4)


@pytest.mark.parametrize(
    ("variant", "arch", "sizes"),
    [
        ("hopper", "sm_90a", SIZES["hopper"] | {"heads": 4}),
        ("mma", "sm_86", SIZES["mma"] | {"dtype": bfloat16}),
        ("mma", "sm_75", SIZES["mma"] | {"dtype": np.float16}),
    ],
    ids=["hopper", "sm_86", "sm_75"],
)
@pytest.mark.parametrize("offsets", [None, [3, 130, 130, 140]], ids=["rows", "packed"])
def test_neither_the_gates_rounding_nor_padding_reaches_the_gradient_of_d(variant, arch, sizes, offsets, monkeypatch):
    monkeypatch.setenv("OPSPEC_SIM_ARCH", arch)
    a = with_gradients(arguments([100, 100, 100], **sizes)) | {"initial_state": None, "grad_final_state": None}
    kept = slice(offsets[0], offsets[-1]) if offsets else slice(None)
    x, grad_y, z = (a[name][0, kept].astype(np.float64) for name in ("x", "grad_y", "z"))
    if offsets:
        for name in ("x", "grad_y", "z"):
            a[name][:, : kept.start] = a[name][:, kept.stop :] = np.nan
    else:
        a |= {name: a[name].reshape(2, 150, *a[name].shape[2:]) for name in (*PER_TOKEN, "grad_y")}
    a["cu_seqlens"] = offsets and np.int32(offsets)
    assert_close([run(a, variant)["D"]], [(x * grad_y * z / (1 + np.exp(-z))).sum(axis=0)], np.float32, 3e-7)


def test_a_step_near_the_largest_float_leaves_the_gradient_of_a_finite():
    a = with_gradients(arguments([300, 0, 140], **SIZES["hopper"], heads=3, groups=1)) | {"z": None}
    a["dt"][:, [5, 9]], a["x"][:, [5, 9]] = 2e38, 0
    assert_close([run(a, "mma")["A"]], [reference(a)["A"]], bfloat16)


@pytest.mark.parametrize("arch", ["sm_86", "sm_75"])
def test_a_gpu_with_less_shared_memory_takes_shorter_chunks(arch, monkeypatch):
    monkeypatch.setenv("OPSPEC_SIM_ARCH", arch)
    a = with_gradients(arguments([70], np.float16, heads=1, p=64, n=72)) | {"z": None, "cu_seqlens": None}
    results, expected = run(a, "mma"), reference(a)
    assert_close(results.values(), expected.values(), np.float16, 2e-3)


@pytest.fixture
def oracle():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    from tests.ops.mamba import ssd_oracle

    return ssd_oracle


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((4, 4096, 80), {}),
        ((1, 65536, 8), {}),
        ((3, 1001, 32, 64, 128, 8), {"gated": True}),
        ((2, 1000, 32), {"resumed": True}),
        ((2, 1000, 8, 128, 256, 2), {}),
        ((1, 5000, 16), {"lengths": (1, 255, 257, 0, 4000, 487)}),
        ((2, 1000, 16, 16, 16), {}),
        ((2, 1000, 8), {"dtype": "float16"}),
        ((2, 1000, 8), {"dtype": "float32"}),
    ],
)
def test_gradients_at_full_size_are_accurate_and_repeat_bit_for_bit(oracle, sizes, options):
    a = oracle.arguments(*sizes, **options | {"dtype": getattr(oracle.torch, options.get("dtype", "bfloat16"))})
    grad_y = oracle.torch.randn_like(a["x"])
    results, again = (oracle.gradients(ssd_scan, a, grad_y) for _ in range(2))
    assert all(results[name].equal(again[name]) for name in results)
    errors = oracle.gradient_errors(results, oracle.exact_gradients(a, grad_y))
    assert max(errors.values()) <= oracle.GRADIENT_TOLERANCE[a["x"].dtype], errors
    assert errors["D"] <= 1e-6
    if a["x"].dtype == oracle.torch.bfloat16 and a["z"] is None:
        assert errors["A"] <= 1e-4


@pytest.mark.gpu
def test_the_last_of_more_than_two_billion_elements_gets_its_gradients(oracle):
    a = oracle.arguments(33, 1024, 1024, n=16)
    last = a | {name: a[name][-1:] for name in ("x", "dt", "B", "C")}
    results, alone = (ssd_scan_backward(b["x"], **b)[:2] for b in (a, last))
    assert all(whole[-1:].equal(part) for whole, part in zip(results, alone, strict=True))


def test_the_gates_gradient_is_judged_by_its_terms_where_they_cancel():
    """silu's slope is 0 near z = -1.278, so f32 leaves an absolute error there, however small the gradient is."""
    declared = ssd_scan_backward._declaration
    choices = dict.fromkeys(declared.switches, False) | dict.fromkeys(declared.dtypes, "f32")
    choices |= dict.fromkeys(("D", "z", "cu_seqlens", "grad_final_state"), True)
    choices |= {"INDEX": "i32", "HEAD_DIM": 33, "STATE_DIM": 128}
    case = Case("portable", choices, {"BATCH": 1, "LENGTH": 30, "HEADS": 2, "GROUPS": 2, "BOUNDS": 4}, seed=955)
    assert abs(case.arguments(ssd_scan_backward)["z"] + 1.2785).min() < 0.002
    replay(ssd_scan_backward, case, backend="sim")
