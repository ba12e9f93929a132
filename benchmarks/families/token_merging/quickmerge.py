"""QuickMerge++ end to end, beside torch.compile with SciPy's clustering on the host."""

from functools import partial

import torch

from benchmarks.cases import Case, Contest
from benchmarks.families.token_merging.merge import require_scipy_clusters, scipy_labels, torch_merge
from benchmarks.families.token_merging.similarity import SPREAD, torch_cosine, torch_entropy
from benchmarks.peers import Peer, Timed
from opspec import ops

TEMPERATURE, EPSILON = 0.1, 0.01


def _saliency(entropy: torch.Tensor) -> torch.Tensor:
    low, high = entropy.aminmax(dim=1, keepdim=True)
    return 1 - (entropy - low) / (high - low + 1e-8)


def _mass(saliency: torch.Tensor, selection: torch.Tensor) -> torch.Tensor:
    return selection * saliency + (1 - selection) * EPSILON


def _torch_mass_and_cosines(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    saliency = _saliency(torch_entropy(x))
    return _mass(saliency, torch.nn.functional.gumbel_softmax(saliency, TEMPERATURE)), torch_cosine(x[-1])


def _contest(shape: tuple[int, int, int, int], clusters: int) -> Contest:
    x = torch.randn(shape, device="cuda").mul_(SPREAD)
    first_half, merge = (torch.compile(formula, dynamic=False) for formula in (_torch_mass_and_cosines, torch_merge))

    def peer() -> torch.Tensor:
        mass, cosines = first_half(x)
        return merge(x[-1], mass, scipy_labels(cosines, clusters).long() - 1, clusters)

    def check() -> None:
        """Clustering is discontinuous, so each stage starts from our own intermediates."""
        merged, labels = ops.quickmerge(x, clusters, seed=1)
        require_scipy_clusters(labels, ops.cosine_similarity(x[-1]), clusters)
        saliency = _saliency(ops.attention_entropy(x))
        mass = _mass(saliency, ops.gumbel_softmax(saliency, TEMPERATURE, seed=1))
        torch.testing.assert_close(merged, torch_merge(x[-1], mass, labels.long(), clusters), rtol=0, atol=1e-4)

    def within_tokens(theirs: Timed) -> None:
        """Its draws are its own, so all that is sure is that no mean exceeds the tokens. Its stages have cases too."""
        merged, largest = theirs(), x[-1].abs().amax(1, keepdim=True)
        assert merged.shape == (shape[1], clusters, shape[3]) and merged.any(2).all()
        assert (merged.abs() <= 1.001 * largest).all()

    peers = {"torch.compile and SciPy on the CPU": Peer(lambda: peer, within_tokens)}
    return Contest(partial(ops.quickmerge, x, clusters), check, peers, x.nbytes + x[-1].nbytes // shape[2] * clusters)


CASES = [
    Case("quickmerge", f"f32 {list(shape)} into {clusters}", kind, partial(_contest, shape, clusters))
    for kind, shape, clusters in (
        ("extra", (12, 32, 197, 384), 98),
        ("small", (12, 1, 197, 384), 98),
        ("ragged", (12, 8, 257, 576), 100),
        ("large", (12, 320, 197, 384), 98),
    )
]
