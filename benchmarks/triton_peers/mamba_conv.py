"""The causal convolution of width 4, with SiLU. `x` may be a slice of a wider array's channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _filter(weight, bias, channels, inside):
    taps = weight + 4 * channels
    w0, w1 = tl.load(taps, inside).to(tl.float32), tl.load(taps + 1, inside).to(tl.float32)
    w2, w3 = tl.load(taps + 2, inside).to(tl.float32), tl.load(taps + 3, inside).to(tl.float32)
    return w0, w1, w2, w3, tl.load(bias + channels, inside).to(tl.float32)


@triton.jit
def _token(row, stride, t, length, inside):
    return tl.load(row + t * stride, inside & (t >= 0) & (t < length), 0.0).to(tl.float32)


@triton.jit
def _joined(seq_idx, start, t, length):
    """Whether token t of the row at `start` is in the sequence of the token before it.

    Whole rows ask too: Triton 3.6 pipelines a load wrongly if the loop only passes it on from variable to variable.
    """
    joined = t > 0
    if seq_idx is not None:
        real = joined & (t < length)
        joined = tl.load(seq_idx + start + t, real, 0) == tl.load(seq_idx + start + t - 1, real, 0)
    return joined


@triton.jit
def _forward(
    x, weight, bias, seq_idx, y, stride, length, C: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr
):  # fmt: skip
    """A program walks TOKENS tokens, with the last three in registers."""
    channels, first = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1) * TOKENS
    inside, start = channels < C, tl.program_id(2).to(tl.int64) * length
    w0, w1, w2, w3, b = _filter(weight, bias, channels, inside)
    x0, x1, x2 = (tl.zeros([CHANNELS], tl.float32),) * 3
    for t in tl.range(first - 3, first + TOKENS, num_stages=4):
        x3 = _token(x + start * stride + channels, stride, t, length, inside)
        kept = _joined(seq_idx, start, t, length).to(tl.float32)
        x0, x1, x2 = kept * x0, kept * x1, kept * x2
        total = b + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        tl.store(y + (start + t) * C + channels, total * tl.sigmoid(total), inside & (t >= first) & (t < length))
        x0, x1, x2 = x1, x2, x3


@tiled(
    {"CHANNELS": 256, "TOKENS": 8, "num_warps": 1},
    {"CHANNELS": 256, "TOKENS": 32, "num_warps": 1},
    {"CHANNELS": 256, "TOKENS": 64, "num_warps": 2},
)
def forward(x: Tensor, weight: Tensor, bias: Tensor, seq_idx: Tensor | None, **tile: int) -> Tensor:
    (batch, length, channels), y = x.shape, x.new_empty(x.shape)
    grid = triton.cdiv(channels, tile["CHANNELS"]), triton.cdiv(length, tile["TOKENS"]), batch
    _forward[grid](x, weight, bias, seq_idx, y, x.stride(1), length, channels, **tile)
    return y


@triton.jit
def _backward(
    grad_y, x, weight, bias, seq_idx, grad_x, sums, stride, length, C: tl.constexpr, CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """As `_forward`. The gradient of token t - 3 is complete once token t has been seen; d0 to d2 hold those so far."""
    channels, first = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1) * TOKENS
    inside, start = channels < C, tl.program_id(2).to(tl.int64) * length
    w0, w1, w2, w3, b = _filter(weight, bias, channels, inside)
    x0, x1, x2, d0, d1, d2, dw0, dw1, dw2, dw3, db = (tl.zeros([CHANNELS], tl.float32),) * 11
    seen = 0  # earlier tokens of this sequence
    for t in tl.range(first - 3, first + TOKENS + 3, num_stages=4):
        x3 = _token(x + start * stride + channels, stride, t, length, inside)
        g = _token(grad_y + start * C + channels, C, t, length, inside & (t >= first))
        joined = _joined(seq_idx, start, t, length)
        x0, x1, x2 = tl.where(joined, x0, 0), tl.where(joined, x1, 0), tl.where(joined, x2, 0)
        seen = tl.where(joined, seen + 1, 0)
        total = b + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        gate = tl.sigmoid(total)
        g *= gate * (1 + total * (1 - gate))
        if seq_idx is not None:
            g0, g1, g2 = tl.where(seen > 2, g, 0), tl.where(seen > 1, g, 0), tl.where(seen > 0, g, 0)
        else:
            g0, g1, g2 = g, g, g
        tl.store(grad_x + (start + t - 3) * C + channels, d0 + w0 * g0, inside & (t - 3 >= first) & (t - 3 < length))
        d0, d1, d2 = d1 + w1 * g1, d2 + w2 * g2, w3 * g
        g = tl.where(t < first + TOKENS, g, 0)
        dw0, dw1, dw2, dw3, db = dw0 + g * x0, dw1 + g * x1, dw2 + g * x2, dw3 + g * x3, db + g
        x0, x1, x2 = x1, x2, x3
    own = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 5 * C + channels
    tl.store(own, dw0, inside)
    tl.store(own + C, dw1, inside)
    tl.store(own + 2 * C, dw2, inside)
    tl.store(own + 3 * C, dw3, inside)
    tl.store(own + 4 * C, db, inside)


@tiled(
    {"CHANNELS": 128, "TOKENS": 128, "num_warps": 1},
    {"CHANNELS": 128, "TOKENS": 256, "num_warps": 1},
    {"CHANNELS": 256, "TOKENS": 128, "num_warps": 1},
)
def backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, seq_idx: Tensor | None, **tile: int
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, channels), grad_x = x.shape, x.new_empty(x.shape)
    grid = triton.cdiv(channels, tile["CHANNELS"]), triton.cdiv(length, tile["TOKENS"]), batch
    sums = x.new_empty(batch * grid[1], 5, channels, dtype=torch.float32)
    _backward[grid](grad_y, x, weight, bias, seq_idx, grad_x, sums, x.stride(1), length, channels, **tile)
    totals = sums.sum(0).to(weight.dtype)
    return grad_x, totals[:4].T, totals[4]


@triton.jit
def _step(state, x, weight, bias, y, stride, C: tl.constexpr, CHANNELS: tl.constexpr):
    channels, sequence = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1)
    inside, kept = channels < C, state + sequence * 3 * C + channels
    w0, w1, w2, w3, b = _filter(weight, bias, channels, inside)
    x0, x1 = tl.load(kept, inside).to(tl.float32), tl.load(kept + C, inside).to(tl.float32)
    x2 = tl.load(kept + 2 * C, inside).to(tl.float32)
    x3 = tl.load(x + sequence * stride + channels, inside).to(tl.float32)
    total = b + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
    tl.store(kept, x1, inside)
    tl.store(kept + C, x2, inside)
    tl.store(kept + 2 * C, x3, inside)
    tl.store(y + sequence * C + channels, total * tl.sigmoid(total), inside)


@tiled({"CHANNELS": 256, "num_warps": 2}, {"CHANNELS": 256, "num_warps": 4}, {"CHANNELS": 1024, "num_warps": 4})
def step(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor, **tile: int) -> Tensor:
    (batch, channels), y = x.shape, x.new_empty(x.shape)
    _step[triton.cdiv(channels, tile["CHANNELS"]), batch](state, x, weight, bias, y, x.stride(0), channels, **tile)
    return y
