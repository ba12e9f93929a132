"""The sizes and launches that the stages and the metrics share."""

from opspec.spec.expr import Size, ceil_div, minimum, where
from opspec.spec.formats import bf16, f16, f32, f64
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import ARCH, Axes, Dim, DType, aligned

THREADS = 256
RUN = 256  # the tokens whose logits one block makes
SPAN = 512  # the tokens whose values one block weighs
TILE = 8  # the queries that tensor cores take at once

BATCH = Axes("BATCH", fuzz_max=3)
G = Dim("G", edges=(TILE,), fuzz_max=10)
D = Dim("D", min=1, max=2**20, edges=(8, 32, 128), fuzz_max=270)
F = DType("F", f16, bf16, f32)

HAS_F64_TENSOR_CORES = ARCH >= 80
WIDEST_TILE, WIDEST_QUERY = 768, 4096  # the D up to which the queries fit in shared memory, as f64


def any_float(name: str) -> DType:
    """A dtype that is usually `F`, but need not be."""
    return DType(name, F, *F.options)


def shares(tokens: Dim) -> Size:
    """How many blocks sum one row's exponentials. Later blocks read all their sums, so there is a limit."""
    return minimum(ceil_div(tokens, 8 * THREADS), 256)


def whole_vectors(width: Dim, *arrays: str) -> Size:
    condition = width % 8 == 0
    for array in arrays:
        condition &= aligned(array, 16)
    return condition


def key_kernel(template: str, tokens: Dim, group: Size, queries: int, staged: bool) -> Kernel:
    """A block takes `queries` of the `group` that share a head."""
    return Kernel(
        template,
        grid=BATCH * ceil_div(group, queries) * ceil_div(tokens, RUN),
        block=THREADS,
        shared=ceil_div(D, 32) * 32 * queries * f64.size if staged else 0,
        min_blocks=3,
        define={"STAGED": staged},
    )


def value_kernels(template: str, tokens: Dim, width: Dim, group: Size, queries: int, sides: int) -> list[Kernel]:
    """Weigh each stretch of tokens in each of `sides` caches, and then, unless there is only one, add them up."""
    spans, results = ceil_div(tokens, SPAN), BATCH * group * sides * width
    stripes = where(width <= 64, 1, where(width <= 128, 2, 4))
    ways = where(spans <= 16, 1, where(spans <= 128, 8, 64))
    return [
        Kernel(
            template,
            grid=(BATCH * ceil_div(group, queries) * spans, ceil_div(width, 256)),
            block=THREADS,
            min_blocks=3,
            define={"STRIPES": stripes, "SIDES": sides},
        ),
        Kernel(
            "kv_quality/gather.cu.j2",
            grid=where(spans == 1, 0, ceil_div(results * ways, THREADS)),
            block=THREADS,
            define={"WAYS": ways, "COLUMNS": width, "RESULTS": results, "SIDES": sides},
        ),
    ]
