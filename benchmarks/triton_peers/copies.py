import triton
import triton.language as tl
from torch import Tensor

from benchmarks.triton_peers import tiled


@triton.jit
def _transpose(source, target, M: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr):
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    start, inside = tl.program_id(2).to(tl.int64) * M * N, (rows < M) & (columns < N)
    tl.store(target + start + (rows * N + columns), tl.load(source + start + (columns * M + rows), inside), inside)


@tiled({"TILE": 64, "num_warps": 4}, {"TILE": 64, "num_warps": 8}, {"TILE": 128, "num_warps": 8})
def transposed(source: Tensor, **tile: int) -> Tensor:
    """A dense copy of a stack of matrices that lie column by column."""
    (count, m, n), target = source.shape, source.new_empty(source.shape)
    _transpose[triton.cdiv(n, tile["TILE"]), triton.cdiv(m, tile["TILE"]), count](source, target, m, n, **tile)
    return target
