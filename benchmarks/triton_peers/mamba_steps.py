"""The recurrence, one token at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _softplus(x):
    return tl.where(x < 20, tl.log(1 + tl.exp(x)), x)


@triton.jit
def _channels(u, dt, A, B, C, D, state, y, length, CHANNELS: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr):
    """A program keeps the state of ROWS channels in registers, and walks the sequence."""
    channels, sequence = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    inside, n = channels < CHANNELS, tl.arange(0, N)
    states = state + (sequence * CHANNELS + channels[:, None]) * N + n[None, :]
    h, rates, skips = tl.load(states, inside[:, None]), tl.load(A + channels, inside), tl.load(D + channels, inside)
    for t in tl.range(length, num_stages=4):
        token = sequence * length + t
        x = tl.load(u + token * CHANNELS + channels, inside).to(tl.float32)
        step = _softplus(tl.load(dt + token * CHANNELS + channels, inside).to(tl.float32))
        b, c = tl.load(B + token * N + n).to(tl.float32), tl.load(C + token * N + n).to(tl.float32)
        h = tl.exp(step * rates)[:, None] * h + (step * x)[:, None] * b[None, :]
        tl.store(y + token * CHANNELS + channels, tl.sum(h * c[None, :], 1) + skips * x, inside)
    tl.store(states, h, inside[:, None])


def _selective(u: Tensor, *others: Tensor, values: int, **tile: int) -> Tensor:
    """It takes the arguments of `selective_scan` or of `selective_step`. A program has so many `values` of state."""
    (batch, channels, n), y = others[-1].shape, torch.empty_like(u)
    length, rows = u.numel() // (batch * channels), values // n
    _channels[triton.cdiv(channels, rows), batch](u, *others, y, length, channels, n, rows, **tile)
    return y


selective_scan = tiled(
    {"values": 256, "num_warps": 1}, {"values": 512, "num_warps": 1}, {"values": 1024, "num_warps": 2}
)(_selective)
selective_step = tiled(
    {"values": 512, "num_warps": 4}, {"values": 1024, "num_warps": 4}, {"values": 4096, "num_warps": 8}
)(_selective)


@triton.jit
def _heads(
    state, x, dt, A, B, C, D, dt_bias, y, H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, G: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of one head's state."""
    rows, head, sequence = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2).to(tl.int64)
    inside, channels, n = rows < P, (sequence * H + head) * P + rows, tl.arange(0, N)
    states, group = state + channels[:, None] * N + n[None, :], (sequence * G + head // (H // G)) * N + n
    h, values = tl.load(states, inside[:, None]).to(tl.float32), tl.load(x + channels, inside).to(tl.float32)
    b, c = tl.load(B + group).to(tl.float32), tl.load(C + group).to(tl.float32)
    step = _softplus(tl.load(dt + sequence * H + head).to(tl.float32) + tl.load(dt_bias + head))
    skipped = tl.load(D + head) * values
    h = tl.exp(step * tl.load(A + head)) * h + (step * values)[:, None] * b[None, :]
    tl.store(states, h, inside[:, None])
    tl.store(y + channels, tl.sum(h * c[None, :], 1) + skipped, inside)


@tiled({"ROWS": 8, "num_warps": 2}, {"ROWS": 16, "num_warps": 2}, {"ROWS": 32, "num_warps": 4}, {"ROWS": 64})
def ssd_step(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *others: Tensor, **tile: int) -> Tensor:
    """`others` are C, D and dt_bias."""
    (batch, heads, p, n), y = state.shape, torch.empty_like(x)
    grid = triton.cdiv(p, tile["ROWS"]), heads, batch
    _heads[grid](state, x, dt, A, B, *others, y, heads, p, n, B.shape[1], **tile)
    return y
