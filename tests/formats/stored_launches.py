"""The op of the version 2 bundle, with what that version added. Changing it makes the bundle stale."""

from opspec import ARCH, Dim, Kernel, Scalar, Tensor, ceil_div, f32, op

N = Dim("N")
PLAIN = """
struct Line { float slope; int count; };
__global__ void scale(const float* x, float* scaled, Line line) {
  const long long i = blockIdx.x * 32ll + threadIdx.x;
  if (i < line.count) scaled[i] = line.slope * x[i];
}
"""
TEMPLATE = """
struct Shared { float values[32]; };
{% call kernel() %}
  unsigned rank;
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%cluster_ctarank;" : "=r"(rank) :: "memory");
  const int64_t i = blockIdx.x * 32ll + threadIdx.x;
  float& own = dynamic_shared<Shared>()->values[threadIdx.x];
  if (i < N) own = scaled[i], out[i] = own + rank;
{% endcall %}
"""


@op(
    inputs={"x": Tensor(f32, N), "slope": Scalar(f32)},
    outputs={"out": Tensor(f32, N)},
    scratch={"scaled": Tensor(f32, N)},
    kernels=[
        Kernel(
            source=PLAIN,
            entry="scale",
            args=("x", "scaled", {"slope": "slope", "count": N}),
            grid=ceil_div(N, 32),
            block=32,
        ),
        Kernel(source=TEMPLATE, grid=2 * ceil_div(N, 64), block=32, shared="Shared", cluster=2, pdl=True),
    ],
    requires=[ARCH >= 90],
)
def scale_and_rank(x, slope):
    """Return slope * x, plus each block's rank in its cluster."""
    return slope * x + [i // 32 % 2 for i in range(len(x))]
