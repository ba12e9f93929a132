"""Attention quality of a compressed KV cache. The peers sum in f32, and we sum in f64."""

import functools
from typing import Any

import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.peers import Peer, Timed, agrees_with, compiled, eager, plain_triton, require_close
from opspec import ops
from opspec.ops.kv_quality.report import FIELDS

F16, BF16 = torch.float16, torch.bfloat16
TOP_K = 16


def _torch_logits(query: torch.Tensor, keys: torch.Tensor, sums: torch.dtype = torch.float32) -> torch.Tensor:
    return (query.to(sums) @ keys.to(sums).mT / keys.shape[-1] ** 0.5).float()


def _torch_softmax(logits: torch.Tensor, sums: torch.dtype = torch.float32) -> torch.Tensor:
    return (logits if sums is torch.float32 else (logits - logits.amax(-1, True)).to(sums)).softmax(-1).float()


def _torch_aggregate(weights: torch.Tensor, values: torch.Tensor, sums: torch.dtype = torch.float32) -> torch.Tensor:
    return (weights.to(sums) @ values.to(sums)).float()


def _torch_metrics(query: torch.Tensor, *caches: torch.Tensor, sums: torch.dtype = torch.float32) -> torch.Tensor:
    a, b = (keys.to(sums).flatten(1)[:, None] for keys in caches[:2])
    x, y = (_torch_logits(query, keys, sums) for keys in caches[:2])
    p, q = (_torch_softmax(logits, sums).to(sums) for logits in (x, y))
    u, v = _torch_aggregate(p, caches[2], sums).to(sums), _torch_aggregate(q, caches[3], sums)
    cosine = (a * b).sum(-1) / (a.square().sum(-1) * b.square().sum(-1)).sqrt()
    return _stacked_metrics((a - b).square().mean(-1), cosine, x, y, p, q, u, v)


def _stacked_metrics(key_error: torch.Tensor, key_cosine: torch.Tensor, *stages: torch.Tensor) -> torch.Tensor:
    """`stages` are the logits, the probabilities and the aggregates, each of the raw cache and of the decoded."""
    x, y, p, q, u, v = stages
    floored_p, floored_q = p.clamp_min(1e-12), q.clamp_min(1e-12)
    best_x, best_y = x.topk(TOP_K).indices, y.topk(TOP_K).indices
    metrics = torch.broadcast_tensors(
        key_error,
        key_cosine,
        (x.to(p.dtype) - y).square().mean(-1),
        (p - q).abs().sum(-1) / 2,
        (floored_p * (floored_p / floored_q).log()).sum(-1),
        (best_x[..., None] == best_y[..., None, :]).sum((-2, -1)).to(p.dtype) / TOP_K,
        (u - v).square().mean(-1),
    )
    return torch.stack(metrics)


def _softmaxes(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.softmax(-1), y.softmax(-1)


def _metrics_from_sums(squares: torch.Tensor, count: int, *stages: torch.Tensor) -> torch.Tensor:
    """`squares` holds partial sums of squares: of the keys' differences, of the raw keys and of the decoded ones."""
    apart, raw, decoded = squares.sum(1, keepdim=True).unbind(2)
    return _stacked_metrics(apart / count, (raw + decoded - apart) / (2 * (raw * decoded).sqrt()), *stages)


def _arrays(dtype: torch.dtype, heads: int, group: int, tokens: int, width: int, caches: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    shapes = [(heads, group, width)] + [(heads, tokens, width)] * caches
    return [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]


def _compare(dtype: torch.dtype, *sizes: int) -> Contest:
    arrays = _arrays(dtype, *sizes, caches=4)
    for raw, decoded in (arrays[1:3], arrays[3:]):
        decoded.mul_(0.1).add_(raw)

    def our_metrics() -> torch.Tensor:
        report = ops.compare_attention(*arrays, TOP_K)
        return torch.stack([torch.from_numpy(getattr(report, name)) for name in FIELDS])

    def check() -> None:
        expected = _torch_metrics(*(array[-8:] for array in arrays), sums=torch.float64)
        torch.testing.assert_close(our_metrics()[:, -8:], expected.cpu(), rtol=1e-8, atol=0)

    def same(theirs: Timed) -> None:
        require_close(theirs().unbind(), our_metrics().unbind())

    formula, softmaxes, metrics = (
        torch.compile(function, dynamic=False) for function in (_torch_metrics, _softmaxes, _metrics_from_sums)
    )
    peers = plain_triton("kv_quality.compare_attention", same, *arrays, softmaxes=softmaxes, metrics=metrics)
    peers["torch.compile"] = Peer(lambda: lambda: formula(*arrays).cpu(), same)
    return Contest(lambda: ops.compare_attention(*arrays, TOP_K), check, peers, sum(array.nbytes for array in arrays))


def _half_padded(dtype: torch.dtype, heads: int, group: int, tokens: int, width: int) -> Contest:
    """A static cache whose second half is unused, beside a cache of only the first half."""
    query, *real = _arrays(dtype, heads, group, tokens // 2, width, caches=4)
    padded = [torch.cat([cache, torch.full_like(cache, torch.nan)], dim=1) for cache in real]
    lengths = torch.full((heads, group), tokens // 2, device="cuda")
    ours = functools.partial(ops.compare_attention, query, *padded, TOP_K, lengths=lengths)
    unpadded = functools.partial(ops.compare_attention, query, *real, TOP_K)

    def check() -> None:
        found, expected = ({name: getattr(report, name) for name in FIELDS} for report in (ours(), unpadded()))
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=0)

    moved = sum(array.nbytes for array in (query, *real))
    return Contest(ours, check, {}, moved, yardsticks={"opspec, unpadded": unpadded})


def _stage(name: str, check_finite: bool, dtype: torch.dtype, *sizes: int) -> Contest:
    """No peer looks for NaN or infinity."""
    heads, group, tokens, width = sizes
    query, cache = _arrays(dtype, heads, group, tokens, width, caches=1)
    logits = torch.randn(heads, group, tokens, device="cuda")
    formula, first, *others = {
        "attention_logits": (_torch_logits, query, cache),
        "softmax": (_torch_softmax, logits),
        "value_aggregation": (_torch_aggregate, logits.softmax(-1), cache),
    }[name]
    ours = functools.partial(getattr(ops, name), first.squeeze(1), *others, check_finite=check_finite)

    def check() -> None:
        expected = formula(*(array[-8:] for array in (first, *others)), torch.float64)
        torch.testing.assert_close(ours()[-8:], expected.squeeze(1), rtol=2e-7, atol=1e-13)

    same = agrees_with(lambda: ours().view(heads, group, -1))
    peers = plain_triton(f"kv_quality.{name}", same, first, *others)
    peers |= compiled(formula, same, first, *others) | eager(formula, same, first, *others)
    return Contest(ours, check, peers, sum(array.nbytes for array in (first, *others, ours())))


def _stage_case(name: str, check_finite: bool, kind: Any, dtype: torch.dtype, *sizes: int) -> Case:
    heads, group, tokens, width = sizes
    label = f"f32 {[heads, tokens]}" if name == "softmax" else f"{NAMES[dtype]} {[heads, tokens, width]}"
    label += f", G {group}" * (group > 1) + (", the default check" if check_finite else ", `check_finite=False`")
    return Case(name, label, kind, functools.partial(_stage, name, check_finite, dtype, *sizes))


# The kind of case, the dtype, and then heads, queries per head, tokens and width.
SIZES = (
    ("headline", F16, 256, 1, 8192, 128),
    ("small", BF16, 90, 3, 512, 64),
    ("ragged", BF16, 96, 1, 4099, 80),
    ("large", F16, 640, 1, 32768, 128),
    ("extra", F16, 1, 1, 1_000_000, 128),
)

CASES = [
    Case(
        "compare_attention",
        f"{NAMES[dtype]} {[heads, tokens, width]}, G {group}, k {TOP_K}",
        kind,
        functools.partial(_compare, dtype, heads, group, tokens, width),
        Bar("copy", 0.7, 0.9) if kind == "headline" else None,
    )
    for kind, dtype, heads, group, tokens, width in (*SIZES, ("extra", BF16, 256, 4, 8192, 128))
]
CASES += [
    _stage_case(name, check_finite, kind, dtype, heads, 1, tokens, width)
    for name in ("attention_logits", "softmax", "value_aggregation")
    for kind, dtype, heads, _, tokens, width in SIZES[:4]
    for check_finite in ((True, False) if kind in ("headline", "small") else (False,))
]
CASES += [
    _stage_case(name, False, "extra", BF16, 256, 4, 8192, 128) for name in ("attention_logits", "value_aggregation")
]
CASES += [
    Case(
        "compare_attention",
        f"bf16 [256, 16384, 128], G {group}, k {TOP_K}, half padding",
        "extra",
        functools.partial(_half_padded, BF16, 256, group, 16384, 128),
    )
    for group in (1, 4)
]
