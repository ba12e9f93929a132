"""What the two decoding steps share: some names, and the choice of a kernel."""

from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, where
from opspec.spec.formats import bf16, f16, f32
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import ARCH, SM_COUNT, Dim, DType, Param, aligned, given

BATCH = Dim("BATCH", fuzz_max=3)
T = DType("T", f32, bf16, f16)
RATES = Values(high=0.0, scales=(0.01, 16.0))
BLOCK_DIM = Param("BLOCK_DIM", (64, 128, 256), default=128)
TOO_MANY_ROWS = "One step takes at most 2**31 channels over the whole batch: split the batch"


def step_variants(
    template: str,
    items: Size,
    height: Dim,
    columns: Dim,
    size: Size,
    most_rows: Size | None = None,
    pdl: bool = False,
    **define: Size,
) -> list[Variant]:
    """For `items` states of `height` rows, whose values have `size` bytes. A group of lanes takes a row of one.

    With `most_rows` it takes that many, which then share their step, unless single rows would not fill the GPU.
    With `pdl`, the states of a small step each get one more block, which prefetches it.
    """
    values = items * height * columns
    # More than 3 MiB would slow a step whose predecessor does not let it start early. Fitted on an H100.
    prefetches = (ARCH >= 90) & (items <= 4 * SM_COUNT) & (values * size <= 3 * 2**20)
    prefetchers = where(prefetches, items, 0) if pdl else 0

    def variant(name: str, width: Size, rows: Size, when: Size, prefer: Size = True) -> Variant:
        lanes: Size = 32
        for fewer in (16, 8, 4, 2, 1):
            lanes = where(columns <= fewer * width, fewer, lanes)
        blocks = ceil_div(items * ceil_div(height, rows) * lanes, BLOCK_DIM)
        kernel = Kernel(template, grid=prefetchers + blocks, block=BLOCK_DIM, pdl=pdl)
        sizes = {"WIDTH": width, "LANES": lanes, "ROWS": rows, "PREFETCHERS": prefetchers, **define}
        return Variant(name, [kernel], when=when, prefer=prefer, define=sizes)

    width, whole_vectors = 16 // size, (columns * size % 16 == 0) & aligned("state", 16)
    single_rows = [variant("vectorised", width, 1, whole_vectors), variant("portable", 1, 1, True)]
    if most_rows is None:
        return single_rows
    full = values > 2048 * SM_COUNT * width
    if pdl:  # with the states in L2, a thread's other work weighs more: reading its slot, and converting
        full |= prefetches & (given("slots") | (size == 2)) & (values > 4096 * SM_COUNT)
    return [variant("several_rows", width, most_rows, whole_vectors, prefer=full), *single_rows]
