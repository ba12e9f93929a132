"""The two reductions of `X Xᵀ`: attention entropy and the cosine matrix."""

import functools
from typing import Literal

import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.peers import Peer, agrees_with, compiled
from opspec import ops

F32, BF16 = torch.float32, torch.bfloat16
SPREAD = 0.5  # tokens of unit variance attend only to themselves, and would hide a wrong entropy
ENTROPY_ERROR = {F32: 2e-5, BF16: 3e-4}  # what the op's declared bound comes to for such tokens
CHECKED_ROWS = 2048  # at a time

Kind = Literal["headline", "small", "ragged", "large"]


def torch_entropy(x: torch.Tensor) -> torch.Tensor:
    log_p = torch.log_softmax((x @ x.mT).float() * x.shape[-1] ** -0.5, dim=-1)
    return -(log_p.exp() * log_p).sum(dim=-1).mean(dim=0)


def torch_cosine(x: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, dtype=F32)
    return ((x @ x.mT) / (norms[:, :, None] * norms[:, None, :] + 1e-8)).to(x.dtype)


def _torch_cosine_normalised_first(x: torch.Tensor) -> torch.Tensor:
    """The usual way, which passes over the result only once. It rounds the unit vectors, and treats eps differently."""
    unit = (x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=F32) + 1e-8)).to(x.dtype)
    return unit @ unit.mT


def _tokens(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.randn(shape, dtype=dtype, device="cuda").mul_(SPREAD)


def _products(x: torch.Tensor) -> int:
    """The operations that the upper triangles take; f32 takes three matmuls of halves."""
    return x.numel() * (x.shape[-2] + 1) * (3 if x.dtype == F32 else 1)


def _entropy(shape: tuple[int, ...], dtype: torch.dtype) -> Contest:
    x, facts = _tokens(shape, dtype), {}

    def exact(tokens: torch.Tensor) -> torch.Tensor:
        logits = (rows @ tokens.T * shape[-1] ** -0.5 for rows in tokens.split(CHECKED_ROWS))
        return torch.cat([torch.special.entr(part.softmax(dim=-1)).sum(dim=-1) for part in logits])

    def check() -> None:
        expected = torch.stack([exact(tokens.double()) for tokens in x.flatten(0, 1)]).view(shape[:3]).mean(dim=0)
        facts["largest error"] = (ops.attention_entropy(x) - expected).abs().max().item()
        if not facts["largest error"] <= ENTROPY_ERROR[dtype]:
            raise AssertionError(f"the entropy is off by {facts['largest error']}")

    peers = compiled(torch_entropy, agrees_with(lambda: ops.attention_entropy(x)), x)
    moved = x.nbytes + 4 * shape[1] * shape[2]
    return Contest(lambda: ops.attention_entropy(x), check, peers, moved, _products(x), facts=facts)


def _cosine(shape: tuple[int, ...], dtype: torch.dtype) -> Contest:
    x, facts = _tokens(shape, dtype), {}

    def check() -> None:
        errors = []
        for ours, tokens in zip(ops.cosine_similarity(x), x, strict=True):
            norms = tokens.double().norm(dim=-1)
            expected = tokens.double() @ tokens.double().T / (norms[:, None] * norms + 1e-8)
            rounding = 0 if dtype == F32 else torch.finfo(dtype).eps / 2
            torch.testing.assert_close(ours.double(), expected, rtol=rounding, atol=1e-5)
            torch.testing.assert_close(ours, ours.T, rtol=0, atol=0)
            errors.append((ours - expected).abs().max().item())
        facts["largest error"] = max(errors)

    same = agrees_with(lambda: ops.cosine_similarity(x))
    peers = compiled(_torch_cosine_normalised_first, same, x)
    peers["torch.compile, dividing last"] = Peer(lambda: functools.partial(torch.compile(torch_cosine), x), same)
    moved = x.nbytes + x.nbytes // shape[2] * shape[1]
    return Contest(lambda: ops.cosine_similarity(x), check, peers, moved, _products(x), facts=facts)


def _case(shape: tuple[int, ...], dtype: torch.dtype, kind: Kind, *bar: float) -> Case:
    op, contest = ("attention_entropy", _entropy) if len(shape) == 4 else ("cosine_similarity", _cosine)
    label = f"{NAMES[dtype]} {list(shape)}"
    return Case(op, label, kind, functools.partial(contest, shape, dtype), Bar("torch.compile", *bar) if bar else None)


CASES = [
    _case((4, 8, 2048, 768), BF16, "headline", 1.5, 2.5),
    _case((4, 8, 2048, 768), F32, "headline", 4, 7),
    _case((12, 1, 197, 384), BF16, "small"),
    _case((4, 16, 257, 576), F32, "ragged"),
    _case((4, 5, 8192, 768), BF16, "large"),
    _case((32, 2048, 768), BF16, "headline", 1.2, 1.8),
    _case((32, 2048, 768), F32, "headline", 4, 7),
    _case((8, 197, 384), F32, "small"),
    _case((64, 257, 576), BF16, "ragged"),
    _case((20, 8192, 768), BF16, "large"),
]
