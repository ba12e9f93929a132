"""The backward pass alone, beside that of the same formula under torch.compile."""

from collections.abc import Callable
from functools import partial

import torch
from torch._functorch import config

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.families.token_merging.merge import TEMPERATURE, torch_logits, torch_merge, torch_softmax
from benchmarks.families.token_merging.similarity import SPREAD, torch_entropy
from benchmarks.peers import Check, Peer, agrees_with, plain_triton, require_close
from opspec import ops

F32, BF16 = torch.float32, torch.bfloat16
TOLERANCE = {F32: 2e-5, BF16: 6e-3}  # relative to a gradient's norm

Function = Callable[..., torch.Tensor]
Backward = partial[tuple[torch.Tensor, ...]]  # its first argument is the forward's result


def _backward(function: Function, inputs: list[torch.Tensor], upstream: torch.Tensor) -> Backward:
    """Run the forward once, and return its backward, which can be run again and again."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with config.patch(donated_buffer=False):  # or a compiled backward would overwrite what the forward saved
        result = function(*inputs)
        backward = partial(torch.autograd.grad, result, inputs, upstream.to(result.dtype), retain_graph=True)
        backward()
    return backward


def _require_close(found: list[torch.Tensor], exact: Backward) -> None:
    for ours, expected in zip(found, exact(), strict=True):
        if not (error := (ours - expected).norm() / expected.norm()) < TOLERANCE[ours.dtype]:
            raise AssertionError(f"a gradient is off by {error}")


def _compiled(formula: Function, check: Check, inputs: list[torch.Tensor], upstream: torch.Tensor) -> dict[str, Peer]:
    return {"torch.compile": Peer(lambda: _backward(torch.compile(formula, dynamic=False), inputs, upstream), check)}


def _entropy(shape: tuple[int, ...], dtype: torch.dtype) -> Contest:
    x, upstream = torch.randn(shape, dtype=dtype, device="cuda").mul_(SPREAD), torch.randn(shape[1:3], device="cuda")
    ours = _backward(ops.attention_entropy, [x], upstream)

    def exact(tokens: torch.Tensor) -> torch.Tensor:
        return torch.special.entr((tokens @ tokens.mT * shape[-1] ** -0.5).softmax(-1)).sum(-1).mean(0)

    def check() -> None:
        _require_close([ours()[0][:, -1:]], _backward(exact, [x[:, -1:].double()], upstream[-1:]))

    flops = 3 * x.numel() * shape[2] * (3 if dtype == F32 else 1)  # a triangle of logits, and a whole matmul with X
    same = agrees_with(ours, tolerance=0.1 if dtype == BF16 else 0.02)  # torch rounds the logits to the dtype
    return Contest(ours, check, _compiled(torch_entropy, same, [x], upstream), 2 * x.nbytes, flops)


def _merge(shape: tuple[int, ...], dtype: torch.dtype, clusters: int) -> Contest:
    x, mass = torch.randn(shape, dtype=dtype, device="cuda"), torch.rand(shape[:2], device="cuda").add_(0.01)
    labels = torch.randint(clusters, shape[:2], device="cuda")
    upstream = torch.randn(shape[0], clusters, shape[2], dtype=dtype, device="cuda")
    ours = _backward(lambda x, mass: ops.saliency_merge(x, mass, labels, clusters), [x, mass], upstream)

    def check() -> None:
        formula = partial(torch_merge, labels=labels[-1:], clusters=clusters)
        exact = _backward(formula, [x[-1:].double(), mass[-1:].double()], upstream[-1:])
        _require_close([gradient[-1:] for gradient in ours()], exact)

    same, totals = agrees_with(ours), mass.new_zeros(len(x), clusters).scatter_add(1, labels, mass)
    peers = plain_triton("token_merging.merge_backward", same, upstream, x, mass, labels, ours.args[0].detach(), totals)
    peers |= _compiled(lambda x, mass: torch_merge(x, mass, labels, clusters), same, [x, mass], upstream)
    return Contest(ours, check, peers, 2 * x.nbytes + 2 * mass.nbytes + labels.nbytes + upstream.nbytes)


def _gumbel(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Contest:
    saliency, upstream = torch.rand(shape, dtype=dtype, device="cuda"), torch.randn(shape, dtype=dtype, device="cuda")
    ours = _backward(lambda s: getattr(ops, name)(s, TEMPERATURE, seed=1), [saliency], upstream)
    normalised = name == "gumbel_softmax"

    def exact(s: torch.Tensor) -> torch.Tensor:
        logits = (s + ops.gumbel_logits(torch.zeros_like(saliency), 1, seed=1)) / TEMPERATURE
        return logits.softmax(-1) if normalised else logits

    def check() -> None:
        _require_close(list(ours()), _backward(exact, [saliency.double()], upstream))

    def fits_its_own_draws(theirs: Backward) -> None:
        y = theirs.args[0].detach()
        gradient = y * (upstream - (y * upstream).sum(-1, keepdim=True)) if normalised else upstream
        require_close(theirs(), [gradient / TEMPERATURE])

    peers = _compiled(torch_softmax if normalised else torch_logits, fits_its_own_draws, [saliency], upstream)
    return Contest(ours, check, peers, (2 + normalised) * saliency.nbytes)


CASES = [
    Case(
        f"{name}_backward",
        f"{NAMES[dtype]} {list(shape)}" + "".join(f" into {count:,}" for count in clusters),
        kind,
        partial(
            {"attention_entropy": _entropy, "saliency_merge": _merge}.get(name, partial(_gumbel, name)),
            shape,
            dtype,
            *clusters,
        ),
        Bar("torch.compile", 1.3, 2.5) if kind == "headline" else None,
    )
    for name, kind, dtype, shape, *clusters in (
        ("attention_entropy", "headline", BF16, (4, 8, 2048, 768)),
        ("attention_entropy", "headline", F32, (4, 8, 2048, 768)),
        ("attention_entropy", "small", BF16, (12, 1, 197, 384)),
        ("attention_entropy", "ragged", F32, (4, 16, 257, 576)),
        ("saliency_merge", "headline", F32, (32, 4096, 768), 1024),
        ("saliency_merge", "ragged", BF16, (48, 257, 576), 100),
        ("gumbel_logits", "headline", F32, (32, 4096)),
        ("gumbel_softmax", "headline", F32, (32, 4096)),
    )
]
