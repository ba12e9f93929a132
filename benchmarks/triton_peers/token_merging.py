import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _merge(
    x, mass, order, bounds, out, N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one cluster, whose tokens are `order` between two `bounds`."""
    columns, cluster = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    sequence = tl.program_id(2).to(tl.int64)
    first, end = tl.load(bounds + sequence * (K + 1) + cluster), tl.load(bounds + sequence * (K + 1) + cluster + 1)
    sums, masses = tl.zeros([TOKENS, COLUMNS], tl.float32), tl.zeros([TOKENS], tl.float32)
    for start in range(first, end, TOKENS):
        places = start + tl.arange(0, TOKENS)
        tokens = sequence * N + tl.load(order + sequence * N + places, places < end, 0)
        weights, inside = tl.load(mass + tokens, places < end, 0.0), (places < end)[:, None] & (columns < D)[None, :]
        sums += weights[:, None] * tl.load(x + tokens[:, None] * D + columns[None, :], inside, 0.0).to(tl.float32)
        masses += weights
    total = tl.sum(masses)
    means = tl.where(total > 1e-8, tl.sum(sums, 0) / total, 0)
    tl.store(out + (sequence * K + cluster) * D + columns, means, columns < D)


@tiled(
    {"TOKENS": 4, "COLUMNS": 256, "num_warps": 1},
    {"TOKENS": 4, "COLUMNS": 1024, "num_warps": 4},
    {"TOKENS": 32, "COLUMNS": 128, "num_warps": 4},
)
def merge(x: Tensor, mass: Tensor, labels: Tensor, edges: Tensor, **tile: int) -> Tensor:
    """torch sorts the labels, as 16-bit keys. `edges` counts from 0 to the number of clusters, for each sequence."""
    (batch, n, d), clusters = x.shape, edges.shape[1] - 1
    ordered, order = labels.to(edges.dtype).sort(stable=True)
    bounds, out = torch.searchsorted(ordered, edges, out_int32=True), x.new_empty(batch, clusters, d)
    _merge[triton.cdiv(d, tile["COLUMNS"]), clusters, batch](x, mass, order, bounds, out, n, d, clusters, **tile)
    return out


@triton.jit
def _merge_backward(
    grad_out, x, mass, labels, out, totals, grad_x, grad_mass, N: tl.constexpr, D: tl.constexpr, K: tl.constexpr,
    PADDED: tl.constexpr,
):  # fmt: skip
    """A program takes one token."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    cluster, inside = token // N * K + tl.load(labels + token), columns < D
    g = tl.load(grad_out + cluster * D + columns, inside, 0.0).to(tl.float32) / tl.load(totals + cluster)
    mean = tl.load(out + cluster * D + columns, inside, 0.0).to(tl.float32)
    values, weight = tl.load(x + token * D + columns, inside, 0.0).to(tl.float32), tl.load(mass + token)
    tl.store(grad_x + token * D + columns, weight * g, inside)
    tl.store(grad_mass + token, tl.sum(g * (values - mean)))


@tiled({"num_warps": 1}, {"num_warps": 2}, {"num_warps": 4})
def merge_backward(
    grad_out: Tensor, x: Tensor, mass: Tensor, labels: Tensor, out: Tensor, totals: Tensor, **tile: int
) -> tuple[Tensor, Tensor]:
    """`out` and each cluster's total mass are what a forward would have saved."""
    (batch, n, d), gradients = x.shape, (torch.empty_like(x), torch.empty_like(mass))
    sizes = n, d, out.shape[1], triton.next_power_of_2(d)
    _merge_backward[(batch * n,)](grad_out, x, mass, labels, out, totals, *gradients, *sizes, **tile)
    return gradients


@triton.jit
def _gumbel(saliency, out, temperature, seed, N: tl.constexpr, COLUMNS: tl.constexpr, SOFTMAX: tl.constexpr):
    """A program takes COLUMNS of one row; for the softmax, the whole row. One draw of Philox serves four neighbours."""
    first, row = tl.program_id(0) * COLUMNS, tl.program_id(1)
    columns = first + tl.arange(0, COLUMNS)
    a, b, c, d = tl.rand4x(seed, row * N + first // 4 + tl.arange(0, COLUMNS // 4))
    uniform = tl.maximum(tl.interleave(tl.interleave(a, b), tl.interleave(c, d)), 2.0**-24)
    logits = (
        tl.load(saliency + row * N + columns, columns < N, -float("inf")) - tl.log(-tl.log(uniform))
    ) / temperature
    if SOFTMAX:
        logits = tl.exp(logits - tl.max(logits))
        logits /= tl.sum(logits)
    tl.store(out + row * N + columns, logits, columns < N)


@tiled({"per_thread": 4}, {"per_thread": 8}, {"per_thread": 16})
def gumbel(saliency: Tensor, temperature: float, softmax: bool, per_thread: int) -> Tensor:
    (batch, n), out = saliency.shape, torch.empty_like(saliency)
    columns = triton.next_power_of_2(n) if softmax else min(triton.next_power_of_2(n), 128 * per_thread)
    warps = min(max(1, columns // (32 * per_thread)), 32)
    _gumbel[triton.cdiv(n, columns), batch](saliency, out, temperature, 7, n, columns, softmax, num_warps=warps)
    return out
