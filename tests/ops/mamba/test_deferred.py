"""The deferred step on host arrays: so on a GPU if there is one. `ssd_step`'s reference says what is right."""

import math

import ml_dtypes
import numpy as np
import pytest

from opspec import ArgumentError
from opspec.ops import ssd_deferred_step, ssd_flush, ssd_step

HEADS, P, GROUPS, N, CAPACITY = 4, 6, 2, 32, 4  # one size for most tests, so that they share their kernels
PER_TOKEN = ("x", "dt", "B", "C", "z")


class Server:
    """A pool of states with empty caches full of NaN, and beside it the true states in f32."""

    def __init__(self, slots=3, capacity=CAPACITY, dtype="f4"):
        self.rng = np.random.default_rng(0)
        self.state = self.draw(slots, HEADS, P, N).astype(dtype)
        shapes = ((HEADS, capacity, P), (HEADS, capacity), (GROUPS, capacity, N))
        self.pool = [self.state, *(np.full((slots, *shape), np.nan, "f4") for shape in shapes)]
        self.pool.append(np.zeros((slots, 2), "i4"))
        self.counts, self.true = self.pool[-1], self.state.astype("f4")
        self.A = -abs(self.draw(HEADS))
        self.layer = {"A": self.A, "D": self.draw(HEADS, P), "dt_bias": self.draw(HEADS) - 2, "dt_softplus": True}

    def draw(self, *shape):
        return self.rng.standard_normal(shape, dtype=np.float32)

    def tokens(self, count):
        shapes = ((HEADS, P), (HEADS,), (GROUPS, N), (GROUPS, N), (HEADS, P))
        return {name: self.draw(count, *shape) for name, shape in zip(PER_TOKEN, shapes, strict=True)}

    def step(self, tokens, offsets, slots, accepted=None, **options):
        accepted = np.int32([99] * len(slots) if accepted is None else accepted)
        indices = {"cu_seqlens": np.int32(offsets), "slots": np.int32(slots), "accepted": accepted}
        return ssd_deferred_step(*self.pool, **tokens, **self.layer, **indices, **options)

    def flush(self, slots, accepted):
        ssd_flush(*self.pool, self.A, slots=np.int32(slots), accepted=np.int32(accepted))

    def one_by_one(self, state, tokens, rows):
        """y for these rows, as they take one sequence's state on."""
        results = [
            ssd_step.reference(state[None], **{name: array[[row]] for name, array in tokens.items()}, **self.layer)[0]
            for row in rows
        ]
        return np.reshape(results, (-1, HEADS, P))

    def snapshot(self, slot):
        return [array[slot].tobytes() for array in self.pool]


def assert_close(actual, expected, share=3e-6):
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    ("step", "flush"), [(ssd_deferred_step.reference, ssd_flush.reference), (ssd_deferred_step, ssd_flush)]
)
def test_three_tokens_worked_by_hand(step, flush):
    # Each step halves the state and adds x: 8, 5, 4.5, 5.25. The cache holds two tokens, so the third folds them.
    state, A, one = np.full((1, 1, 1, 1), 8, "f4"), np.float32([-math.log(2)]), np.ones((1, 1, 1), "f4")
    caches = *(np.zeros(shape, "f4") for shape in ((1, 1, 2, 1), (1, 1, 2), (1, 1, 2, 1))), np.zeros((1, 2), "i4")
    seen = [(step(state, *caches, x * one, one[0], A, one, 2 * one).item(), state.item()) for x in (1, 2, 3)]
    assert_close(seen, [(10, 8), (9, 8), (10.5, 4.5)])
    assert caches[-1].tolist() == [[0, 1]]
    flush(state, *caches, A)
    assert_close(state.item(), 5.25)
    assert not caches[-1].any()


def test_speculation_gives_the_steps_of_the_accepted_tokens():
    server = Server()
    accepted, folds = np.ones(3, int), np.zeros((12, 3), bool)  # vLLM says 1 after a prefill, when nothing is cached
    for turn in range(len(folds)):
        slots, lengths = server.rng.permutation(3), server.rng.integers(0, CAPACITY + 1, 3)
        offsets, before = np.cumsum([0, *lengths]), server.state.copy()
        tokens = server.tokens(offsets[-1])
        y = server.step(tokens, offsets, slots, accepted[slots])
        folds[turn] = (server.state != before).any(axis=(1, 2, 3))
        for slot, start, length in zip(slots, offsets, lengths, strict=False):
            rows = range(start, start + length)
            assert_close(y[rows], server.one_by_one(server.true[slot].copy(), tokens, rows))
            accepted[slot] = server.rng.integers(0, length + 1)
            server.one_by_one(server.true[slot], tokens, rows[: accepted[slot]])
    assert folds.any(axis=0).all() and (folds.any(axis=1) > folds.all(axis=1)).any()  # at different times
    server.flush(range(3), accepted)
    assert_close(server.state, server.true)


def test_the_state_is_written_once_in_sixteen_steps():
    server, written = Server(slots=1, capacity=16), []
    for turn in range(34):
        tokens, before = server.tokens(1), server.state.copy()
        y = ssd_deferred_step(*server.pool, **tokens, **server.layer)
        assert_close(y, server.one_by_one(server.true[0], tokens, [0]))
        written += [turn] * bool((server.state != before).any())
    assert written == [16, 32]


@pytest.mark.parametrize("name", ["x", "dt", "B"])
def test_a_rejected_nan_reaches_nothing_else(name):
    server = Server()
    for accepted in (0, 2, 2):  # the last step folds
        tokens = server.tokens(3)
        tokens[name][2] = np.nan
        y = server.step(tokens, [0, 3], [1], [accepted])
        assert_close(y[:2], server.one_by_one(server.true[1], tokens, [0, 1]))
        assert np.isnan(y[2]).all()
    server.flush([1], [2])
    assert_close(server.state, server.true)


@pytest.mark.parametrize(("padding", "pad_slot"), [(0, 0), (-1, -1), (3, -1)])
def test_padding_gives_zeros_and_changes_nothing(padding, pad_slot):
    server = Server()
    tokens, before = server.tokens(7), server.snapshot(0)
    tokens["x"][[0, 1, 2, 5, 6]] = np.nan
    y = server.step(tokens, [1, 2, 3, 5], [padding, padding, 2], pad_slot=pad_slot)
    assert_close(y[3:5], server.one_by_one(server.true[2], tokens, [3, 4]))
    assert not y[:3].any() and not y[5:].any()
    assert server.snapshot(0) == before


def test_more_tokens_than_the_cache_holds_give_nan_and_change_nothing():
    server = Server()
    tokens, before = server.tokens(CAPACITY + 2), server.snapshot(0)
    y = server.step(tokens, [0, CAPACITY + 1, CAPACITY + 2], [0, 1])
    assert np.isnan(y[:-1]).all() and server.snapshot(0) == before
    assert_close(y[-1:], server.one_by_one(server.true[1], tokens, [-1]))


def test_a_flush_takes_only_its_slots_and_a_second_changes_nothing():
    server = Server()
    tokens = server.tokens(4)
    server.step(tokens, [0, 2, 4], [0, 2])
    waiting = server.snapshot(0)
    server.flush([-1, 2], [2, 1])
    server.one_by_one(server.true[2], tokens, [2])
    assert_close(server.state, server.true)
    flushed = server.snapshot(2)
    server.flush([2, -1], [2, 2])
    assert (server.snapshot(0), server.snapshot(2)) == (waiting, flushed)


def test_states_and_caches_that_share_pages_are_updated_where_they_lie():
    server = Server()
    ends = np.cumsum([array[0].nbytes for array in server.pool])
    pages = np.full((3, ends[-1] + 24), 7, "u1")
    for i, (part, array) in enumerate(zip(np.split(pages, ends, axis=1), server.pool, strict=False)):
        server.pool[i] = part.view(array.dtype).reshape(array.shape)
        server.pool[i][...] = array
    for _ in range(2):
        tokens = server.tokens(3)
        assert_close(server.step(tokens, [0, 3], [1]), server.one_by_one(server.true[1], tokens, range(3)))
    server.flush([1], [3])
    assert_close(server.pool[0], server.true)
    assert all(np.shares_memory(array, pages) for array in server.pool) and (pages[:, -24:] == 7).all()


def test_y_comes_from_the_folded_state_before_it_is_rounded():
    server = Server(dtype=ml_dtypes.bfloat16)
    for _ in range(2):
        tokens = server.tokens(3)
        assert_close(server.step(tokens, [0, 3], [0]), server.one_by_one(server.true[0], tokens, range(3)))
    assert server.counts[0].tolist() == [0, 3]


def test_a_cache_of_more_than_sixteen_tokens_is_refused():
    server = Server(capacity=17)
    with pytest.raises(ArgumentError, match="at most 16"):
        server.step(server.tokens(1), [0, 1], [0])


def test_without_slots_the_pool_must_match_the_sequences():
    server = Server()
    with pytest.raises(ArgumentError, match="one row for each sequence"):
        ssd_deferred_step(*server.pool, **server.tokens(3), **server.layer, cu_seqlens=np.int32([0, 3]))
