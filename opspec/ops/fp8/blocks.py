"""Block FP8 quantisation: e4m3 codes with one f32 scale for each 128 x 128 block, as in DeepSeek-V3's weights."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.fp8.scaling import ANY_MAGNITUDE, BLOCK, multiplier
from opspec.spec.accuracy import Exact
from opspec.spec.arguments import Argument, Flag, Scalar, Tensor, TensorList
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, where
from opspec.spec.formats import Format, bf16, e4m3, f16, f32
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SM_COUNT, Axes, Dim, DType, Maybe, Param, aligned, given

N = Dim("N", min=1, fuzz_max=3)
M = Dim("M", edges=(16, 128), fuzz_max=260)
K = Dim("K", edges=(16, 128), fuzz_max=260)
BATCH = Axes("BATCH", fuzz_max=3)
T = DType("T", bf16, f16, f32)
BLOCK_DIM = Param("BLOCK_DIM", (128, 256, 512), default=256)

ROW_BLOCKS, COLUMN_BLOCKS = ceil_div(M, BLOCK), ceil_div(K, BLOCK)

_QUANT_INPUTS: dict[str, Argument] = {
    "xs": TensorList(T, N, M, K, values=ANY_MAGNITUDE),
    "pow2": Flag(),
    "eps": Scalar(f32, min=0),
    "keep_stack": Flag(),
}


def _stack(dtype: Format, rows: Size, columns: Size) -> Tensor:
    """N matrices: `[N, rows, columns]` with `keep_stack`, or else `[N * rows, columns]`. The memory is the same."""
    kept = given("keep_stack")
    return Tensor(dtype, Maybe(N, when=kept), where(kept, rows, N * rows), columns)


def _variants(template: str, grid: tuple[Size, ...], whole_vectors: Size) -> list[Variant]:
    kernels = [Kernel(template, grid=grid, block=BLOCK_DIM)]
    return [
        Variant("vectorised", kernels, when=whole_vectors, define={"ALIGNED": True}),
        Variant("portable", kernels, define={"ALIGNED": False}),
    ]


def _dequant_variants() -> list[Variant]:
    blocks, threads = BATCH * ROW_BLOCKS * COLUMN_BLOCKS, Param("BLOCK_DIM", BLOCK_DIM.values, default=512)
    whole_vectors = (K % 8 == 0) & aligned("q", 8) & aligned("out", 16)

    def variant(name: str, vectors: bool, spread: bool, when: Size = True, prefer: Size = True) -> Variant:
        grid = (blocks, BLOCK * BLOCK // 8 // threads if spread else 1)
        kernel = Kernel("fp8/dequant.cu.j2", grid=grid, block=threads)
        return Variant(name, [kernel], when=when, prefer=prefer, define={"ALIGNED": vectors, "SPREAD": spread})

    return [
        variant("few", True, True, whole_vectors, prefer=2 * blocks <= SM_COUNT),
        variant("vectorised", True, False, whole_vectors),
        variant("portable", False, False),
    ]


def _per_element(scale: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return scale.repeat(BLOCK, axis=-2).repeat(BLOCK, axis=-1)[..., : shape[-2], : shape[-1]]


def _quantise(xs: np.ndarray, pow2: bool, eps: float, keep_stack: bool) -> tuple[np.ndarray, np.ndarray]:
    count, rows, columns = xs.shape
    m, k = -(-rows // BLOCK), -(-columns // BLOCK)
    x = xs.astype(np.float32)
    padded = np.pad(np.abs(x), ((0, 0), (0, m * BLOCK - rows), (0, k * BLOCK - columns)))
    blocks = np.where(np.isnan(padded), 0, padded).reshape(count, m, BLOCK, k, BLOCK)
    s = multiplier(blocks.max(axis=(2, 4), initial=abs(eps)), xs.dtype, pow2)
    q, scale = e4m3.round(x * _per_element(s, x.shape)), 1 / s
    return (q, scale) if keep_stack else (q.reshape(count * rows, columns), scale.reshape(count * m, k))


@op(
    inputs=_QUANT_INPUTS,
    outputs={"q": _stack(e4m3, M, K), "scale": _stack(f32, ROW_BLOCKS, COLUMN_BLOCKS)},
    variants=_variants(
        "fp8/stack.cu.j2", (ROW_BLOCKS * COLUMN_BLOCKS, N), (K % 8 == 0) & aligned("xs", 16) & aligned("q", 8)
    ),
    compare=Exact(),
    example={"N": 8, "M": 7168, "K": 4096},
)
def fused_stack_quant(
    xs: Any, *, pow2: bool = False, eps: float = 0.0, keep_stack: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Stack the matrices `xs` and quantise them; return e4m3 `[N*M, K]` and each 128 x 128 block's scale.

    For each block, `s = 448 / max(eps, largest |x|)` ignoring NaN, `q = x * s` rounded to e4m3, and `scale = 1 / s`.
    `s` is 1 for a block of zeros, and the largest value of the input's dtype if the quotient overflows. With `pow2` it
    is rounded down to a power of two. Blocks start anew in each matrix.

    With `keep_stack` both results have a first axis of `N`. Pass that form to `block_dequant`.
    """
    return _quantise(xs, pow2, eps, keep_stack)


@op(
    inputs=_QUANT_INPUTS,
    outputs={"q": _stack(e4m3, K, M), "scale": _stack(f32, COLUMN_BLOCKS, ROW_BLOCKS)},
    variants=_variants(
        "fp8/transpose.cu.j2",
        (ROW_BLOCKS * COLUMN_BLOCKS, N),
        (K % 8 == 0) & (M % 16 == 0) & aligned("xs", 16) & aligned("q", 16),
    ),
    compare=Exact(),
    example={"N": 8, "M": 7168, "K": 4096},
)
def fused_stack_transpose_quant(
    xs: Any, *, pow2: bool = False, eps: float = 0.0, keep_stack: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """As `fused_stack_quant`, with each matrix transposed first: `q` is `[N*K, M]`, or `[N, K, M]`."""
    return _quantise(xs.transpose(0, 2, 1), pow2, eps, keep_stack)


@op(
    inputs={
        "q": Tensor(e4m3, BATCH, M, K, values=Values(special=True)),
        "scale": Tensor(f32, BATCH, ROW_BLOCKS, COLUMN_BLOCKS, values=ANY_MAGNITUDE),
        "dtype": T,
    },
    outputs={"out": Tensor(T, BATCH, M, K)},
    variants=_dequant_variants(),
    compare=Exact(),
    example={"BATCH": 8, "M": 7168, "K": 4096},
)
def block_dequant(q: np.ndarray, scale: np.ndarray, *, dtype: Any = bf16) -> np.ndarray:
    """Multiply each element of `q` by its 128 x 128 block's scale in f32, and round to `dtype`."""
    return q.astype(np.float32) * _per_element(scale, q.shape)
