import numpy as np
import pytest

from opspec import ArgumentError
from opspec.ops import dispatch_probability
from opspec.ops.philox import philox_bits

NAN = float("nan")


def table(weights, slots, width):
    padding = ((0, 0), (0, width - len(weights[0])))
    return np.pad(np.array(weights, "f4"), padding), np.pad(np.array(slots, "i8"), padding, constant_values=-1)


def test_philox_gives_the_published_answers():
    assert philox_bits([0], 0, 0)[0] == 0x6627E8D5
    assert philox_bits([2**64 - 1], 2**64 - 1, 2**64 - 1)[0] == 0x408F276D
    assert philox_bits([0x85A308D3243F6A88], 0x299F31D0A4093822, 0x0370734413198A2E)[0] == 0xD16CFE09


@pytest.mark.parametrize("width", [3, 287, 288])
@pytest.mark.parametrize("run", [dispatch_probability, dispatch_probability.reference])
def test_each_rule_of_the_contract(run, width):
    weights = [[1, 0, 3], [0, 0, 0], [NAN, 1, 1], [0, 0, 0], [1, 1, 0], [2, 5, 0]]
    slots = [[10, 11, 12], [20, -1, 22], [30, 31, -1], [-1, -1, -1], [50, -1, -1], [60, 61, 62]]
    cases = [
        *[(0, 0.0, 10), (0, 0.2499, 10), (0, 0.25, 12), (0, 1.0, 12)],  # a running sum must exceed u
        *[(1, 0.4, 20), (1, 0.5, 22), (2, 0.9, 31), (3, 0.5, -1)],  # no positive total: the map decides
        *[(4, 0.9, -1), (5, 1.0, 61)],  # a weight on padding; the last positive weight
        *[(-1, 0.5, -1), (6, 0.5, -1), (2**31 - 1, 0.5, -1)],
    ]
    ids, draws, expected = zip(*cases, strict=True)
    result = run(np.array(ids, "i4"), *table(weights, slots, width), np.array(draws, "f4"))
    assert result.dtype == "i4" and result.tolist() == list(expected)


def test_a_wide_row_is_summed_left_to_right():
    weights = np.full((1, 288), 2.0**-25, "f4")  # each is lost when added to 1, but together they would count
    weights[0, 0] = 1
    draw = np.array([1 - 2.0**-24], "f4")
    assert dispatch_probability(np.zeros(1, "i4"), weights, np.arange(288)[None], draw) == 0


def test_seeded_draws_follow_the_weights_whatever_the_tiling():
    ids, (weights, slots) = np.zeros((100, 40), "i4"), table([[1, 3, 4]], [[0, 1, 2]], 3)
    result = dispatch_probability(ids, weights, slots, seed=2**63 + 5, offset=2**40)
    assert np.allclose(np.bincount(result.ravel()) / ids.size, [1 / 8, 3 / 8, 4 / 8], atol=0.03)
    assert (result == dispatch_probability.reference(ids, weights, slots, seed=2**63 + 5, offset=2**40)).all()
    wide = table([[1, 3, 4]], [[0, 1, 2]], 288)
    assert (result == dispatch_probability(ids, *wide, seed=2**63 + 5, offset=2**40)).all()
    assert (result != dispatch_probability(ids, weights, slots, seed=2**63 + 5)).any()


def test_unseeded_draws_differ_even_when_bound():
    step = dispatch_probability.bind(np.zeros(200, "i4"), *table([[1, 1, 1]], [[0, 1, 2]], 3))
    assert (step().copy() != step()).any()


def test_random_vals_may_be_flat():
    ids, arrays, draws = np.zeros((2, 2), "i4"), table([[1, 1, 0]], [[7, 8, -1]], 3), np.array([0, 0.6, 0.7, 0.1], "f4")
    assert dispatch_probability(ids, *arrays, draws).tolist() == [[7, 8], [8, 7]]
    with pytest.raises(ArgumentError, match=r"random_vals has shape \(4, 1\), expected \(IDS=\(2, 2\)\) or \(4,\)"):
        dispatch_probability(ids, *arrays, draws[:, None])


def test_a_mismatch_says_where_the_expected_size_came_from():
    with pytest.raises(ArgumentError) as caught:
        dispatch_probability(np.zeros(4, "i4"), np.ones((256, 3), "f4"), np.ones((256, 2), "i4"))
    assert str(caught.value) == (
        "dispatch_probability: log2phy_map has shape (256, 2), expected (E=256, MAX_COPIES=3).\n"
        "MAX_COPIES = 3 comes from log2phy_prob."
    )
