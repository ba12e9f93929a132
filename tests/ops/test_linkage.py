import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec import ArgumentError
from opspec.ops import average_linkage

VARIANTS = ["on_chip", "short", "long", "portable"]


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


def test_a_thread_may_have_several_rows():
    similarity = cosines(1, 530)
    labels = average_linkage.specialize(variant="short")(similarity, 515)
    np.testing.assert_array_equal(labels, scipy_labels(similarity, 515))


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
    assert average_linkage.reference(similarity, clusters).tolist() == [labels]


def test_many_ties_break_as_in_the_reference():
    upper = np.triu(np.random.default_rng(0).integers(-1, 3, (12, 33, 33)), 1)
    similarity = (upper + upper.mT).astype(bfloat16)
    np.testing.assert_array_equal(average_linkage(similarity, 4), average_linkage.reference(similarity, 4))


@pytest.mark.parametrize("clusters", [0, -1, 5])
def test_an_impossible_number_of_clusters_is_refused(clusters):
    with pytest.raises(ArgumentError, match="num_clusters"):
        average_linkage(cosines(1, 4), clusters)


@pytest.mark.gpu
@pytest.mark.parametrize("lean", [0, 4])
@pytest.mark.parametrize(
    ("batch", "tokens", "clusters", "pins"),
    [(64, 197, 98, {}), (3, 257, 2, {}), (1, 4096, 1024, {}), (1, 4200, 30, {"variant": "portable"})],
)
def test_full_sizes_give_scipys_partition(batch, tokens, clusters, pins, lean):
    similarity = cosines(batch, tokens, lean)
    labels = average_linkage.specialize(**pins)(similarity, clusters)
    np.testing.assert_array_equal(labels, scipy_labels(similarity, clusters))
