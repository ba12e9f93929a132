"""FP8 activations: e4m3 codes with one f32 scale for each 1 x 128 group of a row, as in DeepSeek-V3."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.fp8.scaling import ANY_MAGNITUDE, BLOCK, multiplier
from opspec.spec.accuracy import Exact, Within
from opspec.spec.arguments import Argument, Flag, Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, where
from opspec.spec.formats import bf16, e4m3, f16, f32
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Axes, Dim, DType, Param, aligned, given

ROWS = Axes("ROWS", edges=(4,), fuzz_max=40)
K = Dim("K", edges=(16, BLOCK), fuzz_max=700)
TWICE_K = Dim("TWICE_K", multiple_of=2, edges=(32, 2 * BLOCK), fuzz_max=1400)
T = DType("T", bf16, f16, f32)
WIDTH = 8  # the elements that a thread takes of a group

_OPTIONS: dict[str, Argument] = {"pow2": Flag(), "eps": Scalar(f32, min=0), "column_major_scales": Flag()}


def _variants(template: str, columns: Size, *arrays: str, threads: int, items: int) -> list[Variant]:
    """`threads` and `items`, the groups that a thread has a part in, are the defaults: the fastest on an H100."""
    block, groups = Param("BLOCK_DIM", (128, 256, 512), default=threads), Param("ITEMS", (1, 2, 4), default=items)
    grid = ceil_div(ROWS * ceil_div(columns, BLOCK), block * WIDTH // BLOCK * groups)
    kernels = [Kernel(template, grid=grid, block=block, define={"COLUMNS": columns, "WIDTH": WIDTH})]
    whole_vectors = columns % WIDTH == 0
    for array in arrays:
        whole_vectors &= aligned(array, 16)
    return [
        Variant("vectorised", kernels, when=whole_vectors, define={"ALIGNED": True}),
        Variant("portable", kernels, define={"ALIGNED": False}),
    ]


def _results(columns: Size) -> dict[str, Tensor]:
    groups, by_column = ceil_div(columns, BLOCK), given("column_major_scales")
    strides = (where(by_column, 1, groups), where(by_column, 4 * ceil_div(ROWS, 4), 1))
    return {"q": Tensor(e4m3, ROWS, columns), "scale": Tensor(f32, ROWS, groups, strides=strides)}


def _limit(columns: Size) -> list[tuple[Size, str]]:
    return [(ROWS * ceil_div(columns, BLOCK) < 2**31, "there must be fewer than 2**31 groups in all")]


def _group_amax(magnitudes: np.ndarray, eps: float) -> np.ndarray:
    starts = np.arange(0, magnitudes.shape[-1], BLOCK)
    return np.fmax(np.fmax.reduceat(magnitudes, starts, axis=-1), np.float32(eps))


def _per_element(scale: np.ndarray, columns: int) -> np.ndarray:
    return scale.repeat(BLOCK, axis=-1)[..., :columns]


def _quantise(values: np.ndarray, dtype: np.dtype, pow2: bool, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes before they are rounded, and the scales."""
    s = multiplier(_group_amax(np.abs(values), eps), dtype, pow2)
    return np.clip(values * _per_element(s, values.shape[-1]), -e4m3.max, e4m3.max), 1 / s


@op(
    inputs={"x": Tensor(T, ROWS, K, values=ANY_MAGNITUDE), **_OPTIONS},
    outputs=_results(K),
    variants=_variants("fp8/group_quant.cu.j2", K, "x", "q", threads=512, items=2),
    requires=_limit(K),
    compare=Exact(),
    example={"ROWS": 16384, "K": 7168},
)
def group_quant(
    x: np.ndarray, *, pow2: bool = False, eps: float = 0.0, column_major_scales: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Quantise `[..., K]`; return e4m3 `[..., K]` and a scale for each 128 columns, `[..., ceil(K / 128)]`.

    The rule is `fused_stack_quant`'s. With `column_major_scales` the scales have the strides that DeepGEMM reads: 1
    between rows, and the number of rows, rounded up to a multiple of 4, between columns.
    """
    return _quantise(x.astype(np.float32), x.dtype, pow2, eps)


def _swiglu(x: np.ndarray, prob: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the values in f32, and how far each may be off.

    The exponential's argument is rounded, which costs more the larger it is, and any step may be subnormal.
    """
    gate, up = np.split(x.astype(np.float32), 2, axis=-1)
    weight = np.float32(1) if prob is None else prob.astype(np.float32)[..., None]
    small = np.exp(-np.abs(gate))
    values = gate * (np.where(gate < 0, small, 1) / (1 + small)) * up * weight
    steps = np.clip(-gate.astype(np.float64), 0, 104)
    subnormal = 2.0**-148 * ((1 + (1 + steps) * np.abs(up)) * np.abs(weight) + 1) * (values != 0)
    subnormal += 2.0**-148 * steps * np.abs(up) * np.abs(weight) * (steps > 100)
    return values, np.nan_to_num(2.0**-23 * (8 + steps) * np.abs(values) + subnormal, posinf=0)


def _possible_multipliers(
    x: np.ndarray, prob: np.ndarray | None, pow2: bool, eps: float, **_: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`_swiglu`, and the values of `s` that its errors allow: at both ends, and on each side of where `s` overflows."""
    values, error = _swiglu(x, prob)
    least, most = (_group_amax(np.maximum(np.abs(values) + sign * error, 0), eps) for sign in (-1, 1))
    amax = [np.clip(value, least, most) for value in (0, 2.0**-149, e4m3.max / f32.max * (1 + 2.0**-23), np.inf)]
    return values, error, multiplier(np.array(amax, np.float32), x.dtype, pow2)


@np.errstate(all="ignore")
def _code_error(expected: np.ndarray, **arguments: Any) -> np.ndarray:
    values, error, s = _possible_multipliers(**arguments)
    ends = [(values + sign * error) * _per_element(s, values.shape[-1]) for sign in (-1, 1)]
    return np.nan_to_num(np.abs(np.clip(ends, -e4m3.max, e4m3.max) - expected)).max(axis=(0, 1))


@np.errstate(all="ignore")
def _scale_error(expected: np.ndarray, **arguments: Any) -> np.ndarray:
    return np.nan_to_num(np.abs(1 / _possible_multipliers(**arguments)[2] - expected)).max(axis=0)


@op(
    inputs={
        "x": Tensor(T, ROWS, TWICE_K, values=Values(special=True)),
        "prob": Tensor(f32, ROWS, optional=True, values=Values(0, 1)),
        **_OPTIONS,
    },
    outputs=_results(TWICE_K // 2),
    variants=_variants("fp8/swiglu_quant.cu.j2", TWICE_K // 2, "x", "q", threads=256, items=1),
    requires=_limit(TWICE_K // 2),
    compare={"q": Within(bound=_code_error), "scale": Within(bound=_scale_error)},
    example={"ROWS": 16384, "TWICE_K": 14336},
)
def swiglu_quant(
    x: np.ndarray,
    prob: np.ndarray | None = None,
    *,
    pow2: bool = False,
    eps: float = 0.0,
    column_major_scales: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """As `group_quant`, of `silu(x[..., :K]) * x[..., K:]` for `x` of `[..., 2K]`, times each row's `prob` if given.

    Those values stay in f32 until they are rounded to e4m3.
    """
    return _quantise(_swiglu(x, prob)[0], x.dtype, pow2, eps)


@op(
    inputs={
        "q": Tensor(e4m3, ROWS, K, values=Values(special=True)),
        "scale": Tensor(f32, ROWS, ceil_div(K, BLOCK), values=ANY_MAGNITUDE),
        "dtype": T,
    },
    outputs={"out": Tensor(T, ROWS, K)},
    variants=_variants("fp8/group_dequant.cu.j2", K, "q", "out", threads=512, items=2),
    requires=_limit(K),
    compare=Exact(),
    example={"ROWS": 16384, "K": 7168},
)
def group_dequant(q: np.ndarray, scale: np.ndarray, *, dtype: Any = bf16) -> np.ndarray:
    """Multiply each element of `q` by its 1 x 128 group's scale in f32, and round to `dtype`."""
    return q.astype(np.float32) * _per_element(scale, q.shape[-1])
