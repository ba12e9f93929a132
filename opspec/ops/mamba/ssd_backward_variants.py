"""The kernels of `ssd_scan`'s backward (templates/mamba/ssd_backward), and which of them a call takes."""

from typing import Any, NamedTuple

from opspec.ops.mamba.ssd_arguments import (
    B_SHAPE,
    BATCH,
    CHANNELS,
    GROUPS,
    HEAD_DIM,
    HEADS,
    LENGTH,
    PACKED,
    SEQUENCES,
    STATE_DIM,
    STATE_SHAPE,
    X_SHAPE,
    T,
    rows_aligned,
)
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, minimum, where
from opspec.spec.formats import bf16, f16, f32, f64, u32
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, Param, aligned, given

_GROUP_HEADS = HEADS // GROUPS
_SLICES = ceil_div(HEAD_DIM, CHANNELS)
_TABLE_ROWS = where(T.among(f32), 3, 2)  # of a StepTable
_ALIGNED = rows_aligned("grad_y", "grad_x", "grad_B", "grad_C") & (~given("z") | aligned("grad_z", 16))
_BLOCK_HEADS = Param("BLOCK_HEADS", (1, 2), default=2)
_CORRECTS = T.among(bf16)  # correction.cuh; the other dtypes round their states far less
_BLOCK_OVERHEAD = 3  # what a block of gradients.cu.j2 takes to start and end, in the time of one slice


def _kernel(name: str, grid: Any, block: Size, **options: Any) -> Kernel:
    return Kernel(f"mamba/ssd_backward/{name}.cu.j2", grid=grid, block=block, **options)


def _only_if(condition: Size, size: Size) -> Size:
    return where(condition, size, 0)


def _plain_kernels(repairs: bool) -> tuple[list[Kernel], dict[str, Tensor]]:
    """With `repairs` they follow the chunked kernels, and only a call with seq_idx launches them."""
    needed = given("seq_idx") if repairs else True
    sequences, define = _only_if(needed, SEQUENCES), {"REPAIRS": repairs}
    kernels = [
        _kernel(
            "plain_heads", _only_if(needed, SEQUENCES * HEADS), 32 * minimum(HEAD_DIM, 32), min_blocks=1, define=define
        ),
        _kernel(
            "plain_groups",
            _only_if(needed, SEQUENCES * GROUPS * STATE_DIM),
            32 * minimum(_GROUP_HEADS, 16),
            min_blocks=1,
            define=define,
        ),
    ]
    return kernels, {
        "running": Tensor(f64, sequences, *STATE_SHAPE[1:]),
        "readouts": Tensor(f64, _only_if(needed, BATCH), LENGTH, HEADS),
        "spoiled": Tensor(u32, _only_if(given("seq_idx") & repairs, 1), fill=0),
    }


def _closing_kernels(slots: Size, corrections: Size = 0) -> tuple[list[Kernel], dict[str, Tensor]]:
    numbers = 2 + _only_if(given("grad_D"), HEAD_DIM)
    kernels = [
        _kernel("padding", _only_if(PACKED, minimum(LENGTH, SM_COUNT)), 256),
        _kernel("parameter_sums", ceil_div(HEADS * numbers, 8), 256, define={"HEAD_SHARES": corrections}),
    ]
    skip_sums = Tensor(f32, _only_if(given("grad_D"), slots), HEADS, HEAD_DIM)
    return kernels, {"head_sums": Tensor(f32, slots, HEADS, 2), "skip_sums": skip_sums}


class _Tiling(NamedTuple):
    chunk: Size  # tokens between stored states
    width: Size  # columns of the state in one pass
    band: int  # BAND in gradients_shared.cuh

    @property
    def gradients_bytes(self) -> Size:
        """The size of `Shared` in gradients_shared.cuh, to choose a tiling by before anything is compiled."""
        chunk, width, band = self
        tiles = 2 * chunk * width + 4 * chunk * CHANNELS + 2 * CHANNELS * width
        dscores, by_warp = chunk * (chunk + band) // 2, chunk // 16 * (chunk + CHANNELS + 2)
        floats = dscores + by_warp + (2 * _TABLE_ROWS + 4) * chunk + 2 * CHANNELS + 2
        return ceil_div(tiles * T.size + 4 * floats, 1024) * 1024


def _tiling(chunk: int, most_width: int, band: int) -> _Tiling:
    width: Size = most_width
    for narrower in (64, 32, 16):
        width = where(narrower >= STATE_DIM, minimum(narrower, most_width), width)
    return _Tiling(chunk, width, band)


def _largest_tiling_that_fits() -> _Tiling:
    best = _tiling(32, 64, 32)
    for larger in (_tiling(64, 64, 32), _tiling(64, 128, 32), _tiling(128, 128, 32)):
        # In f32, the sums of a wider pass would not fit in the registers.
        fits = (larger.gradients_bytes <= SHARED_LIMIT) & (~T.among(f32) | (larger.width <= 64))
        best = _Tiling(where(fits, larger.chunk, best.chunk), where(fits, larger.width, best.width), 32)
    return best


def _splits(blocks: Size) -> Size:
    """Among how many blocks to share each group's heads, so that the waves of blocks end soonest."""

    def time(splits: int) -> Size:
        return (
            ceil_div(blocks * splits, SM_COUNT) * (ceil_div(_GROUP_HEADS, splits) * _SLICES + _BLOCK_OVERHEAD)
            + splits // 8
        )

    # The least time, with its number of splits in the low digits.
    return minimum(minimum(*(time(splits) * 64 + splits for splits in (1, 2, 3, 4, 8, 16, 32))) % 64, _GROUP_HEADS)


def _tensor_maps(tokens: int, width: Size, **arrays: str) -> dict[str, TensorMap]:
    """Boxes of so many tokens, by one panel of a TokenTile."""
    columns = {name: minimum(width, 64) if array in ("B", "C") else 64 for name, array in arrays.items()}
    return {
        f"{name}_map": TensorMap(array, box=(1, tokens, 1, columns[name]), swizzle=2 * columns[name])
        for name, array in arrays.items()
    }


def _gradients_kernel(tiling: _Tiling, blocks: Size, splits: Size, maps: dict[str, TensorMap]) -> Kernel:
    return _kernel(
        "gradients", blocks, 2 * tiling.chunk, shared="Shared", min_blocks=1, define={"SPLITS": splits}, maps=maps
    )


def _state_jobs(tiling: _Tiling, block_slices: Size) -> Size:
    return 2 * SEQUENCES * GROUPS * ceil_div(_GROUP_HEADS * _SLICES, block_slices) * ceil_div(STATE_DIM, tiling.width)


def _mma_states_kernel(tiling: _Tiling) -> Kernel:
    """Two small blocks on an SM hide each other's loads, so slices share their keys only where those would not fit."""
    block_slices = where(~T.among(f32) & (CHANNELS == 64) & (SHARED_LIMIT >= 160 * 1024), 1, 2)
    threads = 2 * CHANNELS * block_slices
    return _kernel(
        "states_mma",
        _state_jobs(tiling, block_slices),
        threads,
        shared="Shared",
        min_blocks=where(_CORRECTS & (threads > 128), 1, 2),  # the correction needs the registers
        define={"SHARED_ROOM": SHARED_LIMIT, "BLOCK_SLICES": block_slices},
    )


def _main_kernels(tiling: _Tiling, slots: Size, splits: Size, wgmma: bool) -> list[Kernel]:
    """The kernel that makes the states, and the one that makes the chunks' gradients from them."""
    jobs, blocks = _state_jobs(tiling, _BLOCK_HEADS), slots * GROUPS * splits
    if not wgmma:
        return [_mma_states_kernel(tiling), _gradients_kernel(tiling, blocks, splits, {})]
    kernels = []
    producers = where(_CORRECTS, 128, 32)  # the correction takes their registers, which only a warpgroup can give up
    for dy, applies in (("grad_y", ~given("z")), ("grad_ungated", given("z"))):  # a tensor map is over one array
        inputs = {"x": "x", "dy": dy, "b": "B", "c": "C"}
        steps, chunks = _tensor_maps(64, tiling.width, **inputs), _tensor_maps(128, tiling.width, **inputs, dx="grad_x")
        kernels += [
            _kernel(
                "states_hopper",
                _only_if(applies, jobs),
                128 * _BLOCK_HEADS + producers,
                shared="Shared",
                min_blocks=3 - _BLOCK_HEADS,
                define={"BLOCK_SLICES": _BLOCK_HEADS},
                maps=steps,
            ),
            _gradients_kernel(tiling, _only_if(applies, blocks), splits, chunks),
        ]
    return kernels


def _chunked(name: str, tiling: _Tiling, *, wgmma: bool, when: Size) -> Variant:
    chunk, width, _ = tiling
    slots = where(PACKED, LENGTH // chunk + SEQUENCES, BATCH * ceil_div(LENGTH, chunk))
    splits = _splits(slots * GROUPS)
    gate_blocks = slots * ceil_div(HEADS * ceil_div(HEAD_DIM, 8), 32)
    sum_blocks = ceil_div(BATCH * LENGTH * GROUPS * STATE_DIM, 256)
    # For each head: one from each slice, pass, direction and warp.
    corrections = _only_if(_CORRECTS, _SLICES * ceil_div(STATE_DIM, width) * 2 * (CHANNELS // 16))
    repairs, repair_scratch = _plain_kernels(repairs=True)
    closing, closing_scratch = _closing_kernels(slots, corrections)
    kernels = [
        _kernel("steps", ceil_div(slots * HEADS, 8), 256),
        _kernel("gate", _only_if(given("z"), gate_blocks), 512),
        *_main_kernels(tiling, slots, splits, wgmma),
        _kernel("group_sums", (_only_if(splits > 1, sum_blocks), 2), 256, define={"SPLITS": splits}),
        _kernel("step_gradients", slots * ceil_div(HEADS, 16), 512),
    ]
    states = Tensor(T, slots, HEADS, _SLICES, ceil_div(STATE_DIM, width), CHANNELS, width)
    scratch = {
        "tables": Tensor(f32, slots, HEADS, _TABLE_ROWS, chunk),
        "grad_ungated": Tensor(T, _only_if(given("z"), BATCH), *X_SHAPE[1:]),
        "states": states,
        "state_gradients": states,
        "corrections": Tensor(f32, SEQUENCES, HEADS, corrections),
        "step_terms": Tensor(f32, slots, HEADS, 3, chunk),
        "group_shares": Tensor(f32, _only_if(splits > 1, splits), 2, *B_SHAPE),
    }
    sizes = {"SEQUENCES": SEQUENCES, "SLOTS": slots, "CHUNK": chunk, "WIDTH": width, "CHANNELS": CHANNELS}
    return Variant(
        name,
        [*kernels, *repairs, *closing],
        when=when & (STATE_DIM <= 256) & (tiling.gradients_bytes <= SHARED_LIMIT),
        scratch=scratch | repair_scratch | closing_scratch,
        define=sizes | {"WGMMA": wgmma, "CORRECTS": _CORRECTS, "ALIGNED": wgmma or _ALIGNED},
    )


def _portable() -> Variant:
    (kernels, scratch), (closing, closing_scratch) = _plain_kernels(repairs=False), _closing_kernels(SEQUENCES)
    define = {"SEQUENCES": SEQUENCES, "SLOTS": SEQUENCES}
    return Variant("portable", [*kernels, *closing], scratch=scratch | closing_scratch, define=define)


VARIANTS = [
    _chunked(
        "hopper",
        _tiling(128, 128, 64),
        wgmma=True,
        when=(ARCH == 90) & T.among(bf16, f16) & (HEAD_DIM > 32) & _ALIGNED & (BATCH * LENGTH > 0),
    ),
    _chunked("mma", _largest_tiling_that_fits(), wgmma=False, when=(ARCH >= 80) | T.among(f16)),
    _portable(),
]
