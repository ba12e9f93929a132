import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _multiplier(amax):
    return tl.where(amax == 0, 1.0, tl.div_rn(448.0, amax))


@triton.jit
def _block_quant(x, q, scale, M: tl.constexpr, K: tl.constexpr, TRANSPOSE: tl.constexpr):
    """A program takes one block."""
    j, i, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, columns = i * 128 + tl.arange(0, 128)[:, None], j * 128 + tl.arange(0, 128)[None, :]
    inside = (rows < M) & (columns < K)
    block = tl.load(x + matrix * M * K + (rows * K + columns), inside, 0.0).to(tl.float32)
    s = _multiplier(tl.max(tl.abs(block)))
    if TRANSPOSE:
        places, place = columns * M + rows, j * tl.cdiv(M, 128) + i
    else:
        places, place = rows * K + columns, i * tl.cdiv(K, 128) + j
    tl.store(q + matrix * M * K + places, (block * s).to(tl.float8e4nv), inside)
    tl.store(scale + matrix * tl.cdiv(M, 128) * tl.cdiv(K, 128) + place, 1 / s)


@tiled({"num_warps": 4}, {"num_warps": 8}, {"num_warps": 16})
def block_quant(x: Tensor, transpose: bool, **tile: int) -> tuple[Tensor, Tensor]:
    count, m, k = x.shape
    rows, columns = (k, m) if transpose else (m, k)
    q = x.new_empty(count * rows, columns, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(count * triton.cdiv(rows, 128), triton.cdiv(columns, 128), dtype=torch.float32)
    _block_quant[triton.cdiv(k, 128), triton.cdiv(m, 128), count](x, q, scale, m, k, transpose, **tile)
    return q, scale


@triton.jit
def _group_places(first, M, K: tl.constexpr, GROUPS: tl.constexpr):
    """For GROUPS groups in memory's order: each one's row and place in it, its columns, and which of them exist."""
    groups = first * GROUPS + tl.arange(0, GROUPS)
    rows, places = groups // tl.cdiv(K, 128), groups % tl.cdiv(K, 128)
    columns = places[:, None] * 128 + tl.arange(0, 128)[None, :]
    return rows.to(tl.int64), places, columns, (rows < M)[:, None] & (columns < K)


@triton.jit
def _group_quant(x, q, scale, row_stride, group_stride, M, K: tl.constexpr, SWIGLU: tl.constexpr, GROUPS: tl.constexpr):
    rows, places, columns, inside = _group_places(tl.program_id(0), M, K, GROUPS)
    if SWIGLU:
        gate = tl.load(x + rows[:, None] * (2 * K) + columns, inside, 0.0).to(tl.float32)
        up = tl.load(x + rows[:, None] * (2 * K) + K + columns, inside, 0.0).to(tl.float32)
        values = gate * tl.sigmoid(gate) * up
    else:
        values = tl.load(x + rows[:, None] * K + columns, inside, 0.0).to(tl.float32)
    s = _multiplier(tl.max(tl.abs(values), 1))
    tl.store(q + rows[:, None] * K + columns, (values * s[:, None]).to(tl.float8e4nv), inside)
    tl.store(scale + rows * row_stride + places * group_stride, 1 / s, rows < M)


@tiled({"GROUPS": 8, "num_warps": 2}, {"GROUPS": 16, "num_warps": 4}, {"GROUPS": 32, "num_warps": 4})
def group_quant(x: Tensor, swiglu: bool, column_major_scales: bool = False, **tile: int) -> tuple[Tensor, Tensor]:
    m, k = len(x), x.shape[1] // (1 + swiglu)
    q, groups = x.new_empty(m, k, dtype=torch.float8_e4m3fn), triton.cdiv(k, 128)
    strides = (1, 4 * triton.cdiv(m, 4)) if column_major_scales else (groups, 1)
    scale = x.new_empty_strided((m, groups), strides, dtype=torch.float32)
    _group_quant[(triton.cdiv(m * groups, tile["GROUPS"]),)](x, q, scale, *strides, m, k, swiglu, **tile)
    return q, scale


@triton.jit
def _dequant(q, scale, out, M: tl.constexpr, K: tl.constexpr, SCALED_ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """SCALED_ROWS rows share their scales: 128 for blocks, and 1 for groups."""
    rows, places, columns, inside = _group_places(tl.program_id(0), M, K, GROUPS)
    matrix = tl.program_id(1).to(tl.int64)
    scales = scale + (matrix * tl.cdiv(M, SCALED_ROWS) + rows // SCALED_ROWS) * tl.cdiv(K, 128) + places
    offsets = (matrix * M + rows[:, None]) * K + columns
    tl.store(out + offsets, tl.load(q + offsets, inside).to(tl.float32) * tl.load(scales, rows < M)[:, None], inside)


@tiled({"GROUPS": 8, "num_warps": 4}, {"GROUPS": 16, "num_warps": 4}, {"GROUPS": 32, "num_warps": 4})
def dequant(q: Tensor, scale: Tensor, scaled_rows: int, **tile: int) -> Tensor:
    (m, k), out = q.shape[-2:], torch.empty_like(q, dtype=torch.bfloat16)
    grid = triton.cdiv(m * triton.cdiv(k, 128), tile["GROUPS"]), q.numel() // (m * k)
    _dequant[grid](q, scale, out, m, k, scaled_rows, **tile)
    return out
