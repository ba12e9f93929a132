"""RMSNorm of `x * silu(z)`, by groups of channels. `z` may be a slice of a wider array's channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _forward(x, z, weight, y, z_stride, eps, C: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """A program takes one group of one row."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE + tl.arange(0, PADDED)
    inside = tl.arange(0, PADDED) < SIZE
    gate = tl.load(z + row * z_stride + channels, inside, 0.0).to(tl.float32)
    v = tl.load(x + row * C + channels, inside, 0.0).to(tl.float32) * gate * tl.sigmoid(gate)
    scale = tl.rsqrt(tl.sum(v * v) / SIZE + eps)
    tl.store(y + row * C + channels, v * scale * tl.load(weight + channels, inside).to(tl.float32), inside)


@tiled({"num_warps": 4}, {"num_warps": 8}, {"num_warps": 16})
def forward(x: Tensor, z: Tensor, weight: Tensor, size: int, eps: float, **tile: int) -> Tensor:
    (rows, channels), y, padded = x.shape, torch.empty_like(x), triton.next_power_of_2(size)
    _forward[rows, channels // size](x, z, weight, y, z.stride(0), eps, channels, size, padded, **tile)
    return y


@triton.jit
def _backward(
    grad_y, x, z, weight, grad_x, grad_z, sums, z_stride, eps, rows, C: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
):  # fmt: skip
    """A program takes one group of many rows, and sums their gradients of the weight."""
    inside, channels = tl.arange(0, PADDED) < SIZE, tl.program_id(1) * SIZE + tl.arange(0, PADDED)
    w, grad_w = tl.load(weight + channels, inside, 0.0).to(tl.float32), tl.zeros([PADDED], tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3):
        start = tl.cast(row, tl.int64)
        values = tl.load(x + start * C + channels, inside, 0.0).to(tl.float32)
        gate = tl.load(z + start * z_stride + channels, inside, 0.0).to(tl.float32)
        g = tl.load(grad_y + start * C + channels, inside, 0.0).to(tl.float32)
        opened = tl.sigmoid(gate)
        v = values * gate * opened
        scale = tl.rsqrt(tl.sum(v * v) / SIZE + eps)
        grad_w += g * v * scale
        grad_v = scale * (g * w - v * (scale * scale * tl.sum(g * w * v) / SIZE))
        tl.store(grad_x + start * C + channels, grad_v * gate * opened, inside)
        tl.store(grad_z + start * C + channels, grad_v * values * opened * (1 + gate * (1 - opened)), inside)
    tl.store(sums + tl.program_id(0) * C + channels, grad_w, inside)


@tiled({"per_sm": 1, "per_thread": 8}, {"per_sm": 1, "per_thread": 16}, {"per_sm": 2, "per_thread": 8})
def backward(
    grad_y: Tensor, x: Tensor, z: Tensor, weight: Tensor, size: int, eps: float, per_sm: int, per_thread: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each SM gets `per_sm` programs of each group, and each thread `per_thread` channels."""
    (rows, channels), padded = x.shape, triton.next_power_of_2(size)
    programs = min(rows, per_sm * torch.cuda.get_device_properties(x.device).multi_processor_count)
    grad_x, grad_z = torch.empty_like(x), torch.empty_like(x)
    sums, warps = x.new_empty(programs, channels, dtype=torch.float32), max(1, padded // (32 * per_thread))
    _backward[programs, channels // size](
        grad_y, x, z, weight, grad_x, grad_z, sums, z.stride(0), eps, rows, channels, size, padded, num_warps=warps
    )
    return grad_x, grad_z, sums.sum(0).to(weight.dtype)
