"""How alike the tokens of a sequence are: two reductions of `X Xᵀ`, which gram.cuh computes in tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import bf16, f16, f32, i32
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, Dim, DType, Maybe, aligned

L = Dim("L", min=1, fuzz_max=3)
B = Dim("B", fuzz_max=2)
N = Dim("N", max=2**22, edges=(8, 64, 128, 256), fuzz_max=390)
D = Dim("D", min=1, max=2**29, edges=(8, 64), fuzz_max=400)
T = DType("T", bf16, f16, f32)
R = DType("R", f32, T)

ROWS, STEP = 128, 64  # a tile's rows, and the elements of each that one stage holds
LAYER_WARPS = 16
MOST_SWEEPS = 8
SHORTEST_OVERLAPPED = 1536  # with fewer tokens, three warps cannot prepare them as fast as the matmuls use them
SHORTEST_WIDE = 1536  # with shorter tokens the entropy loses more to a wide tile's exponentials than it saves in loads
LONGEST_SYMMETRIC = 8192  # the entropy's symmetric tiles take 12 bytes of scratch for every 64 logits

IS_F32 = T.among(f32)
IN_PLACE = ~IS_F32 & (D % 8 == 0) & aligned("x", 16)  # tensor cores can read x as it is


@dataclass(frozen=True, eq=False)
class _Matmul:
    """One way to run gram.cuh over `matrices` matrices, in tiles that are `width` wide.

    packed: it reads a padded or split copy of x. overlapped: spare warps prepare the later matrices as it runs.
    """

    name: str
    matrices: Size
    wgmma: bool
    packed: bool
    width: int = 128
    overlapped: bool = False

    @property
    def row_length(self) -> Size:
        return where(IS_F32, 2 * STEP * ceil_div(D, STEP), 8 * ceil_div(D, 8)) if self.packed else D

    @property
    def panels(self) -> Size:
        return ceil_div(N, self.width)

    @property
    def margins(self) -> int:
        """The bytes of one `Margins`."""
        return 4 * (self.width + ROWS // 2)

    @property
    def triangle(self) -> Size:
        """How many turns TriangleScheduler deals out: the tiles on or above the diagonals, with corners in pairs."""
        if self.width == ROWS:
            return self.matrices * (self.panels * (self.panels + 1) // 2)
        return self.matrices * (self.panels * self.panels + ceil_div(ceil_div(N, ROWS) // 2, 2))

    @property
    def head(self) -> Size:
        """How many matrices are prepared before the matmuls start: if overlapped, enough for two tiles a block."""
        if not self.overlapped:
            return self.matrices
        return minimum(self.matrices, ceil_div(2 * SM_COUNT * self.matrices, maximum(self.triangle, 1)))

    @property
    def lanes(self) -> int:
        """How many lanes prepare one token. The few spare warps of an overlapped matmul need more loads in flight."""
        return 8 if self.overlapped else 32

    def prepare(self) -> Kernel:
        return Kernel(
            "token_merging/similarity/prepare.cu.j2", grid=ceil_div(self.head * N, 128 // self.lanes), block=128
        )

    def kernel(self, template: str, items: Size, workspace: Size, **maps: TensorMap) -> Kernel:
        stage = 2 * STEP * (ROWS + self.width)
        source = "packed" if self.packed else "x"
        define: dict[str, Size | str] = {"WORKSPACE": workspace, "WGMMA": self.wgmma, "SOURCE": source}
        if not self.wgmma:
            return Kernel(template, grid=items, block=256, shared=2 * stage, define=define | {"STAGES": 2})
        rest = 2 * workspace + 1024
        stages = (SHARED_LIMIT - rest) // stage
        shape, strides = (self.matrices, N, self.row_length), (N * self.row_length, self.row_length)
        return Kernel(
            template,
            grid=minimum(items, SM_COUNT),
            block=384,
            shared=stages * stage + rest,
            min_blocks=1,
            define=define | {"STAGES": stages, "SOURCE": "x_map"},
            maps={"x_map": TensorMap(source, box=(1, ROWS, STEP), swizzle=128, shape=shape, strides=strides), **maps},
        )

    def variant(
        self,
        suffix: str,
        kernels: list[Kernel],
        scratch: dict[str, Tensor],
        define: dict[str, Size],
        when: Size = True,
        prefer: Size = True,
    ) -> Variant:
        if self.wgmma:
            when = (ARCH == 90) & (B * N > 0) & when
        if self.width > ROWS:
            prefer = (self.panels > 2) & (self.triangle >= 2 * SM_COUNT) & prefer
        if self.overlapped:
            when = (D * T.size % 16 == 0) & aligned("x", 16) & when
            prefer = (N >= SHORTEST_OVERLAPPED) & (self.matrices >= 4 * self.head) & prefer
            scratch = scratch | {"progress": Tensor(i32, self.matrices + 1)}
        if self.packed:
            scratch = scratch | {
                "packed": Tensor(f16, self.matrices, N, self.row_length),
                "multipliers": Tensor(f32, self.matrices, N),
            }
        layout = {"MATRICES": self.matrices, "ROW_LENGTH": self.row_length, "WIDTH": self.width}
        return Variant(
            self.name + suffix,
            kernels,
            when=when if self.packed else IN_PLACE & when,
            prefer=prefer,
            scratch=scratch,
            define={
                **layout,
                "PACKED": self.packed,
                "SPLIT": IS_F32,
                "OVERLAPPED": self.overlapped,
                "HEAD": self.head,
                "LANES": self.lanes,
                **define,
            },
        )


def _matmuls(matrices: Size) -> list[_Matmul]:
    return [
        _Matmul("wgmma_wide_overlapped", matrices, wgmma=True, packed=False, width=256, overlapped=True),
        _Matmul("wgmma_wide", matrices, wgmma=True, packed=False, width=256),
        _Matmul("wgmma", matrices, wgmma=True, packed=False),
        _Matmul("wgmma_packed_overlapped", matrices, wgmma=True, packed=True, overlapped=True),
        _Matmul("wgmma_packed", matrices, wgmma=True, packed=True),
        _Matmul("mma", matrices, wgmma=False, packed=False),
        _Matmul("portable", matrices, wgmma=False, packed=True),
    ]


def _entropy_variant(matmul: _Matmul, symmetric: bool) -> Variant:
    sweeps = ceil_div(N, ROWS) if symmetric else minimum(matmul.panels, MOST_SWEEPS)
    slots = 2 * ceil_div(N, ROWS) - 1 if symmetric else sweeps
    items = matmul.triangle if symmetric else matmul.matrices * ceil_div(N, ROWS) * sweeps
    busy = 2 * matmul.matrices * ceil_div(N, ROWS) * ceil_div(N, ROWS) > 3 * SM_COUNT  # or skipping tiles saves no time
    prefer = busy & (N <= LONGEST_SYMMETRIC) if symmetric else True
    kernels = [
        *([matmul.prepare()] if matmul.packed else []),
        matmul.kernel(
            "token_merging/similarity/entropy.cu.j2", items, workspace=16 * 1024 + where(IS_F32, matmul.margins, 0)
        ),
        Kernel(
            "token_merging/similarity/entropy_mean.cu.j2", grid=ceil_div(B * N, 32), block=(32, minimum(L, LAYER_WARPS))
        ),
    ]
    return matmul.variant(
        "_symmetric" if symmetric else "",
        kernels,
        scratch={"partials": Tensor(f32, matmul.matrices, maximum(slots, 0), 3, N)},
        define={"SYMMETRIC": symmetric, "SWEEPS": sweeps, "SLOTS": slots, "NORMS": False, "LAYER_WARPS": LAYER_WARPS},
        prefer=prefer if matmul.width == ROWS else (D >= SHORTEST_WIDE) & prefer,
    )


def _cosine_variant(matmul: _Matmul, tma_store: bool) -> Variant:
    maps = {"out_map": TensorMap("out", box=(1, 64, 128 // T.size), swizzle=128)} if tma_store else {}
    workspace = 64 * 64 * T.size + ceil_div(2 * matmul.margins, 1024) * 1024
    return matmul.variant(
        "_tma" if tma_store else "",
        [
            matmul.prepare(),
            matmul.kernel("token_merging/similarity/cosine.cu.j2", matmul.triangle, workspace, **maps),
        ],
        scratch={"norms": Tensor(f32, B, N)},
        define={"NORMS": True, "TMA_STORE": tma_store},
        when=(N * T.size % 16 == 0) & aligned("out", 16) if tma_store else True,
    )


def _log_softmax(x: np.ndarray, scale: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return ln P, and the tokens scaled so that their dot products are the logits up to sign, with a layer axis."""
    tokens = x.astype(np.float64).reshape((1, *x.shape) if x.ndim == 3 else x.shape)
    scale = x.shape[-1] ** -0.5 if scale is None else float(scale)
    logits = scale * (tokens @ tokens.swapaxes(-1, -2))
    logits -= logits.max(axis=-1, keepdims=True, initial=-np.inf)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True)), abs(scale) ** 0.5 * tokens


def _dot_error(x: np.ndarray) -> float:
    """A bound on a dot product's error, relative to `Σ |x_ik x_jk|`. Tensor cores truncate after every 16 terms."""
    return 2e-6 if x.dtype.itemsize == 4 else 5e-7 * (2 + x.shape[-1] / 16)


def _each_sequence(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, lengths: np.ndarray | None) -> Any:
    """`function` gives a number for each token. Apply it to each sequence's real tokens alone; padding gets 0."""
    if lengths is None:
        return function(x)
    results = np.zeros(x.shape[-3:-1])
    for sequence, real in enumerate(real_tokens(lengths, results.shape)):
        results[sequence, real] = function(x[..., sequence : sequence + 1, real, :])[0]
    return results


def _entropy(x: np.ndarray, scale: float | None) -> Any:
    log_p, _ = _log_softmax(x, scale)
    return -(np.exp(log_p) * log_p).sum(axis=-1).mean(axis=0)


def _entropy_bound(expected: np.ndarray, x: np.ndarray, scale: float | None, **others: Any) -> Any:
    return _each_sequence(lambda tokens: _entropy_error(tokens, scale), x, others["lengths"])


def _entropy_error(x: np.ndarray, scale: float | None) -> Any:
    """How far the logits' errors can move the entropy, whose slope along logit j is `-P_j (ln P_j + H)`."""
    log_p, tokens = _log_softmax(x, scale)
    entropy = -(np.exp(log_p) * log_p).sum(axis=-1, keepdims=True)
    error = _dot_error(x) * (np.abs(tokens) @ np.abs(tokens).swapaxes(-1, -2))
    drift = 2 * error.max(axis=-1, keepdims=True, initial=0)
    slope = np.exp(np.minimum(log_p + drift, 0)) * (np.abs(log_p + entropy) + drift)
    return np.minimum((slope * error).sum(axis=-1), np.log(max(x.shape[-2], 1))).mean(axis=0)


@op(
    inputs={
        "x": Tensor(T, Maybe(L), B, N, D, values=Values(scales=(0.01, 10.0))),
        "scale": Scalar(f32, optional=True, values=Values(-2, 2, scales=(0.01, 1.0))),
        "dtype": R,
        "lengths": optional_lengths(B, up_to=N),
    },
    outputs={"out": Tensor(R, B, N)},
    variants=[
        _entropy_variant(matmul, symmetric)
        for matmul in _matmuls(L * B)
        for symmetric in (True, False)
        if not matmul.overlapped or (matmul.packed and symmetric)
    ],
    requires=[(L * B * N < 2**31, "there must be fewer than 2**31 tokens in all")],
    compare=Within(atol=2e-6, rtol=2e-6, bound=_entropy_bound),
    flops=L * B * N * (N + 1) * D,
    example={"L": 4, "B": 8, "N": 2048, "D": 768},
)
def attention_entropy(
    x: np.ndarray, scale: float | None = None, *, dtype: Any = f32, lengths: np.ndarray | None = None
) -> Any:
    """Return the entropy of each token's attention, `[B, N]`, averaged over layers; no `N x N` array is stored.

    For each layer `P = softmax(scale * X Xᵀ)` by rows, and `H_i = -Σ_j P_ij ln P_ij`. `x` is `[L, B, N, D]`, or
    `[B, N, D]` for one layer. `scale` defaults to `D ** -0.5`. The result is f32, or has `x`'s dtype. `lengths` says
    how many leading tokens of each sequence are real; the others draw no attention, and get 0.
    """
    return _each_sequence(lambda tokens: _entropy(tokens, scale), x, lengths)


@op(
    inputs={"x": Tensor(T, B, N, D), "eps": Scalar(f32, min=0), "lengths": optional_lengths(B, up_to=N)},
    outputs={"out": Tensor(T, B, N, N)},
    variants=[
        _cosine_variant(matmul, tma_store)
        for matmul in _matmuls(B)
        for tma_store in ((True,) if matmul.overlapped else (True, False) if matmul.wgmma else (False,))
    ],
    requires=[(B * N < 2**31, "there must be fewer than 2**31 tokens in all")],
    compare=Within(bound=lambda expected, x, eps, lengths: 2 * _dot_error(x)),
    flops=B * N * (N + 1) * D,
    example={"B": 32, "N": 2048, "D": 768},
)
def cosine_similarity(x: np.ndarray, eps: float = 1e-8, *, lengths: np.ndarray | None = None) -> Any:
    """Return `x_i·x_j / (|x_i| |x_j| + eps)` for each pair of tokens in a sequence: `[B, N, N]`, exactly symmetric.

    For f32 the error is at most 1e-5, whatever the tokens' magnitudes. `lengths` says how many leading tokens of each
    sequence are real; the rows and columns of the others are 0.
    """
    tokens = x.astype(np.float64)
    norms = np.linalg.norm(tokens, axis=-1)
    cosines = tokens @ tokens.swapaxes(-1, -2) / (norms[:, :, None] * norms[:, None, :] + float(eps))
    real = real_tokens(lengths, norms.shape)
    return np.where(real[:, :, None] & real[:, None, :], cosines, 0)
