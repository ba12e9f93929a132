"""What the convolution and the norm share: dtypes, the activation, and the sums behind a weight's gradient."""

import numpy as np

from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, where
from opspec.spec.formats import bf16, f16, f32
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import DType, aligned, given

T = DType("T", bf16, f16, f32)
WEIGHT = DType("WEIGHT", bf16, f16, f32)

_SUM_WARPS = 16


def sigmoid(z: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -z)))


def silu_slope(z: np.ndarray) -> np.ndarray:
    return np.asarray(sigmoid(z) * (1 + z * sigmoid(-z)))


def all_aligned(first: str, *others: str, optional: tuple[str, ...] = ()) -> Size:
    """The condition that these arrays, and those optional ones that are given, can move 16 bytes at a time."""
    condition = aligned(first, 16)
    for name in others:
        condition &= aligned(name, 16)
    for name in optional:
        condition &= ~given(name) | aligned(name, 16)
    return condition


def weight_sums(parts: Size, taps: Size, channels: Size) -> tuple[Kernel, dict[str, Tensor]]:
    """The kernel that makes `grad_weight` and `grad_bias` from `parts` shares, and the scratch that holds those."""
    wanted = given("grad_weight") | given("grad_bias")
    kernel = Kernel(
        "mamba/weight_sums.cu.j2",
        grid=(where(wanted, ceil_div(channels, 32), 0), taps + 1),
        block=32 * _SUM_WARPS,
        define={"TAPS": taps, "SUM_WARPS": _SUM_WARPS},
    )
    return kernel, {"shares": Tensor(f32, where(wanted, parts, 0), taps + 1, channels)}
