"""Tiles of `X Xᵀ` on tensor cores, as gram.cuh computes them for the entropy and the cosines."""

from dataclasses import dataclass

import numpy as np

from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import bf16, f16, f32, i32
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, Dim, DType, aligned

L = Dim("L", min=1, fuzz_max=3)
B = Dim("B", fuzz_max=2)
N = Dim("N", max=2**22, edges=(8, 64, 128, 256), fuzz_max=390)
D = Dim("D", min=1, max=2**29, edges=(8, 64), fuzz_max=400)
T = DType("T", bf16, f16, f32)
R = DType("R", f32, T)

ROWS, STEP = 128, 64  # a tile's rows, and the elements of each that one stage holds
SHORTEST_OVERLAPPED = 1536  # with fewer tokens, three warps cannot prepare them as fast as the matmuls use them

IS_F32 = T.among(f32)
IN_PLACE = ~IS_F32 & (D % 8 == 0) & aligned("x", 16)  # tensor cores can read x as it is


@dataclass(frozen=True, eq=False)
class Matmul:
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
    def worth_its_width(self) -> Size:
        """Whether there are enough wide tiles in the triangles to keep the GPU busy."""
        return (self.panels > 2) & (self.triangle >= 2 * SM_COUNT) if self.width > ROWS else True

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


def matmuls(matrices: Size) -> list[Matmul]:
    return [
        Matmul("wgmma_wide_overlapped", matrices, wgmma=True, packed=False, width=256, overlapped=True),
        Matmul("wgmma_wide", matrices, wgmma=True, packed=False, width=256),
        Matmul("wgmma", matrices, wgmma=True, packed=False),
        Matmul("wgmma_packed_overlapped", matrices, wgmma=True, packed=True, overlapped=True),
        Matmul("wgmma_packed", matrices, wgmma=True, packed=True),
        Matmul("mma", matrices, wgmma=False, packed=False),
        Matmul("portable", matrices, wgmma=False, packed=True),
    ]


def dot_error(x: np.ndarray) -> float:
    """A bound on a dot product's error, relative to `Σ |x_ik x_jk|`. Tensor cores truncate after every 16 terms."""
    return 2e-6 if x.dtype.itemsize == 4 else 5e-7 * (2 + x.shape[-1] / 16)


def log_attention(x: np.ndarray, scale: float | None) -> np.ndarray:
    """Return `ln P` for `P = softmax(scale * X Xᵀ)`, with a layer axis."""
    tokens = x.astype(np.float64).reshape((1, *x.shape) if x.ndim == 3 else x.shape)
    scale = x.shape[-1] ** -0.5 if scale is None else float(scale)
    logits = scale * (tokens @ tokens.swapaxes(-1, -2))
    logits -= logits.max(axis=-1, keepdims=True, initial=-np.inf)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def logit_error(x: np.ndarray, scale: float | None) -> np.ndarray:
    """A bound on the error of each of `log_attention`'s logits."""
    sizes = np.abs(x.astype(np.float64)).reshape((1, *x.shape) if x.ndim == 3 else x.shape)
    return (
        dot_error(x) * (x.shape[-1] ** -0.5 if scale is None else abs(float(scale))) * (sizes @ sizes.swapaxes(-1, -2))
    )
