"""Search an array for NaN and infinity on the device, so that only one word comes back."""

import numpy as np

from opspec.operation import op
from opspec.ops.kv_quality.kernels import BATCH, THREADS, D, F, G
from opspec.ops.padding import LENGTH, real_tokens
from opspec.spec.arguments import Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.expr import Size, ceil_div, maximum, minimum
from opspec.spec.formats import u32
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import SM_COUNT, Axes, Dim

NAN_FOUND, INFINITY_FOUND = 1, 2

ELEMENTS = Axes("BATCH", edges=(THREADS,), fuzz_max=5000)
T = Dim("T", fuzz_max=40)


def _kernels(name: str, *grid: Size) -> list[Kernel]:
    return [Kernel(f"kv_quality/{name}.cu.j2", grid=grid, block=THREADS, define={"THREADS": THREADS})]


def _found(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return np.array([NAN_FOUND * np.isnan(x).any() + INFINITY_FOUND * np.isinf(x).any()], np.uint32)


@op(
    inputs={"x": Tensor(F, ELEMENTS, values=Values(special=True))},
    outputs={"found": Tensor(u32, 1, fill=0)},
    kernels=_kernels("nonfinite", minimum(ceil_div(ELEMENTS, 8 * THREADS), 8 * SM_COUNT)),
    example={"BATCH": 256 * 8192},
)
def find_nonfinite(x: np.ndarray) -> np.ndarray:
    """Return 1 if `x` holds a NaN, plus 2 if it holds an infinity."""
    return _found(x)


@op(
    inputs={
        "x": Tensor(F, BATCH, T, D, values=Values(special=True)),
        "lengths": Tensor(LENGTH, BATCH, G, values=Indices(T + 1, stray=True)),
    },
    outputs={"found": Tensor(u32, 1, fill=0)},
    kernels=_kernels(
        "nonfinite_tokens", BATCH, minimum(ceil_div(T * D, 8 * THREADS), ceil_div(8 * SM_COUNT, maximum(BATCH, 1)))
    ),
    example={"BATCH": 256, "G": 1, "T": 8192, "D": 1},
)
def find_nonfinite_tokens(x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """As `find_nonfinite`, among the tokens that at least one of a head's `G` queries sees."""
    return _found(x[real_tokens(lengths.max(axis=-1, initial=0), x.shape[:-1])])
