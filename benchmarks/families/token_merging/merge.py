"""Token merging after the similarities: Gumbel noise, clustering, and the clusters' weighted means."""

import functools
import importlib.util

import numpy as np
import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.peers import Peer, Timed, agrees_with, compiled, eager, plain_triton
from opspec import ops

F32, BF16 = torch.float32, torch.bfloat16
TEMPERATURE = 0.5


def torch_merge(x: torch.Tensor, mass: torch.Tensor, labels: torch.Tensor, clusters: int) -> torch.Tensor:
    batch, _, width = x.shape
    index = labels[..., None]
    sums = mass.new_zeros(batch, clusters, width).scatter_add(1, index.expand_as(x), mass[..., None] * x)
    totals = mass.new_zeros(batch, clusters, 1).scatter_add(1, index, mass[..., None])
    return torch.where(totals > 1e-8, sums / totals, 0).to(x.dtype)


def _merge(shape: tuple[int, int, int], clusters: int, dtype: torch.dtype, skew: float) -> Contest:
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=dtype, device="cuda")
    mass = torch.rand(shape[:2], device="cuda")
    labels = torch.randint(clusters, shape[:2], device="cuda")
    labels[torch.rand_like(mass) < skew] = clusters // 2

    def check() -> None:
        merged = ops.saliency_merge(x, mass, labels, clusters)
        for rows in torch.arange(len(x), device="cuda").split(8):
            expected = torch_merge(x[rows].double(), mass[rows].double(), labels[rows], clusters)
            torch.testing.assert_close(merged[rows].double(), expected, rtol=torch.finfo(dtype).eps, atol=2e-6)

    arguments = x, mass, labels, clusters
    same = agrees_with(ours := functools.partial(ops.saliency_merge, *arguments))
    edges = torch.arange(clusters + 1, dtype=torch.int16, device="cuda").repeat(len(x), 1)
    peers = plain_triton("token_merging.merge", same, x, mass, labels, edges)
    peers |= compiled(torch_merge, same, *arguments) | eager(torch_merge, same, *arguments)
    return Contest(ours, check, peers, x.nbytes + mass.nbytes + labels.nbytes + x.nbytes // shape[1] * clusters)


def scipy_labels(similarity: torch.Tensor, clusters: int) -> torch.Tensor:
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    trees = (linkage(1 - squareform(s, checks=False).astype(np.float64), "average") for s in similarity.cpu().numpy())
    return torch.from_numpy(np.stack([fcluster(tree, clusters, "maxclust") for tree in trees])).cuda()


def require_scipy_clusters(labels: torch.Tensor, similarity: torch.Tensor, clusters: int) -> None:
    theirs = scipy_labels(similarity, clusters)
    if not torch.equal(labels[:, :, None] == labels[:, None], theirs[:, :, None] == theirs[:, None]):
        raise AssertionError("the clusters are not SciPy's")


def _linkage(batch: int, tokens: int, clusters: int, shared: float) -> Contest:
    """`shared` is how far tokens lean in one direction; with a strong lean, one cluster swallows them one by one."""
    torch.manual_seed(0)
    x = torch.randn(batch, tokens, 384, device="cuda")
    x = x + shared * torch.rand(batch, tokens, 1, device="cuda") * torch.randn(batch, 1, 384, device="cuda")
    x = torch.nn.functional.normalize(x, dim=-1)
    similarity = x @ x.mT

    def check() -> None:
        require_scipy_clusters(ops.average_linkage(similarity, clusters), similarity, clusters)

    if not importlib.util.find_spec("scipy"):
        raise ModuleNotFoundError("average_linkage is checked against SciPy", name="scipy")
    return Contest(
        ours=lambda: ops.average_linkage(similarity, clusters),
        check=check,
        peers={"SciPy on the CPU": Peer(lambda: lambda: scipy_labels(similarity, clusters), lambda _: check())},
        bytes_moved=similarity.nbytes // 2 + 4 * batch * tokens,
    )


def torch_logits(saliency: torch.Tensor) -> torch.Tensor:
    uniform = torch.rand_like(saliency).clamp_min(2**-24)
    return (saliency - (-uniform.log()).log()) / TEMPERATURE


def torch_softmax(saliency: torch.Tensor) -> torch.Tensor:
    return torch_logits(saliency).softmax(-1)


def _gumbel(name: str, shape: tuple[int, int]) -> Contest:
    op = getattr(ops, name)
    torch.manual_seed(0)
    saliency = torch.rand(shape, device="cuda")

    def check() -> None:
        expected = op.reference(saliency[:4].cpu().numpy(), TEMPERATURE, seed=1)
        atol = 1e-5 if name == "gumbel_logits" else 0
        np.testing.assert_allclose(op(saliency, TEMPERATURE, seed=1)[:4].cpu().numpy(), expected, rtol=2e-5, atol=atol)

    softmax = name == "gumbel_softmax"

    def is_gumbel(theirs: Timed) -> None:
        """A peer's draws are its own. Their deviation is π / √6, and without a softmax their mean is Euler's γ."""
        result, margin = theirs(), 8 / saliency.numel() ** 0.5 + 0.01
        noise = TEMPERATURE * (result.log() if softmax else result) - saliency
        assert abs(noise.var(1).mean().sqrt() - np.pi / 6**0.5) < margin, "the noise has the wrong spread"
        assert ((result.sum(1) - 1).abs() < 1e-4).all() if softmax else abs(noise.mean() - np.euler_gamma) < margin

    formula = torch_softmax if softmax else torch_logits
    peers = plain_triton("token_merging.gumbel", is_gumbel, saliency, TEMPERATURE, softmax)
    peers |= compiled(formula, is_gumbel, saliency) | eager(formula, is_gumbel, saliency)
    return Contest(lambda: op(saliency, TEMPERATURE), check, peers, 2 * saliency.nbytes)


CASES = [
    Case(
        "saliency_merge",
        f"{NAMES[dtype]} {list(shape)} into {clusters:,}" + (f", {skew:.0%} in one cluster" if skew else ""),
        kind,
        functools.partial(_merge, shape, clusters, dtype, skew),
        Bar("copy", 0.8, 0.93) if kind == "headline" else None,
    )
    for kind, dtype, shape, clusters, skew in (
        ("headline", F32, (32, 4096, 768), 1024, 0),
        ("extra", F32, (32, 4096, 768), 1024, 0.99),
        ("small", F32, (1, 197, 384), 98, 0),
        ("ragged", BF16, (48, 257, 576), 100, 0),
        ("large", F32, (80, 16384, 768), 4096, 0),
    )
]
CASES += [
    Case(
        "average_linkage",
        f"f32 {[batch, tokens, tokens]} into {clusters:,}" + (", one growing cluster" if shared else ""),
        kind,
        functools.partial(_linkage, batch, tokens, clusters, shared),
        Bar("SciPy on the CPU", 20, 100) if kind == "headline" else None,
    )
    for kind, batch, tokens, clusters, shared in (
        ("headline", 64, 197, 98, 0),
        ("extra", 64, 197, 98, 3),
        ("small", 1, 197, 98, 0),
        ("ragged", 24, 257, 100, 0),
        ("large", 640, 197, 98, 0),
        ("large", 2, 4096, 1024, 0),
        ("extra", 2, 4096, 1024, 3),
    )
]
CASES += [
    Case(name, f"f32 {list(shape)}", kind, functools.partial(_gumbel, name, shape))
    for name in ("gumbel_logits", "gumbel_softmax")
    for kind, shape in (("headline", (32, 4096)), ("small", (1, 197)), ("ragged", (48, 257)), ("large", (80, 16384)))
]
