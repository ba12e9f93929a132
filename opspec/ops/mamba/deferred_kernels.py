"""The sizes and kernels of the deferred decoding step and of its flush (templates/mamba/deferred)."""

from opspec.ops.mamba.ssd_step import BC, GROUPS, STATE
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import f32, i32
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import Dim, Param, given

HALF_WARP = 16  # a lane for each cached token
COEFFICIENTS = HALF_WARP + 4  # for a new token and a head: the cache's weights, then the state's decay in a 16-byte run

SLOTS = Dim("SLOTS", fuzz_max=4)
HEADS = Dim("HEADS", min=1, edges=(HALF_WARP,), fuzz_max=20)
HEAD_DIM = Dim("HEAD_DIM", static=True, min=1, max=2**15, edges=(8, 32), fuzz_max=80)
STATE_DIM = Dim("STATE_DIM", static=True, min=1, max=256, edges=(64, 128), fuzz_max=140)
CAPACITY = Dim("CAPACITY", static=True, min=1, max=HALF_WARP)
TOKENS = Dim("TOKENS", fuzz_max=12)
BOUNDS = Dim("BOUNDS", min=1, fuzz_max=4)
BATCH = Dim("BATCH", max=2**31 - 1, fuzz_max=3)
PACKED = given("cu_seqlens")
STEPPED = where(PACKED, BOUNDS - 1, TOKENS)  # the sequences of a step, and of a flush
FLUSHED = where(given("slots"), BATCH, SLOTS)

BLOCK_DIM = Param("BLOCK_DIM", (64, 128), default=128)
SLAB_BYTES = Param("SLAB_BYTES", (8192, 16384), default=16384)  # the most of a state that a block takes
_VALUES = 32  # of the state, in each thread's registers at once
_COMMON: dict[str, Size] = {"HEADS_PER_GROUP": HEADS // GROUPS, "COEFFICIENTS": COEFFICIENTS}


def _power_of_two_up_to(size: Size, most: int) -> Size:
    return where(size >= most, most, _power_of_two_up_to(size, most // 2)) if most > 1 else 1


def _slab_kernel(template: str, sequences: Size, shared: str, pdl: bool = False) -> Kernel:
    """A block for each slab of each state. Short rows get narrower vectors, so that every lane has columns."""
    width = minimum(16 // STATE.size, _power_of_two_up_to(STATE_DIM // HALF_WARP, 8))
    passes = ceil_div(STATE_DIM, HALF_WARP * width)
    rows = _power_of_two_up_to(_VALUES // (passes * width), 8)
    grain = maximum(2 * rows, 8)  # a slab is whole warps' rows, and whole 16-byte runs of x
    most = maximum(minimum(SLAB_BYTES // (passes * width * HALF_WARP * STATE.size), 64) // grain, 1) * grain
    slab = ceil_div(ceil_div(HEAD_DIM, ceil_div(HEAD_DIM, most)), grain) * grain
    sizes = {"WIDTH": width, "PASSES": passes, "ROWS": rows, "SLAB": slab, **_COMMON}
    grid = sequences * HEADS * ceil_div(HEAD_DIM, slab)
    return Kernel(template, grid=grid, block=BLOCK_DIM, shared=shared, pdl=pdl, define=sizes)


_PARTS = ceil_div(HEADS // GROUPS, HALF_WARP)  # of a group's heads, in the first kernel
STEP_KERNELS = [
    Kernel(
        "mamba/deferred/prepare.cu.j2",
        grid=STEPPED * GROUPS * _PARTS,
        block=HALF_WARP**2,
        define={"SEQUENCES": STEPPED, "PARTS": _PARTS, **_COMMON},
    ),
    _slab_kernel("mamba/deferred/step.cu.j2", STEPPED, "Shared", pdl=True),
]
STEP_SCRATCH = {
    "kept_counts": Tensor(i32, STEPPED),
    "coefficients": Tensor(f32, TOKENS, HEADS, COEFFICIENTS),
    "folded_steps": Tensor(f32, STEPPED, HEADS, HALF_WARP),
    "folded_B": Tensor(BC, STEPPED, GROUPS, CAPACITY, STATE_DIM),
}
FLUSH_KERNELS = [
    _slab_kernel("mamba/deferred/fold.cu.j2", FLUSHED, "StateAndCache"),
    Kernel(
        "mamba/deferred/empty.cu.j2", grid=ceil_div(FLUSHED, BLOCK_DIM), block=BLOCK_DIM, define={"SEQUENCES": FLUSHED}
    ),
]
