import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ArgumentError
from opspec.ops import ssd_scan, ssd_step
from tests.ops.mamba.ssd_cases import arguments, assert_close, by_seq_idx, tokens

HOPPER = ["hopper", "hopper2", "hopper3", "hopper_split", "hopper_split2"]
VARIANTS = [*HOPPER, "mma", "mma_split", "portable"]


def run(a, variant):
    return ssd_scan.specialize(variant=variant)(**a)


pytestmark = pytest.mark.usefixtures("on_simulated_hopper")


@pytest.mark.parametrize("scan", [ssd_scan, ssd_scan.reference], ids=["kernel", "reference"])
def test_three_tokens_give_what_the_recurrence_gives_by_hand(scan):
    x, dt, B, C = np.float32([[2, 4, 8], [1, 5, -1], [1, 3, 1], [1, 2, 4]]).reshape(4, 1, 3, 1, 1)
    # The steps are clamped to 1, 2 and 0, so the decays are 1/2, 1/4 and 1, and the states 2, 24.5 and 24.5.
    y, state = scan(x, dt[..., 0], np.float32([-math.log(2)]), B, C, np.float32([10]), dt_limit=(0, 2))
    np.testing.assert_allclose(y.ravel(), [2 + 20, 49 + 40, 98 + 80], rtol=1e-6)
    np.testing.assert_allclose(state.ravel(), [24.5], rtol=1e-6)


def test_the_reference_is_masked_attention_with_each_heads_own_group():
    a = arguments([9], np.float32, heads=4, groups=2) | {"initial_state": None, "cu_seqlens": None}
    step = np.log1p(np.exp(a["dt"][0].astype(np.float64) + a["dt_bias"])).T
    cumulative = np.cumsum(step * a["A"][:, None], axis=1)
    scores = np.einsum("ign,jgn->gij", a["C"][0], a["B"][0])[[0, 0, 1, 1]]
    attention = np.tril(scores * np.exp(cumulative[:, :, None] - cumulative[:, None]) * step[:, None])
    y = (np.einsum("hij,jhp->ihp", attention, a["x"][0]) + a["D"] * a["x"]) * a["z"] / (1 + np.exp(-a["z"]))
    assert_close(ssd_scan.reference(**a)[:1], [y], np.float32)


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_sequences_from_their_own_states_match_a_plain_loop(variant):
    a = arguments([1, 0, 3, 6] if variant == "portable" else [1, 255, 0, 257] if variant == "hopper" else [1, 0, 131])
    assert_close(run(a, variant), ssd_scan.reference(**a), bfloat16)


@pytest.mark.parametrize(
    ("variant", "dtype", "sizes"),
    [
        ("hopper", np.float16, {"heads": 1, "p": 72, "n": 256}),
        ("hopper3", bfloat16, {"heads": 8, "groups": 2, "p": 8, "n": 128}),
        ("mma", np.float32, {"heads": 2, "groups": 2, "p": 5, "n": 131}),
        ("portable", np.float32, {"heads": 1, "p": 3, "n": 600}),
    ],
)
def test_other_sizes_and_dtypes_match_a_plain_loop(variant, dtype, sizes):
    a = arguments([9 if variant == "portable" else 70], dtype, **sizes) | {"cu_seqlens": None}
    assert_close(run(a, variant), ssd_scan.reference(**a), dtype)


@pytest.mark.parametrize("variant", ["mma", "mma_split"])
def test_f32_sequences_that_start_anywhere_share_their_groups_scores_but_no_nan(variant):
    a = arguments([3, 18, 43], np.float32, heads=4, groups=2, p=8, n=24)
    y, states = ssd_scan.reference(**a)
    a["B"][:, :3] = np.nan
    result, final = run(a, variant)
    assert_close((result[:, 3:], final[1:]), (y[:, 3:], states[1:]), np.float32)


def test_a_summary_may_take_more_chunks_than_there_are_stages():
    a = arguments([1600])
    assert_close(run(a, "hopper_split"), ssd_scan.reference(**a), bfloat16)


@pytest.mark.parametrize(("suffix", "heads", "initial"), [("", 19, True), ("3", 7, False)])
def test_a_stream_k_split_gives_the_bits_of_whole_sequences(suffix, heads, initial):
    """The simulator has 8 SMs, so of 19 heads some come before those that are cut, and some after."""
    a = arguments([200], heads=heads) | {"cu_seqlens": None} | ({} if initial else {"initial_state": None})
    for result, whole in zip(run(a, f"hopper_relay{suffix}"), run(a, f"hopper{suffix}"), strict=True):
        np.testing.assert_array_equal(result, whole)


@pytest.mark.parametrize("variant", ["hopper", "hopper_split", "mma", "portable"])
@pytest.mark.parametrize("before", [5, 63])
def test_a_nan_stays_in_its_own_sequence(variant, before):
    a, spoiled = arguments([before, 3, 4]), slice(before, before + 3)
    clean = run(a, variant)
    for name in ("x", "dt", "B", "C", "z"):
        a[name][:, spoiled] = np.nan
    y, states = run(a, variant)
    assert np.isnan(y[:, spoiled].astype(np.float32)).all()
    np.testing.assert_array_equal(np.delete(y, spoiled, axis=1), np.delete(clean[0], spoiled, axis=1))
    np.testing.assert_array_equal(states[::2], clean[1][::2])


@pytest.mark.parametrize("variant", ["hopper", "mma_split", "portable"])
@pytest.mark.parametrize("spoiled", [None, "x", "dt", "B", "C"])
def test_seq_idx_parts_sequences_as_offsets_do_even_where_one_holds_a_nan(variant, spoiled):
    a = arguments([4, 3, 5] if spoiled or variant == "portable" else [64, 3, 70])
    a["initial_state"][1:] = 0
    y, states = ssd_scan.reference(**a)
    if spoiled:
        a[spoiled][:, 4] = np.nan
    result, final = run(by_seq_idx(a), variant)
    kept = np.arange(y.shape[1]) if spoiled is None else np.r_[0:4, 7:12]
    assert_close((result[:, kept], final), (y[:, kept], states[-1:]), bfloat16)
    assert np.isnan(result[:, 4].astype(np.float32)).all() == bool(spoiled)


@pytest.mark.parametrize("variant", ["hopper", "mma_split", "portable"])
@pytest.mark.parametrize("offsets", [[-9, 4, 2**31 - 1], [2, 5, 7], [50, -(2**31), 0], [9, 9, 3]])
def test_malformed_offsets_stay_in_bounds(variant, offsets):
    """The simulator faults on any access out of bounds."""
    a = arguments([4, 5]) | {"cu_seqlens": np.int32(offsets)}
    assert_close(run(a, variant)[1:], ssd_scan.reference(**a)[1:], bfloat16)


def test_padding_around_packed_sequences_gives_zeros():
    a = arguments([4, 5]) | {"cu_seqlens": np.int32([2, 5, 7])}
    for variant in ("hopper", "mma", "portable"):
        y, _ = run(a, variant)
        assert (np.abs(y.astype(np.float32)).sum(axis=(0, 2, 3)) > 0).tolist() == [0, 0, 1, 1, 1, 1, 1, 0, 0]


def test_no_tokens_leave_the_initial_states():
    a = arguments([0, 0])
    y, states = ssd_scan(**a)
    assert y.shape == (1, 0, 2, 16)
    np.testing.assert_array_equal(states, a["initial_state"])


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_extreme_steps_stay_finite_and_agree_with_decoding(dtype):
    a = arguments([6], dtype)
    a["dt"][0, :, 0], a["dt"][0, :, 1] = [20, 100, -100, 0, 100, -100], [-100, -100, 100, 20, -3, -100]
    state = a["initial_state"].copy()
    one_token = [tokens(a, t) for t in range(6)]
    steps = [
        ssd_step(state, **{k: v for k, v in b.items() if k not in ("initial_state", "cu_seqlens")}) for b in one_token
    ]
    # One token outweighs the rest, so nothing cancels: its weight's rounding and both results' count in full.
    assert_close(ssd_scan(**a), (np.stack(steps, axis=1), state), dtype, 3 * 2**-8 if dtype is bfloat16 else None)


def test_a_scan_in_two_pieces_equals_one():
    a = arguments([50], np.float32)
    first, state = ssd_scan(**tokens(a, slice(21)) | {"cu_seqlens": np.int32([0, 21])})
    second, state = ssd_scan(**tokens(a, slice(21, 50)) | {"cu_seqlens": np.int32([0, 29]), "initial_state": state})
    assert_close((np.concatenate([first, second], axis=1), state), ssd_scan(**a), np.float32)


def test_small_steps_keep_f32_accuracy_after_a_huge_one():
    a = arguments([16], np.float32)
    a["dt"][0, 0], a["x"][0, 0] = 3e4, 0
    assert_close(ssd_scan(**a), ssd_scan.reference(**a), np.float32)


@pytest.mark.parametrize("variant", ["portable", "mma"])
def test_equal_steps_do_not_add_up_their_roundings(variant):
    """Each head decays by the same factor at every token, and the last gains less than its state's last bit."""
    ones, rates = np.ones((1, 300, 4, 1), np.float32), np.float32([-2e-8, -1.3e-5, -1e-3, 0])
    x = ones * np.float32([0, 0, 0, 1e-8])[:, None]
    arrays = {"x": x, "dt": ones[..., 0], "A": rates, "B": ones, "C": ones, "initial_state": ones[:, 0, :, :, None]}
    expected = np.exp(300 * rates.astype(np.float64)) + np.array([0, 0, 0, 3e-6])
    np.testing.assert_allclose(run(arrays, variant)[1].ravel(), expected, rtol=1e-6)


def test_misaligned_views_give_what_dense_copies_give():
    a = arguments([20])
    shifted = np.concatenate([a["x"][..., :1], a["x"]], axis=-1)[..., 1:]
    for result, dense in zip(ssd_scan(**a | {"x": shifted}), run(a, "mma"), strict=True):
        np.testing.assert_array_equal(result, dense)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: arguments([4], heads=3, groups=2), "same number of heads"),
        (lambda a: a | {name: a[name].repeat(2, axis=0) for name in ("x", "dt", "B", "C", "z")}, "one row"),
        (lambda a: a | {"cu_seqlens": np.int32([0]), "initial_state": None}, "must hold a sequence"),
        (lambda a: a | {"cu_seqlens": np.int32([0, 1, 4])}, "initial_state has shape"),
        (lambda a: a | {"seq_idx": np.zeros((1, 4), np.int32)}, "not by both"),
    ],
)
def test_inconsistent_arguments_are_refused(change, message):
    with pytest.raises(ArgumentError, match=message):
        ssd_scan(**change(arguments([4])))


def on_gpu(*sizes, tolerance=None, every=1, variant=None, edit=lambda a: None, **options):
    """Check every `every`-th head of a call against an f64 scan."""
    torch = pytest.importorskip("torch")
    from tests.ops.mamba import ssd_oracle as ssd

    torch.manual_seed(0)
    a = ssd.arguments(*sizes, **options | {"dtype": getattr(torch, options.get("dtype", "bfloat16"))})
    edit(a)
    heads = slice((a["x"].shape[2] - 1) % every, None, every)
    results = (ssd_scan.specialize(variant=variant) if variant else ssd_scan)(**a)
    assert all(result.isfinite().all() for result in results)
    assert max(ssd.errors(results, ssd.exact(a, heads), heads)) <= (tolerance or ssd.TOLERANCE[a["x"].dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("batch", "length"), [(4, 4096), (1, 16384)])
def test_a_large_models_layer_is_accurate_on_the_gpu(batch, length, dtype):
    on_gpu(batch, length, dtype=dtype, every=3)


@pytest.mark.gpu
@pytest.mark.parametrize(("suffix", "batch"), [("", 1), ("", 2), ("", 7), ("3", 1), ("3", 5), ("3", 11)])
@pytest.mark.parametrize("initial", [False, True])
def test_a_stream_k_split_gives_the_bits_of_whole_sequences_on_the_gpu(suffix, batch, initial):
    """With a batch of 1, second halves start together with their first halves."""
    torch = pytest.importorskip("torch")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    from tests.ops.mamba import ssd_oracle as ssd

    a = ssd.arguments(batch, 2001) | {"initial_state": torch.randn(batch, 80, 64, 128).cuda() if initial else None}
    whole = run(a, f"hopper{suffix}")
    for _ in range(20):
        out = tuple(torch.full_like(result, math.nan) for result in whole)
        assert all(map(torch.equal, run(a | {"out": out}, f"hopper_relay{suffix}"), whole))


@pytest.mark.gpu
def test_gated_packed_groups_are_accurate_on_the_gpu():
    on_gpu(1, 5000, 64, groups=8, lengths=(1, 255, 257, 0, 4000, 487), gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_million_tokens_stay_finite_and_accurate(dtype):
    on_gpu(1, 2**20, 4, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [0, -1e-3])
def test_a_long_memory_does_not_drift_over_a_million_tokens(rate):
    options = {"edit": lambda a: a["A"].fill_(rate)}
    on_gpu(1, 2**20, 4, **options)
    # A part's 2**11 chunks each round the f32 state and its decay, which walks at random. A biased decay gives 2e-5.
    on_gpu(1, 2**20, 4, dtype="float32", tolerance=(2 * 2**11) ** 0.5 * 2**-24, **options)


@pytest.mark.gpu
def test_more_than_65535_heads_and_two_billion_elements_are_all_scanned():
    on_gpu(1030, 512, 64, n=16, every=64)
