import numpy as np
import pytest

from opspec import ArgumentError, ops
from opspec.ops import quickmerge
from opspec.ops.token_merging.masses import token_saliency

GROUPS = np.array([[0, 1, 0, 2, 1, 1, 2, 0, 0, 2, 1, 0], [0, 0, 0, 0, 1, 2, 2, 1, 0, 0, 0, 0]])


def layers(count=2):
    """Small tokens, so that attention is spread. In the last layer they lie near one of three axes."""
    x = np.random.default_rng(0).normal(scale=0.5, size=(count, *GROUPS.shape, 16))
    x[-1] = 0.2 * x[-1] + 2 * np.eye(16)[GROUPS]
    return x.astype(np.float32)


class Bare:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("x", [layers(), layers()[-1]], ids=["two layers", "one layer"])
def test_the_last_layer_is_merged_with_the_masses_of_the_formula(x):
    merged, labels = quickmerge(x, 3, temperature=0.7, epsilon=0.02, seed=4)
    entropy = ops.attention_entropy(x).astype(np.float64)
    saliency = 1 - (entropy - entropy.min(axis=1, keepdims=True)) / (np.ptp(entropy, axis=1, keepdims=True) + 1e-8)
    selection = ops.gumbel_softmax.reference(saliency.astype(np.float32), 0.7, seed=4)
    mass = selection * saliency + (1 - selection) * 0.02
    expected = [
        [np.average(tokens[groups == k], axis=0, weights=masses[groups == k]) for k in range(3)]
        for tokens, masses, groups in zip(layers()[-1], mass, GROUPS, strict=True)
    ]
    np.testing.assert_array_equal(labels, GROUPS)
    np.testing.assert_allclose(merged, expected, rtol=0, atol=2e-6)


def test_saliency_runs_from_one_down_to_zero_in_each_sequence():
    saliency = token_saliency(np.float32([[1, 2, 5], [3, 3, 3], [1, np.nan, 2]]))
    np.testing.assert_array_equal(saliency, [[1, 0.75, 0], [1, 1, 1], [np.nan] * 3])


def test_a_zero_token_and_huge_activations_give_finite_results():
    x = layers()
    x[:, 0, 3] = 0
    x[:, 1] *= 3000
    merged, labels = quickmerge(x, 3, seed=0)
    assert np.isfinite(merged).all()
    np.testing.assert_array_equal(labels[1], GROUPS[1])


def test_a_seed_repeats_the_bits_and_no_seed_changes_only_the_masses():
    (first, _), (again, _), (fresh, labels) = (quickmerge(layers(), 3, temperature=1, seed=s) for s in (1, 1, None))
    assert first.tobytes() == again.tobytes() != fresh.tobytes()
    np.testing.assert_array_equal(labels, GROUPS)


def test_an_array_that_cannot_be_indexed_gives_the_same_result():
    for found, expected in zip(quickmerge(Bare(layers()), 3, seed=1), quickmerge(layers(), 3, seed=1), strict=True):
        np.testing.assert_array_equal(np.from_dlpack(found), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("num_clusters", 13), ("temperature", 0), ("epsilon", -1), ("x", [1.0]), ("scale", "1")],
        *[
            ("protect", 3),
            ("protect", -1),
            ("protect", 1.0),
            ("lengths", np.array([12])),
            ("lengths", np.ones(2, "f4")),
        ],
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ArgumentError, match=rf"^quickmerge: .*\b{name}\b"):
        quickmerge(**{"x": layers(), "num_clusters": 3, name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_pipeline_replays_from_a_graph_on_new_input(dtype):
    torch = pytest.importorskip("torch")
    x = 0.3 * torch.randn(3, 16, 1100, 384, dtype=getattr(torch, dtype), device="cuda")
    quickmerge(x, 98, seed=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = quickmerge(x, 98, seed=1)
    x.normal_(std=0.3)
    graph.replay()
    assert all(map(torch.equal, replayed, quickmerge(x, 98, seed=1)))
