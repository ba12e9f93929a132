"""The kernels and the accuracy of `attention_entropy`'s backward, which computes the logits again, tile by tile."""

from typing import Any

import numpy as np

from opspec.ops.padding import real_tokens
from opspec.ops.token_merging.gram import IS_F32, ROWS, STEP, B, D, L, Matmul, N, dot_error, log_attention, logit_error
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import f16, f32, u32
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import SM_COUNT, Param, given

MOMENTS = Tensor(f32, L * B, 3, N)  # the three fields of `Moments`, for each token's whole row of logits
CHUNK = Param("CHUNK", (256, 1024, 2048), default=2048)  # the tokens whose weights a strip stores at a time

_FOLDER = "token_merging/entropy_backward"
_THREADS, _WORKSPACE = 256, 4096
_DEFINE: dict[str, Size] = {"NORMS": False, "SYMMETRIC": False}
_SCRATCH = {"coefficients": Tensor(f32, 3, L * B, N), "scales": Tensor(f32, L * B, 2)}
_HALVES = where(IS_F32, 2, 1)
_COPY_TOKENS, _COPY_LENGTH = STEP * ceil_div(N, STEP), 8 * ceil_div(D, 8)


def _coefficients(shared_weights: bool) -> Kernel:
    define = {"THREADS": _THREADS, "SHARED_WEIGHTS": shared_weights}
    return Kernel(f"{_FOLDER}/coefficients.cu.j2", grid=L * B, block=_THREADS, define=define)


def _tokens_map(source: str, rows: Size, length: Size) -> TensorMap:
    return TensorMap(
        source, box=(1, STEP, 64), swizzle=128, shape=(L * B, rows, length), strides=(rows * length, length)
    )


def _strips(matmul: Matmul, copied: bool, when: Size = True) -> Variant:
    """`copied`: the second matmul reads a copy of x. It must if there is padding, where a weight of 0 leaves NaN."""
    matrices, width = matmul.matrices, matmul.width
    blocks = minimum(matrices * ceil_div(N, ROWS), SM_COUNT if matmul.wgmma else 2 * SM_COUNT)
    tokens = _tokens_map("copy", _COPY_TOKENS * _HALVES, _COPY_LENGTH) if copied else _tokens_map("x", N, D)
    copy = Kernel(
        f"{_FOLDER}/copy.cu.j2",
        grid=ceil_div(matrices * _COPY_TOKENS * (_COPY_LENGTH // 8), _THREADS),
        block=_THREADS,
        define={"THREADS": _THREADS, "COPY_TOKENS": _COPY_TOKENS, "COPY_LENGTH": _COPY_LENGTH},
    )
    kernels = [
        *([matmul.prepare()] if matmul.packed else []),
        _coefficients(shared_weights=False),
        *([copy] if copied else []),
        matmul.kernel(f"{_FOLDER}/strips.cu.j2", blocks, _WORKSPACE, tokens_map=tokens),
    ]
    sum_columns = width * ceil_div(D, width)
    scratch = {
        **_SCRATCH,
        "weights": Tensor(f16, blocks, ROWS, minimum(width * matmul.panels, CHUNK) * _HALVES),
        "sums": Tensor(f32, where(N > CHUNK, blocks, 0), sum_columns, ROWS),
        **({"copy": Tensor(f16, matrices, _COPY_TOKENS * _HALVES, _COPY_LENGTH)} if copied else {}),
    }
    return matmul.variant("", kernels, scratch, define={**_DEFINE, "SUM_COLUMNS": sum_columns}, when=when)


def _symmetric() -> Variant:
    """Its scratch holds whole matrices of weights, so it is for sequences that one chunk of a strip would cover."""
    matmul, strips = Matmul("symmetric", L * B, wgmma=True, packed=False, width=256), ceil_div(N, ROWS)
    tasks = matmul.panels * matmul.panels + strips // 2 + strips * ceil_div(D, matmul.width)  # of each matrix
    lag = minimum(ceil_div(5 * SM_COUNT // 2, maximum(tasks, 1)), L * B)  # far enough that a task seldom waits
    ring = minimum(2 * lag + 1, L * B)
    main = matmul.kernel(f"{_FOLDER}/symmetric.cu.j2", L * B * tasks, _WORKSPACE, tokens_map=_tokens_map("x", N, D))
    scratch = {
        **_SCRATCH,
        "weights": Tensor(f16, ring, strips * ROWS, matmul.width * matmul.panels),
        "finished": Tensor(u32, 2, L * B),
        "tickets": Tensor(u32, 1),
    }
    define = {**_DEFINE, "LAG": lag, "RING": ring}
    when = ~given("lengths") & (CHUNK.default >= N) & (L * B * tasks < 2**31)
    return matmul.variant("", [_coefficients(shared_weights=True), main], scratch, define, when)


def _sequence_error(x: np.ndarray, scale: float | None, grad_out: np.ndarray) -> np.ndarray:
    """The gradient is `(A + Aᵀ) X`, where `A_ij = -scale grad_i P_ij (ln P_ij + H_i) / L`. Bound the errors of `A`."""
    log_p, error = log_attention(x, scale), logit_error(x, scale)
    unmatched = np.zeros(())
    if x.dtype.itemsize == 4:  # weights.cuh takes a logit within `reach` of the top one for it
        tokens = x.astype(np.float64)
        logits = tokens @ tokens.swapaxes(-1, -2) * (x.shape[-1] ** -0.5 if scale is None else float(scale))
        reach = 2 * dot_error(x) * np.abs(logits.max(axis=-1, keepdims=True))
        unmatched = np.where(2 * error > 1.001 * reach, 2 * error, 0)
        error = error + reach * (log_p.max(axis=-1, keepdims=True) - log_p <= 2 * reach)
    surprise = np.abs(log_p - (np.exp(log_p) * log_p).sum(axis=-1, keepdims=True))
    drift = 2 * error.max(axis=-1, keepdims=True)
    p, surprise = np.exp(np.minimum(log_p + drift, 0)), surprise + drift

    def of_others(terms: np.ndarray) -> np.ndarray:
        return np.asarray(terms.sum(axis=-1, keepdims=True) - terms)

    # Only differences between logits matter, so one that has all of the attention moves nothing.
    shift = error * np.minimum(of_others(p), 1) + of_others(p * error) + unmatched
    moved = p * (shift * (1 + surprise) + (p * shift * surprise).sum(axis=-1, keepdims=True))
    # The weights are rounded to the operands' dtype, or to two halves; tensor cores truncate as they add.
    rounding = 2.0 ** -{"bfloat16": 8, "float16": 11}.get(x.dtype.name, 19) + 2.0**-24 * x.shape[-2] / 16
    below_top = log_p.max(axis=-1, keepdims=True) - log_p
    moved += p * (
        rounding * np.minimum(surprise, 2 * below_top + 23)
        + 2.0**-20 * (below_top + (p * below_top).sum(axis=-1, keepdims=True))
    )

    factor = (x.shape[-1] ** -0.5 if scale is None else abs(float(scale))) / len(log_p)
    slopes = factor * np.abs(grad_out.astype(np.float64))[..., None]
    moved = slopes * moved + 2.0**-32 * slopes.max()  # where f16's subnormals end
    sizes = np.abs(x.astype(np.float64))
    return np.asarray((moved + moved.swapaxes(-1, -2)) @ (sizes + 2.0**-19 * sizes.max()))


def gradient_error(expected: np.ndarray, x: np.ndarray, scale: float | None, **others: Any) -> np.ndarray:
    errors = np.zeros(expected.shape)
    for sequence, real in enumerate(real_tokens(others["lengths"], x.shape[-3:-1])):
        if real.any():
            part = slice(sequence, sequence + 1)
            errors[:, part, real] = _sequence_error(x[..., part, real, :], scale, others["grad_out"][part, real])
    return errors


BACKWARD_VARIANTS = [
    _symmetric(),
    _strips(Matmul("wgmma", L * B, wgmma=True, packed=False, width=256), copied=False, when=~given("lengths")),
    _strips(Matmul("wgmma_copied", L * B, wgmma=True, packed=False, width=256), copied=True),
    _strips(Matmul("wgmma_packed", L * B, wgmma=True, packed=True), copied=True),
    _strips(Matmul("portable", L * B, wgmma=False, packed=True), copied=True),
]
