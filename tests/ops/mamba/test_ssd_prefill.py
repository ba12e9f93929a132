"""`ssd_prefill`. `ssd_scan`'s reference, on just the tokens so far, says what is right."""

import importlib
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ArgumentError
from opspec.ops import ssd_prefill, ssd_scan
from opspec.ops.mamba.ssd_backward import ssd_scan_backward
from tests.ops.mamba.ssd_cases import arguments, assert_close, tokens

pytestmark = pytest.mark.usefixtures("on_simulated_hopper")


def prompts(lengths):
    a = arguments(lengths)
    del a["initial_state"]
    return a | {"A": a["A"] / 16}  # so that the first state still counts at the end


def scanned(a, start, end, first):
    y, states = ssd_scan.reference(**tokens(a, slice(start, end)) | {"cu_seqlens": None}, initial_state=first[None])
    return y, states[0]


@pytest.mark.parametrize("prefill", [ssd_prefill, ssd_prefill.reference], ids=["kernel", "reference"])
def test_three_tokens_store_what_the_recurrence_gives_by_hand(prefill):
    # Each token halves the state and adds x: 8, 5, 4.5, 5.25.
    x, one = np.float32([1, 2, 3]).reshape(1, 3, 1, 1), np.ones((1, 3, 1, 1), "f4")
    pool = np.full((4, 1, 1, 1), 8, "f4")
    checkpoints = {"checkpoint_offsets": np.int32([[2, 1]]), "checkpoint_slots": np.int32([[0, 3]])}
    prefill(pool, x, one[..., 0], np.float32([-math.log(2)]), one, one, slots=np.int32([1]), **checkpoints)
    np.testing.assert_allclose(pool.ravel(), [4.5, 5.25, 8, 5], rtol=1e-6)


@pytest.mark.parametrize(("variant", "dtype"), [("hopper_split", bfloat16), ("mma_split", np.float32)])
def test_states_and_checkpoints_go_to_their_slots(variant, dtype):
    a, pool = prompts([200, 70, 3]), np.random.default_rng(1).standard_normal((12, 2, 16, 16)).astype(dtype)
    pool[[0, 2]] = np.nan  # padding, and a slot whose last owner left rubbish
    before, zeros = pool.copy(), np.zeros_like(pool[0])
    y = ssd_prefill.specialize(variant=variant)(
        pool,
        **a,
        slots=np.int64([4, 2, 0]),
        pad_slot=0,
        resume=np.array([True, False, True]),
        checkpoint_offsets=np.int32([[199, 128, 5], [70, 71, 0], [2, 1, 1]]),
        checkpoint_slots=np.int64([[1, 3, 5], [6, 7, 8], [9, 0, 12]]),
    )
    for start, end in [(0, 200), (200, 270), (270, 273)]:
        assert_close([y[:, start:end]], scanned(a, start, end, zeros if start else before[4])[:1], bfloat16)
    stored = {4: (0, 200), 1: (0, 199), 3: (0, 128), 5: (0, 5), 2: (200, 270), 6: (200, 270), 9: (270, 272)}
    for slot, (start, end) in stored.items():
        assert_close([pool[slot]], scanned(a, start, end, zeros if start else before[4])[1:], bfloat16)
    others = [slot for slot in range(len(pool)) if slot not in stored]
    assert pool[others].tobytes() == before[others].tobytes()


def test_a_sequence_has_more_checkpoints_than_a_warp_has_lanes():
    a = prompts([140]) | {"slots": np.int64([0]), "resume": np.array([True])}
    a |= {"checkpoint_offsets": np.int32([range(140, 0, -4)]), "checkpoint_slots": np.int64([range(1, 36)])}
    pool, expected = np.ones((2, 36, 2, 16, 16), "f4")
    ssd_prefill.specialize(variant="mma_split")(pool, **a)
    ssd_prefill.reference(expected, **a)
    assert_close(pool, expected, bfloat16)


@pytest.mark.parametrize("name", ["checkpoint_offsets", "checkpoint_slots"])
def test_half_of_a_checkpoint_is_refused(name):
    with pytest.raises(ArgumentError, match="come together"):
        ssd_prefill(np.zeros((2, 2, 16, 16), "f4"), **prompts([4]), slots=np.int32([0]), **{name: np.int32([[1]])})


def test_a_narrow_initial_state_gives_the_bits_of_its_f32_copy():
    a, scan = arguments([3, 6]), ssd_scan.specialize(variant="hopper")
    narrow = a["initial_state"].astype(np.float16)
    results = [scan(**a | {"initial_state": state}) for state in (narrow, narrow.astype("f4"))]
    assert [array.tobytes() for array in results[0]] == [array.tobytes() for array in results[1]]


@pytest.mark.parametrize("variant", ["mma", "portable"])
def test_a_narrow_initial_state_gives_the_gradients_of_its_f32_copy(variant):
    a = arguments([3, 6])
    a["initial_state"] = a["initial_state"].astype(np.float16)
    upstream = {"grad_y": a["z"], "grad_final_state": np.ones(a["initial_state"].shape, "f4")}
    expected = ssd_scan_backward.reference(**a | {"initial_state": a["initial_state"].astype("f4")}, **upstream)
    assert_close(ssd_scan_backward.specialize(variant=variant)(**a, **upstream), expected, bfloat16, tolerance=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["hopper", "hopper2", "hopper3", "hopper_split2", "mma", "mma_split"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prompts_at_full_size_are_stored_accurately(variant, dtype):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or (variant.startswith("hopper") and torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("needs torch for CUDA, and a GPU that has this variant")
    oracle = importlib.import_module("tests.ops.mamba.prefill_oracle")
    a = oracle.pooled([1, 255, 3001, 96, 1290], getattr(torch, dtype))
    oracle.check_prefill(a, ssd_prefill.specialize(variant=variant))
