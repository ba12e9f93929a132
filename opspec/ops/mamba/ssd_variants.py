"""The sizes of `ssd_scan`, its kernels, and which of them a call takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opspec.ops import stream_k
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import bf16, f16, f32
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, Dim, DType, aligned, given

BATCH = Dim("BATCH", fuzz_max=2)
LENGTH = Dim("LENGTH", max=2**31 - 256, edges=(16, 64), fuzz_max=520)
HEADS = Dim("HEADS", min=1, fuzz_max=4)
GROUPS = Dim("GROUPS", min=1, fuzz_max=2)
HEAD_DIM = Dim("HEAD_DIM", static=True, min=1, max=2**15, edges=(16, 64), fuzz_max=80)
STATE_DIM = Dim("STATE_DIM", static=True, min=1, max=2**14, edges=(16, 64), fuzz_max=136)
BOUNDS = Dim("BOUNDS", min=1, fuzz_max=4)
T = DType("T", bf16, f16, f32)

PACKED = given("cu_seqlens")
SEQUENCES = where(PACKED, BOUNDS - 1, BATCH)
SLICES = ceil_div(HEAD_DIM, 64)  # the chunked kernels take a head's channels 64 at a time
ALL_SLICES = SEQUENCES * HEADS * SLICES
MEAN_LENGTH = where(PACKED, LENGTH // maximum(SEQUENCES, 1), LENGTH)
WIDTH = ceil_div(STATE_DIM, 64) * 64
GATED = where(given("z"), 1, 0)
ALIGNED = (
    (HEAD_DIM % 8 == 0)
    & (STATE_DIM * T.size % 16 == 0)
    & (aligned("x", 16) & aligned("B", 16) & aligned("C", 16) & aligned("y", 16))
    & (~given("z") | aligned("z", 16))
)

_KernelFor = Callable[[dict[str, Size]], Kernel]  # from a `_role`


def _parts(blocks: Size, room: Size) -> Size:
    """Into how many parts to cut each sequence, if whole ones give `blocks` blocks and the GPU has `room` for more."""
    return minimum(room // maximum(blocks, 1), MEAN_LENGTH // 512, 32)


def _role(output: bool, parts: Size = 1, part_pieces: Size = 1, pieces: Size = 1) -> dict[str, Size]:
    """A sequence is cut into `pieces`. A kernel takes its first `parts` runs of `part_pieces`, to scan or summarise."""
    return {"OUTPUT": output, "PARTS": parts, "PART_PIECES": part_pieces, "PIECES": pieces}


def _whole(name: str, kernel: _KernelFor, *, when: Size, prefer: Size = True) -> Variant:
    define = {"SEQUENCES": SEQUENCES, "SPLIT": False, "STREAM_K": False}
    return Variant(name, [kernel(_role(True))], when=when, prefer=prefer, define=define)


class _Cut(NamedTuple):
    parts: Size
    part_pieces: Size = 1


def _split(name: str, summary: _KernelFor, scan: _KernelFor, cut: _Cut, *, when: Size, prefer: Size) -> Variant:
    """First summarise the pieces of each part but the last; then every part can be scanned at once."""
    parts, part_pieces = maximum(cut.parts, 2), cut.part_pieces
    pieces, summaries = parts * part_pieces, (parts - 1) * part_pieces
    scratch = {
        "piece_states": Tensor(f32, SEQUENCES, HEADS, summaries, HEAD_DIM, STATE_DIM),
        "piece_decays": Tensor(f32, SEQUENCES, HEADS, summaries),
    }
    kernels = [summary(_role(False, summaries, 1, pieces)), scan(_role(True, parts, part_pieces, pieces))]
    define = {"SEQUENCES": SEQUENCES, "SPLIT": True, "STREAM_K": False}
    return Variant(name, kernels, when=when, prefer=prefer, scratch=scratch, define=define)


def _mma_kernel(role: dict[str, Size]) -> Kernel:
    width = where(STATE_DIM > 128, WIDTH, ceil_div(STATE_DIM, 16) * 16)
    channels = where(HEAD_DIM <= 16, 16, where(HEAD_DIM <= 32, 32, 64))
    stage = 16 * T.size * (2 * (width + 8) + (1 + GATED) * (channels + 8))
    stages = minimum(maximum(48_000 // stage, 2), 4)
    return Kernel(
        "mamba/ssd/mma.cu.j2",
        grid=ALL_SLICES * role["PARTS"],
        block=2 * channels,
        shared=stages * stage,
        define=role | {"WIDTH": width, "CHANNELS": channels, "STAGES": stages, "ALIGNED": ALIGNED},
    )


def _mma_variants() -> list[Variant]:
    when = (STATE_DIM <= 256) & ((ARCH >= 80) | T.among(f16))
    parts = _parts(ALL_SLICES, 3 * SM_COUNT)
    return [
        _split("mma_split", _mma_kernel, _mma_kernel, _Cut(parts), when=when, prefer=parts >= 3),
        _whole("mma", _mma_kernel, when=when),
    ]


def _blocks(heads: int) -> Size:
    return SEQUENCES * GROUPS * ceil_div(HEADS // GROUPS * SLICES, heads)


def _hopper_kernel(heads: int, role: dict[str, Size], extra_blocks: Size = 0) -> Kernel:
    output = role["OUTPUT"]
    stage = 128 * (2 * WIDTH + heads * 64 * (1 + GATED) if output else WIDTH + heads * 64)
    # The rest of `Shared` in hopper_shared.cuh: two slots of masked scores, the tables and the barriers.
    rest = (heads * 16384 if output else 0) + (10240 if heads == 1 else heads * 3072) + 1024
    stages = minimum((SHARED_LIMIT - rest) // stage, 5)
    shared = stages * stage + rest
    arrays = ("x", "B", "C", "z", "y") if output else ("x", "B")
    return Kernel(
        "mamba/ssd/hopper.cu.j2",
        grid=_blocks(heads) * role["PARTS"] + extra_blocks,
        block=128 * (heads + 1),
        shared=shared,
        min_blocks=1,
        define=role | {"BLOCK_HEADS": heads, "WIDTH": WIDTH, "STAGES": stages, "SLOTS": 2, "SHARED_BYTES": shared},
        maps={f"{name.lower()}_map": TensorMap(name, box=(1, 64, 1, 64), swizzle=128) for name in arrays},
    )


def _stream_k(name: str, heads: int, *, when: Size, prefer: Size) -> Variant:
    jobs = _blocks(heads)
    define = {"SEQUENCES": SEQUENCES, "SPLIT": False, "STREAM_K": True, "JOBS": jobs, "CUTS": stream_k.cuts(jobs)}
    kernels = [_hopper_kernel(heads, _role(True), stream_k.cuts(jobs))]
    return Variant(name, kernels, when=when & ~PACKED, prefer=prefer, scratch=stream_k.counters(jobs), define=define)


def _hopper_variants() -> list[Variant]:
    usable = (
        (ARCH == 90)
        & T.among(bf16, f16)
        & ALIGNED
        & (aligned("final_state", 8) & (~given("initial_state") | aligned("initial_state", 8)))
        & (BATCH * LENGTH > 0)
    )
    when = {heads: usable & ((256 if heads == 1 else 128) >= STATE_DIM) for heads in (1, 2, 3)}
    kernel = {heads: partial(_hopper_kernel, heads) for heads in when}
    # Times, in hundreds of cycles. A block with more heads takes longer over a chunk, but less for each slice.
    scan, summary, chunks = {1: 18, 2: 33, 3: 42}, {1: 10, 3: 23}, ceil_div(MEAN_LENGTH, 64)
    job = {heads: chunks * time + 30 * heads for heads, time in scan.items()}
    whole = {heads: ceil_div(_blocks(heads), SM_COUNT) * job[heads] for heads in scan}
    stream_k_time = {t: maximum(_blocks(t), SM_COUNT) * job[t] * 17 // (16 * SM_COUNT) + 100 + 50 * t for t in (1, 3)}
    fastest_whole = where(STATE_DIM > 128, whole[1], minimum(*whole.values()))
    # Packed sequences differ in length, so their blocks form no waves, and a long one ends last.
    packed = {
        heads: (2 * maximum(_blocks(heads), SM_COUNT) + SM_COUNT) * (chunks * scan[heads] + start)
        for heads, start in {1: 140, 2: 95, 3: 185}.items()
    }
    cost = {heads: where(PACKED & (SEQUENCES > 1), packed[heads], whole[heads]) for heads in scan}

    def split(heads: int, summarisers: int) -> tuple[_Cut, Size]:
        """Parts that fill the GPU, in pieces whose summaries do. The last part starts by reading all the others'."""
        parts = _parts(_blocks(heads), SM_COUNT)
        one, two = (
            chunks * (scan[heads] + summary[summarisers] // pieces) // maximum(parts, 1) + 20 * heads * parts * pieces
            for pieces in (1, 2)
        )
        finer = (2 * _blocks(summarisers) * (parts - 1) <= SM_COUNT) & (two < one)
        return _Cut(parts, where(finer, 2, 1)), where(finer, two, one)

    (cut1, split1), (cut2, split2) = split(1, 1), split(2, 3)
    wide = (HEAD_DIM > 16) | (STATE_DIM > 32)  # a smaller state is mostly padding here, and mma.sync wins
    split2_pays = (cut2.parts >= 2) & (split2 + 100 < minimum(split1, fastest_whole))
    stream_k3_pays = stream_k_time[3] < minimum(stream_k_time[1], fastest_whole)
    return [
        _split("hopper_split2", kernel[3], kernel[2], cut2, when=when[3], prefer=wide & split2_pays),
        _split("hopper_split", kernel[1], kernel[1], cut1, when=when[1], prefer=wide & (cut1.parts >= 2)),
        _stream_k("hopper_relay3", 3, when=when[3], prefer=wide & stream_k3_pays),
        _stream_k("hopper_relay", 1, when=when[1], prefer=wide & (stream_k_time[1] < fastest_whole)),
        _whole("hopper3", kernel[3], when=when[3], prefer=wide & (cost[3] < minimum(cost[1], cost[2]))),
        _whole("hopper2", kernel[2], when=when[2], prefer=wide & (cost[2] < cost[1])),
        _whole("hopper", kernel[1], when=when[1], prefer=wide),
    ]


_RECURRENT = Variant(
    "portable",
    [Kernel("mamba/ssd/recurrent.cu.j2", grid=SEQUENCES * HEADS * ceil_div(HEAD_DIM, 4), block=32)],
    define={"SEQUENCES": SEQUENCES, "ROWS": 4},
)
VARIANTS = [*_hopper_variants(), *_mma_variants(), _RECURRENT]
