"""A matrix product on Hopper's TMA and wgmma, beside a plain kernel for every other call.

python examples/hopper_matmul/matmul.py
opspec fuzz examples/hopper_matmul/matmul.py
"""

import numpy as np

from opspec import ARCH, Dim, DType, Kernel, Param, Tensor, TensorMap, Variant, aligned, bf16, ceil_div, f16, op

M, N, K = Dim("M"), Dim("N"), Dim("K")
T = DType("T", f16, bf16)
TILE_N = Param("TILE_N", (128, 256), default=256)
STAGES = Param("STAGES", (2, 4), default=4)

hopper = Kernel(
    "hopper.cu.j2",
    grid=ceil_div(M, 128) * ceil_div(N, TILE_N),
    block=384,
    min_blocks=1,
    shared="Shared",
    maps={"a_map": TensorMap("a", box=(128, 64), swizzle=128), "b_map": TensorMap("b", box=(64, 64), swizzle=128)},
)
tma_can_read = (K > 0) & (K % 8 == 0) & (N % 8 == 0) & aligned("a", 16) & aligned("b", 16)


@op(
    inputs={"a": Tensor(T, M, K), "b": Tensor(T, K, N)},
    outputs={"c": Tensor(T, M, N)},
    variants=[
        Variant("hopper", [hopper], when=(ARCH == 90) & tma_can_read & aligned("c", 4), params=[STAGES]),
        Variant("plain", [Kernel("plain.cu.j2", grid=ceil_div(M * N, 256), block=256)]),
    ],
    flops=2 * M * N * K,
    example={"M": 4096, "N": 4096, "K": 4096},
)
def matmul(a, b):
    """Return a @ b, summed in f32."""
    return a.astype("float64") @ b.astype("float64")


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape).astype("float16") for shape in ((200, 320), (320, 264)))
    print("largest difference from NumPy:", np.abs(matmul(a, b) - matmul.reference(a, b)).max())
