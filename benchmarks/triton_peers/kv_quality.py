"""The stages of attention, with sums in f32. Queries are `[heads, G, D]`, and caches `[heads, T, D]`."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled

_CACHE_TILES = ({"TOKENS": 32, "num_warps": 4}, {"TOKENS": 64, "num_warps": 4}, {"TOKENS": 128, "num_warps": 8})
_PROGRAMS = 4096  # about how many share the values, which is several waves


@triton.jit
def _store_logits(query, keys, out, head, tokens, T, G: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.broadcast_to(tl.arange(0, PADDED)[None, :], keys.shape)  # so the query gets the keys' layout
    for g in tl.static_range(G):
        q = tl.load(query + (head * G + g) * D + columns, columns < D, 0.0).to(tl.float32)
        tl.store(out + (head * G + g) * T + tokens, tl.sum(keys * q, 1) * D**-0.5, tokens < T)


@triton.jit
def _logits(
    query, keys, logits, other_keys, other_logits, sums, T, G: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """A program takes TOKENS keys. With `other_keys`, it also leaves its share of the sums that compare the two."""
    tokens, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    places, inside = (head * T + tokens[:, None]) * D + columns, (tokens[:, None] < T) & (columns < D)
    a = tl.load(keys + places, inside, 0.0).to(tl.float32)
    if other_keys is not None:
        b = tl.load(other_keys + places, inside, 0.0).to(tl.float32)
        _store_logits(query, b, other_logits, head, tokens, T, G, D, PADDED)
        own = sums + (head * tl.num_programs(0) + tl.program_id(0)) * 3
        tl.store(own, tl.sum((a - b) * (a - b)))
        tl.store(own + 1, tl.sum(a * a))
        tl.store(own + 2, tl.sum(b * b))
    _store_logits(query, a, logits, head, tokens, T, G, D, PADDED)


def _launch_logits(query: Tensor, keys: Tensor, others: tuple[Tensor | None, ...], **tile: int) -> Tensor:
    (heads, tokens, d), group = keys.shape, query.shape[1]
    out, grid = keys.new_empty(heads, group, tokens, dtype=torch.float32), (triton.cdiv(tokens, tile["TOKENS"]), heads)
    _logits[grid](query, keys, out, *others, tokens, group, d, triton.next_power_of_2(d), **tile)
    return out


@tiled(*_CACHE_TILES)
def attention_logits(query: Tensor, keys: Tensor, **tile: int) -> Tensor:
    return _launch_logits(query, keys, (None, None, None), **tile)


@triton.jit
def _softmax(logits, out, T: tl.constexpr, PADDED: tl.constexpr):
    places, inside = tl.program_id(0).to(tl.int64) * T + tl.arange(0, PADDED), tl.arange(0, PADDED) < T
    row = tl.load(logits + places, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + places, weights / tl.sum(weights), inside)


@tiled({"per_thread": 8}, {"per_thread": 16}, {"per_thread": 64})
def softmax(logits: Tensor, per_thread: int) -> Tensor:
    """A program takes a whole row."""
    out, tokens = torch.empty_like(logits), logits.shape[-1]
    padded = triton.next_power_of_2(tokens)
    warps = min(max(1, padded // (32 * per_thread)), 32)
    _softmax[(logits.numel() // tokens,)](logits, out, tokens, padded, num_warps=warps)
    return out


@triton.jit
def _aggregate(
    weights, values, partials, T, span, G: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr
):  # fmt: skip
    """A program sums `span` tokens of one head, with an accumulator for each query."""
    part, head, columns = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)
    sums = (tl.zeros([TOKENS, PADDED], tl.float32),) * G
    for start in tl.range(part * span, tl.minimum((part + 1) * span, T), TOKENS, num_stages=3):
        tokens = start + tl.arange(0, TOKENS)[:, None]
        inside = (tokens < T) & (columns[None, :] < D)
        tile, added = tl.load(values + (head * T + tokens) * D + columns[None, :], inside, 0.0).to(tl.float32), ()
        for g in tl.static_range(G):
            added += (sums[g] + tl.load(weights + (head * G + g) * T + tokens, tokens < T, 0.0) * tile,)
        sums = added
    for g in tl.static_range(G):
        tl.store(partials + ((head * tl.num_programs(0) + part) * G + g) * D + columns, tl.sum(sums[g], 0), columns < D)


def _launch_aggregate(weights: Tensor, values: Tensor, TOKENS: int, num_warps: int) -> Tensor:
    (heads, tokens, d), group = values.shape, weights.shape[1]
    tile = TOKENS if group == 1 else TOKENS // 2  # the accumulators must fit in registers
    span = 128 * triton.cdiv(heads * tokens, 128 * _PROGRAMS)
    partials = weights.new_empty(heads, triton.cdiv(tokens, span), group, d)
    sizes = group, d, triton.next_power_of_2(d), tile
    _aggregate[partials.shape[1], heads](weights, values, partials, tokens, span, *sizes, num_warps=num_warps)
    return partials.sum(1)


value_aggregation = tiled(
    {"TOKENS": 16, "num_warps": 2}, {"TOKENS": 32, "num_warps": 4}, {"TOKENS": 64, "num_warps": 8}
)(_launch_aggregate)


@tiled(*_CACHE_TILES[:2])
def compare_attention(
    query: Tensor, *caches: Tensor, softmaxes: Callable[..., Tensor], metrics: Callable[..., Tensor], **tile: int
) -> Tensor:
    """Each cache is read once, here. `softmaxes` and `metrics` do the rest, which is small."""
    heads, tokens, d = caches[0].shape
    y = query.new_empty(heads, query.shape[1], tokens, dtype=torch.float32)
    sums = y.new_empty(heads, triton.cdiv(tokens, tile["TOKENS"]), 3)
    x = _launch_logits(query, caches[0], (caches[1], y, sums), **tile)
    p, q = softmaxes(x, y)
    u, v = (_launch_aggregate(weights, values, 32, 4) for weights, values in ((p, caches[2]), (q, caches[3])))
    return metrics(sums, tokens * d, x, y, p, q, u, v).cpu()
