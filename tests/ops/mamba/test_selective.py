import math

import ml_dtypes
import numpy as np
import pytest

from opspec import ArgumentError
from opspec.ops import selective_scan, selective_step, ssd_scan, ssd_step
from opspec.testing import Case, replay

N = 16  # one size for most tests, so that they share their kernels
whole, split, stream_k = (selective_scan.specialize(variant=name) for name in ("whole", "split", "relay"))


def normal(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: rng.standard_normal(shape, dtype=np.float32)


def channel_case(length, channels=20, batch=2, n=N):
    draw = normal(length)
    u, dt = draw(2, batch, length, channels)
    B, C = draw(2, batch, length, n)
    return {"u": u, "dt": dt - 2, "A": -abs(draw(channels)), "B": B, "C": C, "D": draw(channels)}, draw(
        batch, channels, n
    )


def head_case(batch=3, slots=3, heads=4, p=6, groups=2):
    draw = normal(batch)
    token = {
        "x": draw(batch, heads, p),
        "dt": draw(batch, heads),
        "B": draw(batch, groups, N),
        "C": draw(batch, groups, N),
    }
    options = {"z": draw(batch, heads, p), "dt_bias": draw(heads), "dt_softplus": True}
    return token | {"A": -abs(draw(heads)), "D": draw(heads, p)} | options, draw(slots, heads, p, N)


def tokens(case, which):
    return {name: array[:, which] if array.ndim == 3 else array for name, array in case.items()}


def assert_close(actual, expected, share=3e-6):
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def assert_as_reference(op, case, state, **options):
    expected_state = state.copy()
    assert_close(op(**case, state=state, **options), op.reference(**case, state=expected_state, **options))
    assert_close(state, expected_state)


def by_steps(state, **case):
    return np.stack([selective_step(**tokens(case, t), state=state) for t in range(case["u"].shape[1])], axis=1)


@pytest.mark.parametrize("scan", [selective_scan.reference, whole, split, by_steps])
def test_two_tokens_worked_by_hand(scan):
    # The step is 1 and the decay 1/2. h: [4, 8] -> [2, 4] + 2 [1, 0] = [4, 4] -> [2, 2] + 3 [0, 1] = [2, 5].
    state, B, C = np.zeros((1, 1, N), "f4"), np.zeros((1, 2, N), "f4"), np.zeros((1, 2, N), "f4")
    state[0, 0, :2], B[0, :, :2], C[0, :, :2] = [4, 8], [[1, 0], [0, 1]], [[1, 1], [1, -1]]
    u, dt = np.float32([[[2], [3]]]), np.full((1, 2, 1), math.log(math.e - 1), "f4")
    y = scan(u=u, dt=dt, A=np.float32([-math.log(2)]), B=B, C=C, D=np.float32([10]), state=state)
    assert_close(y.ravel(), [8 + 20, -3 + 30])
    assert_close(state.ravel(), [2, 5] + [0] * (N - 2))


@pytest.mark.parametrize("scan", [whole, split])
@pytest.mark.parametrize("length", [1, 255, 257])
def test_a_scan_from_a_state_that_is_not_zero_is_the_plain_loop(scan, length):
    assert_as_reference(scan, *channel_case(length, channels=67))


def test_a_stream_k_split_gives_the_bits_of_whole_sequences():
    """The simulator has 8 SMs, so of 20 jobs some come before those that are cut, and some after."""
    case, state = channel_case(140, channels=67, batch=10)
    final = state.copy()
    np.testing.assert_array_equal(stream_k(**case, state=state), whole(**case, state=final))
    np.testing.assert_array_equal(state, final)


def test_the_state_is_carried_through_more_segments_than_are_loaded_at_once():
    choices = {"fp8_input": False, "T": "f32", "STATE_DIM": N, "TILE_CHANNELS": 64}
    case = Case("split", choices, {"BATCH": 1, "LENGTH": 35 * 32, "CHANNELS": 3}, sm_count=35)
    replay(selective_scan, case, backend="sim")


def test_the_largest_state_fits():
    assert_as_reference(whole, *channel_case(35, batch=1, n=256))


def test_a_scan_in_pieces_or_followed_by_steps_gives_the_same():
    case, state = channel_case(50)
    final = state.copy()
    expected = whole(**case, state=final)
    pieces = [whole(**tokens(case, slice(13)), state=state), split(**tokens(case, slice(13, 47)), state=state)]
    assert_close(np.concatenate([*pieces, by_steps(state, **tokens(case, slice(47, 50)))], axis=1), expected)
    assert_close(state, final)


@pytest.mark.parametrize("dt", [20, 100, -100])
def test_extreme_steps_stay_finite_and_the_scan_and_the_step_agree(dt):
    case, state = channel_case(11)
    case["dt"][:, ::2] = dt
    stepped = state.copy()
    expected = selective_scan.reference(**case, state=state.copy())
    assert_close(whole(**case, state=state), expected)
    assert_close(by_steps(stepped, **case), expected)
    assert_close(state, stepped)


def test_a_tiny_step_keeps_its_relative_accuracy():
    case, state = channel_case(1, channels=64, batch=1)
    dt = np.linspace(-30, 30, 64, dtype="f4")
    case["u"][...], case["B"][...], case["dt"][...], state[...] = 1, 1, dt, 0
    by_steps(state, **case)
    np.testing.assert_allclose(state[0, :, 0], np.log1p(np.exp(dt.astype("f8"))), rtol=2e-6)


@pytest.mark.parametrize("scan", [whole, split, by_steps])
def test_without_decay_or_input_the_state_keeps_its_bits(scan):
    case, state = channel_case(40)
    case["A"][...], case["u"][...] = 0, 0
    before = state.copy()
    scan(**case, state=state)
    np.testing.assert_array_equal(state, before)


@pytest.mark.parametrize("name", ["u", "dt", "B"])
def test_a_nan_does_not_reach_earlier_tokens_or_other_sequences(name):
    case, state = channel_case(20)
    case[name][0, 13, 2] = np.nan
    expected = selective_scan.reference(**case, state=state.copy())
    assert 0 < np.isnan(expected).sum() <= 7 * 20
    np.testing.assert_array_equal(np.isnan(whole(**case, state=state)), np.isnan(expected))


@pytest.mark.parametrize("scan", [whole, split, stream_k])
def test_an_empty_sequence_leaves_the_state(scan):
    case, state = channel_case(0)
    before = state.copy()
    assert scan(**case, state=state).shape == (2, 0, 20)
    np.testing.assert_array_equal(state, before)


def test_rows_one_short_of_a_vector_are_not_read_past_their_end():
    """The simulator faults on the gap after each row."""
    case, state = channel_case(40, channels=19)
    padded = {name: np.pad(case[name], [(0, 0), (0, 0), (0, 1)])[..., :19] for name in ("u", "dt")}
    assert_as_reference(whole, case | padded, state)


def test_slices_of_one_projection_give_what_dense_copies_give():
    case, state = channel_case(40)
    names = ("u", "B", "C", "dt")
    projection = np.concatenate([np.zeros((2, 40, 1), "f4"), *(case[name] for name in names)], axis=-1)
    views = dict(zip(names, np.split(projection[..., 1:], [20, 20 + N, 20 + 2 * N], axis=-1), strict=True))
    np.testing.assert_array_equal(whole(**case | views, state=state.copy()), whole(**case, state=state))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_fp8_input_rounds_to_e4m3_and_saturates_before_both_uses(arch, monkeypatch):
    monkeypatch.setenv("OPSPEC_SIM_ARCH", arch)
    case, state = channel_case(1, channels=8, batch=1)
    case["u"][...] = [17, 19, 1.07, 460, -1e6, np.inf, 2**-10, 3 * 2**-10]
    rounded = case | {"u": np.float32([[[16, 20, 1.125, 448, -448, 448, 0, 2**-8]]])}
    expected = selective_scan.reference(**rounded, state=state.copy())
    np.testing.assert_allclose(whole(**case, state=state.copy(), fp8_input=True), expected, rtol=1e-5)
    np.testing.assert_allclose(selective_step(**tokens(case, 0), state=state, fp8_input=True), expected[0], rtol=1e-5)


def test_a_long_sequence_of_few_channels_is_split_and_a_short_one_is_not():
    def kernels(length):
        case, state = channel_case(length, batch=1)
        return selective_scan.source(**case, state=state).count("__global__")

    assert (kernels(64), kernels(4096)) == (2, 4)


def test_a_state_above_256_values_is_refused():
    case, state = channel_case(1, n=257)
    with pytest.raises(ArgumentError, match="at most 256"):
        selective_scan(**case, state=state)


@pytest.mark.parametrize("step", [ssd_step.reference, ssd_step])
def test_a_head_step_worked_by_hand(step):
    # The step is clamped to 2, so the decay is 1/4. Heads 0 and 1 use group 0; heads 2 and 3 use group 1.
    state, x, dt = np.full((1, 4, 1, 1), 8, "f4"), np.float32([[[1], [2], [3], [4]]]), np.full((1, 4), 5, "f4")
    A, B, C = np.full(4, -math.log(2), "f4"), np.float32([[[1], [10]]]), np.float32([[[1], [-1]]])
    y = step(state, x, dt, A, B, C, np.float32([0, 0, 0, 100]), dt_limit=(0, 2))
    assert_close(state.ravel(), [4, 6, 62, 82])
    assert_close(y.ravel(), [4, 6, -62, 318])


@pytest.mark.parametrize(("padding", "pad_slot"), [(-1, -1), (1, 1), (3, -1), (-7, -1), (2**32 + 1, -1)])
def test_a_padded_slot_gives_zeros_and_changes_nothing(padding, pad_slot):
    case, state = head_case()
    case["x"][1] = case["z"][1] = np.nan
    before, expected_state = state.copy(), state[[2, 1, 0]]
    expected = ssd_step.reference(expected_state, **case)
    y = ssd_step(state, **case, slots=np.int64([2, padding, 0]), pad_slot=pad_slot)
    assert_close(y[::2], expected[::2])
    assert_close(state[[2, 0]], expected_state[::2])
    assert not y[1].any()
    np.testing.assert_array_equal(state[1], before[1])


@pytest.mark.parametrize("dt", [0.5, 20, 100, -100])
def test_head_steps_continue_a_scan(dt):
    case, state = head_case()
    case["dt"][...] = dt
    sequence = case | {name: case[name][:, None].repeat(5, axis=1) for name in ("x", "dt", "B", "C", "z")}
    y, final = ssd_scan(**sequence, initial_state=state)
    assert_close(np.stack([ssd_step(state, **case) for _ in range(5)], axis=1), y)
    assert_close(state, final)


def test_a_pool_with_padded_pages_is_updated_where_it_lies():
    case, state = head_case()
    pages = np.full((3, state[0].size + 12), 7, "f4")
    pool = pages[:, :-12].reshape(state.shape)
    pool[...] = state
    assert_as_reference(ssd_step, case, pool)
    assert (pages[:, -12:] == 7).all()
    assert np.shares_memory(pool, pages) and (pool != state).all()


def test_b_and_c_in_f32_keep_their_precision_beside_a_narrow_x():
    case, state = head_case()
    expected_state = state.copy()
    case |= {name: case[name].astype(ml_dtypes.bfloat16) for name in ("x", "z")}
    assert_close(ssd_step(state, **case).astype("f4"), ssd_step.reference(expected_state, **case), share=2**-8)
    assert_close(state, expected_state)


def test_y_comes_from_the_state_before_it_is_rounded_for_storage():
    case, state = head_case()
    state = state.astype(ml_dtypes.bfloat16)
    exact = state.astype("f4")
    assert_close(ssd_step(state, **case), ssd_step.reference(exact, **case))
    np.testing.assert_allclose(state.astype("f4"), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"slots": 5}, "Without slots"), ({"groups": 3}, "same number of heads")]
)
def test_a_step_refuses_sizes_that_do_not_fit_together(sizes, message):
    case, state = head_case(**sizes)
    with pytest.raises(ArgumentError, match=message):
        ssd_step(state, **case)
