import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ArgumentError
from opspec.ops import average_linkage

VARIANTS = ["on_chip", "short", "rounds", "long", "portable"]
in_rounds = average_linkage.specialize(variant="rounds")


def cosines(batch, tokens, lean=0.0):
    """With a strong `lean` toward one direction, one cluster swallows the tokens one by one."""
    rng = np.random.default_rng(tokens)
    x = rng.normal(size=(batch, tokens, 24)) + lean * rng.random((batch, tokens, 1)) * rng.normal(size=(batch, 1, 24))
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    return (x @ x.mT).astype(np.float32)


def scipy_labels(similarity, clusters):
    hierarchy = pytest.importorskip("scipy.cluster.hierarchy")
    rows = []
    for matrix in similarity:
        tree = hierarchy.linkage(1 - matrix[np.triu_indices(len(matrix), 1)].astype(np.float64), "average")
        numbers = {}
        rows.append([numbers.setdefault(c, len(numbers)) for c in hierarchy.fcluster(tree, clusters, "maxclust")])
    return np.array(rows, np.int32)


AWKWARD = {
    "ties": [-1, 0, 1, 2, 3],
    "roundings": [-(2.0**60), -1, 2.0**-60, 1, 3, 2.0**60],
    "infinities": [-np.inf, np.nan, np.inf, 0, 1, 2],
}


def awkward(kind, batch, tokens):
    """Gaussian similarities, with about six in each row replaced."""
    rng = np.random.default_rng(tokens)
    shape = (batch, tokens, tokens)
    values = np.round(rng.normal(size=shape) * 8) / 32
    upper = np.triu(np.where(rng.random(shape) < 6 / tokens, rng.choice(AWKWARD[kind], shape), values), 1)
    return (upper + upper.mT).astype(np.float32)


def pairs(tokens, background, values):
    matrix = np.full((1, tokens, tokens), background, np.float32)
    for (i, j), value in values.items():
        matrix[0, i, j] = matrix[0, j, i] = value
    return matrix


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_partition_is_scipys(variant):
    similarity = np.concatenate([cosines(1, 37), cosines(1, 37, lean=4)])
    labels = average_linkage.specialize(variant=variant)(similarity, 5)
    np.testing.assert_array_equal(labels, scipy_labels(similarity, 5), strict=True)


def test_the_reference_agrees_with_scipy():
    similarity = cosines(3, 60, lean=1)
    np.testing.assert_array_equal(average_linkage.reference(similarity, 7), scipy_labels(similarity, 7))


@pytest.mark.parametrize(("variant", "tokens", "joins"), [("short", 530, 15), ("rounds", 2100, 40)])
def test_a_thread_may_have_several_rows(variant, tokens, joins):
    similarity = cosines(1, tokens)
    labels = average_linkage.specialize(variant=variant)(similarity, tokens - joins)
    np.testing.assert_array_equal(labels, scipy_labels(similarity, tokens - joins))


@pytest.mark.parametrize(
    ("similarity", "clusters", "labels"),
    [
        pytest.param(pairs(5, 0.5, {}), 3, [0, 0, 0, 1, 2], id="all tied"),
        pytest.param(pairs(4, 0, {(1, 2): 1, (0, 3): 1}), 3, [0, 1, 2, 0], id="a tie goes to the first token"),
        pytest.param(pairs(3, 0, {(0, 1): -0.0}), 2, [0, 0, 1], id="minus zero ties with zero"),
        pytest.param(pairs(4, 0, {(0, 1): 1, (0, 2): 0.9, (2, 3): 0.5}), 2, [0, 0, 1, 1], id="means and not maxima"),
        pytest.param(pairs(3, np.nan, {(1, 2): -5}), 2, [0, 1, 1], id="NaN is lowest"),
        pytest.param(pairs(3, -np.inf, {(0, 1): np.nan}), 2, [0, 0, 1], id="NaN ties with minus infinity"),
        pytest.param(pairs(4, np.nan, {}), 1, [0, 0, 0, 0], id="nothing but NaN"),
        pytest.param(
            pairs(4, 0, {(0, 1): np.inf, (0, 2): np.inf, (1, 2): -np.inf}), 2, [0, 0, 1, 0], id="infinities cancel"
        ),
        pytest.param(
            pairs(4, 0, {(0, 1): 2, (0, 2): 1, (0, 3): 1, (1, 3): 2**-30}), 2, [0, 0, 1, 0], id="the sums are f64"
        ),
        pytest.param(pairs(3, 1, {}), 3, [0, 1, 2], id="nothing to join"),
        pytest.param(pairs(1, 1, {}), 1, [0], id="one token"),
    ],
)
def test_cases_worked_by_hand(similarity, clusters, labels):
    assert average_linkage(similarity, clusters).tolist() == [labels]
    assert in_rounds(similarity, clusters).tolist() == [labels]
    assert average_linkage.reference(similarity, clusters).tolist() == [labels]


def test_many_ties_break_as_in_the_reference():
    upper = np.triu(np.random.default_rng(0).integers(-1, 3, (12, 33, 33)), 1)
    similarity = (upper + upper.mT).astype(bfloat16)
    np.testing.assert_array_equal(average_linkage(similarity, 4), average_linkage.reference(similarity, 4))


def test_joins_of_one_round_add_their_sums_in_the_order_of_one_at_a_time():
    """(0, 1) joins first, so its sum with (2, 3) is (big + 1) + (-big + 1) = 0. The other order gives 2."""
    big = 2.0**60
    across = {(0, 2): big, (1, 2): 1, (0, 3): -big, (1, 3): 1}
    similarity = pairs(24, -1, {(0, 1): 4 * big, (2, 3): 2 * big, (4, 5): 0.25, **across})
    assert in_rounds(similarity, 21)[0, :7].tolist() == [0, 0, 1, 1, 2, 2, 3]


def test_a_new_cluster_can_become_the_best_partner_of_an_earlier_row():
    """Token 0's sum with 2, 3 and 5 rounds up to 3. That mean ties with (0, 4), and comes first."""
    with_first = {(0, 2): 2, (0, 3): -(2.0**-52), (0, 4): 1, (0, 5): 1}
    similarity = pairs(24, -1, {(2, 3): 9, (2, 5): 1.5, (3, 5): 1.5, **with_first})
    assert in_rounds(similarity, 21)[0, :6].tolist() == [0, 1, 0, 0, 2, 0]


def test_a_round_narrows_its_list_when_the_best_rows_crowd_into_few_groups():
    tokens = 64  # in 8 groups, by their remainder; the last two groups hold the worst rows
    rng = np.random.default_rng(0)
    upper = np.triu(rng.random((tokens, tokens)) - 9.0 * (np.arange(tokens) % 8 >= 6)[:, None], 1)
    similarity = (upper + upper.T).astype(np.float32)[None]
    np.testing.assert_array_equal(in_rounds(similarity, 44), scipy_labels(similarity, 44))


def test_rounds_and_one_block_take_turns_over_two_chains():
    """Tokens 0 to 23 join one by one, then twelve separate pairs, then tokens 48 to 95 one by one."""
    similarity = pairs(100, 0, {(i, i + 1): 2 for i in range(24, 48, 2)})
    similarity[0, :24, :24], similarity[0, 48:96, 48:96] = 3, 1
    labels = [0] * 24 + [1 + i // 2 for i in range(24)] + [13] * 47 + [14, 15, 16, 17, 18]
    assert in_rounds(similarity, 19).tolist() == [labels]
    beside_one_chain = np.concatenate([similarity, pairs(100, 1, {})])
    assert in_rounds(beside_one_chain, 19).tolist() == [labels, [0] * 82 + list(range(1, 19))]


@pytest.mark.parametrize("kind", AWKWARD)
def test_rounds_match_the_reference_on_ties_and_roundings(kind):
    similarity = awkward(kind, 2, 72)
    with np.errstate(invalid="ignore"):
        expected = average_linkage.reference(similarity, 30)
    np.testing.assert_array_equal(in_rounds(similarity, 30), expected)


@pytest.mark.parametrize("clusters", [0, -1, 5])
def test_an_impossible_number_of_clusters_is_refused(clusters):
    with pytest.raises(ArgumentError, match="num_clusters"):
        average_linkage(cosines(1, 4), clusters)


@pytest.mark.gpu
@pytest.mark.parametrize("lean", [0, 4])
@pytest.mark.parametrize(
    ("batch", "tokens", "clusters", "pins"),
    [
        (64, 197, 98, {}),
        (3, 257, 2, {}),
        (1, 4096, 1024, {}),
        (1, 4096, 1024, {"variant": "long"}),
        (1, 4200, 30, {"variant": "portable"}),
        (16, 1025, 1, {}),
    ],
)
def test_full_sizes_give_scipys_partition(batch, tokens, clusters, pins, lean):
    similarity = cosines(batch, tokens, lean)
    labels = average_linkage.specialize(**pins)(similarity, clusters)
    np.testing.assert_array_equal(labels, scipy_labels(similarity, clusters))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize(("batch", "tokens", "clusters"), [(1, 4500, 1000), (9, 577, 1), (300, 130, 40)])
def test_rounds_give_the_labels_of_one_join_at_a_time(kind, batch, tokens, clusters):
    similarity = awkward(kind, batch, tokens)
    expected = average_linkage.specialize(variant="portable")(similarity, clusters)
    np.testing.assert_array_equal(in_rounds(similarity, clusters), expected)
