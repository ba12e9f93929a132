import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _dispatch(ids, weights, slots, out, count, seed, WIDTH: tl.constexpr, PADDED: tl.constexpr, IDS: tl.constexpr):
    places, copies = tl.program_id(0) * IDS + tl.arange(0, IDS), tl.arange(0, PADDED)[None, :]
    rows = tl.load(ids + places, places < count, 0) * WIDTH
    row_weights = tl.load(weights + rows[:, None] + copies, copies < WIDTH, 0.0)
    threshold = tl.rand(seed, places) * tl.sum(row_weights, 1)
    # The last copy of positive weight that starts at or below the threshold.
    reached = (tl.cumsum(row_weights, 1) - row_weights <= threshold[:, None]) & (row_weights > 0)
    tl.store(out + places, tl.load(slots + rows + tl.max(tl.where(reached, copies, 0), 1)), places < count)


@tiled({"elements": 512, "num_warps": 1}, {"elements": 2048, "num_warps": 4}, {"elements": 8192, "num_warps": 8})
def dispatch(ids: Tensor, weights: Tensor, slots: Tensor, elements: int, **tile: int) -> Tensor:
    out, width = torch.empty_like(ids), weights.shape[1]
    padded = triton.next_power_of_2(width)
    each = min(max(1, elements // padded), 32 * tile["num_warps"])
    _dispatch[(triton.cdiv(len(ids), each),)](ids, weights, slots, out, len(ids), 7, width, padded, each, **tile)
    return out
