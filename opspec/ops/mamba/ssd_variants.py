"""The kernels of `ssd_scan` and `ssd_prefill` (templates/mamba/ssd), and which of them a call takes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opspec.ops import stream_k
from opspec.ops.mamba.ssd_arguments import (
    BATCH,
    CHANNELS,
    GROUPS,
    HEAD_DIM,
    HEADS,
    LENGTH,
    PACKED,
    SEQUENCES,
    STATE_DIM,
    T,
    rows_aligned,
)
from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import bf16, f16, f32
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, aligned, given

SLICES = ceil_div(HEAD_DIM, 64)  # the chunked kernels take a head's channels 64 at a time
ALL_SLICES = SEQUENCES * HEADS * SLICES
MEAN_LENGTH = where(PACKED, LENGTH // maximum(SEQUENCES, 1), LENGTH)
WIDTH = ceil_div(STATE_DIM, 64) * 64
ALIGNED = rows_aligned("y")
_SHARED_SCORES = T.among(f32)  # its matmuls cost six times as much, so C Bᵀ is worth a kernel of its own

# The Hopper kernel's times in cycles, fitted on an H100, by the heads in a block. A block with more heads takes longer
# over a chunk of 64 tokens, but less for each head.
_CHUNKS = ceil_div(MEAN_LENGTH, 64)
_SCAN_CHUNK = {1: 1800, 2: 3300, 3: 4200}
_SUMMARISE_CHUNK = {1: 1000, 3: 2300}
_START_BLOCK = {1: 3000, 2: 6000, 3: 9000}
_START_PACKED_BLOCK = {1: 14000, 2: 9500, 3: 18500}
_START_STREAM_K = {1: 15000, 3: 25000}
_START_SPLIT = {1: 0, 2: 10000}
_READ_SUMMARY = 2000  # for each head

_KernelFor = Callable[[dict[str, Size]], Kernel]  # from a `_role`


def _recurrent_kernel(repairs: bool) -> Kernel:
    """With `repairs` it follows a chunked kernel, and only a call with seq_idx launches it."""
    blocks = SEQUENCES * HEADS * ceil_div(HEAD_DIM, 4)
    grid = where(given("seq_idx"), blocks, 0) if repairs else blocks
    return Kernel("mamba/ssd/recurrent.cu.j2", grid=grid, block=32, define={"ROWS": 4, "REPAIRS": repairs})


def _chunked(name: str, kernels: list[Kernel], define: dict[str, Size], **options: Any) -> Variant:
    define = {"SEQUENCES": SEQUENCES, "SPLIT": False, "STREAM_K": False} | define
    return Variant(name, kernels, define=define, **options)


def _parts(blocks: Size, room: Size) -> Size:
    """Into how many parts to cut each sequence, if whole ones give `blocks` blocks and the GPU has `room` for more."""
    return minimum(room // maximum(blocks, 1), MEAN_LENGTH // 512, 32)


def _role(output: bool, parts: Size = 1, part_pieces: Size = 1, pieces: Size = 1) -> dict[str, Size]:
    """A sequence is cut into `pieces`. A kernel takes its first `parts` runs of `part_pieces`, to scan or summarise."""
    return {"OUTPUT": output, "PARTS": parts, "PART_PIECES": part_pieces, "PIECES": pieces}


def _whole(name: str, kernel: _KernelFor, **choice: Size) -> Variant:
    return _chunked(name, [kernel(_role(True))], {}, **choice)


class _Cut(NamedTuple):
    parts: Size
    part_pieces: Size = 1


def _split(name: str, summary: _KernelFor, scan: _KernelFor, cut: _Cut, **choice: Size) -> Variant:
    """First summarise the pieces of each part but the last; then every part can be scanned at once."""
    parts, part_pieces = maximum(cut.parts, 2), cut.part_pieces
    pieces, summaries = parts * part_pieces, (parts - 1) * part_pieces
    scratch = {
        "piece_states": Tensor(f32, SEQUENCES, HEADS, summaries, HEAD_DIM, STATE_DIM),
        "piece_decays": Tensor(f32, SEQUENCES, HEADS, summaries),
    }
    kernels = [summary(_role(False, summaries, 1, pieces)), scan(_role(True, parts, part_pieces, pieces))]
    return _chunked(name, kernels, {"SPLIT": True}, scratch=scratch, **choice)


def _mma_kernel(role: dict[str, Size]) -> Kernel:
    width = where(STATE_DIM > 128, WIDTH, ceil_div(STATE_DIM, 16) * 16)
    return Kernel(
        "mamba/ssd/mma.cu.j2",
        grid=ALL_SLICES * role["PARTS"],
        block=2 * CHANNELS,
        shared="Stages",
        min_blocks=where(STATE_DIM > 128, 2, 3),
        define=role | {"WIDTH": width, "CHANNELS": CHANNELS, "ALIGNED": ALIGNED, "SHARED_SCORES": _SHARED_SCORES},
    )


def _with_scores(scan: Variant) -> Variant:
    grid = where(_SHARED_SCORES, ceil_div(BATCH * ceil_div(LENGTH, 16) * GROUPS, 4), 0)
    kernel = Kernel("mamba/ssd/scores.cu.j2", grid=grid, block=128, define={"ALIGNED": ALIGNED})
    scratch = {**scan.scratch, "scores": Tensor(f32, where(_SHARED_SCORES, BATCH, 0), LENGTH, GROUPS, 16)}
    return dataclasses.replace(scan, kernels=[kernel, *scan.kernels], scratch=scratch)


def _mma_variants() -> list[Variant]:
    when = (STATE_DIM <= 256) & ((ARCH >= 80) | T.among(f16))
    parts = _parts(ALL_SLICES, 3 * SM_COUNT)
    split = _split("mma_split", _mma_kernel, _mma_kernel, _Cut(parts), when=when, prefer=parts >= 3)
    return [_with_scores(split), _with_scores(_whole("mma", _mma_kernel, when=when))]


def _blocks(heads: int) -> Size:
    return SEQUENCES * GROUPS * ceil_div(HEADS // GROUPS * SLICES, heads)


def _hopper_kernel(heads: int, role: dict[str, Size], extra_blocks: Size = 0) -> Kernel:
    arrays = ("x", "B", "C", "z", "y") if role["OUTPUT"] else ("x", "B")
    return Kernel(
        "mamba/ssd/hopper.cu.j2",
        grid=_blocks(heads) * role["PARTS"] + extra_blocks,
        block=128 * (heads + 1),
        shared="Shared",
        min_blocks=1,
        define=role | {"BLOCK_HEADS": heads, "WIDTH": WIDTH, "SHARED_ROOM": SHARED_LIMIT},
        maps={f"{name.lower()}_map": TensorMap(name, box=(1, 64, 1, 64), swizzle=128) for name in arrays},
    )


def _block_cycles(heads: int) -> Size:
    return _CHUNKS * _SCAN_CHUNK[heads] + _START_BLOCK[heads]


def _hopper_whole(name: str, heads: int, when: Size, prefer: Size) -> Variant:
    in_waves = ceil_div(_blocks(heads), SM_COUNT) * _block_cycles(heads)
    # Packed sequences differ in length, so their blocks form no waves, and a long one ends half a block's time late.
    packed_block = _CHUNKS * _SCAN_CHUNK[heads] + _START_PACKED_BLOCK[heads]
    ragged = (2 * maximum(_blocks(heads), SM_COUNT) + SM_COUNT) * packed_block // (2 * SM_COUNT)
    cycles = where(PACKED & (SEQUENCES > 1), ragged, in_waves)
    return _whole(name, partial(_hopper_kernel, heads), when=when, prefer=prefer, cost=cycles)


def _hopper_stream_k(name: str, heads: int, when: Size, prefer: Size) -> Variant:
    jobs, cuts = _blocks(heads), stream_k.cuts(_blocks(heads))
    # Blocks that are out of step share fewer of their loads, which costs a sixteenth.
    cycles = maximum(jobs, SM_COUNT) * _block_cycles(heads) * 17 // (16 * SM_COUNT) + _START_STREAM_K[heads]
    kernels, define = [_hopper_kernel(heads, _role(True), cuts)], {"STREAM_K": True, "JOBS": jobs, "CUTS": cuts}
    return _chunked(
        name, kernels, define, scratch=stream_k.counters(jobs), when=when & ~PACKED, prefer=prefer, cost=cycles
    )


def _hopper_split(name: str, heads: int, summary_heads: int, when: Size, prefer: Size) -> Variant:
    """Parts that fill the GPU, in pieces whose summaries do. The last part starts by reading all the others'."""
    parts = _parts(_blocks(heads), SM_COUNT)
    one, two = (
        _CHUNKS * (_SCAN_CHUNK[heads] + _SUMMARISE_CHUNK[summary_heads] // pieces) // maximum(parts, 1)
        + _READ_SUMMARY * heads * parts * pieces
        for pieces in (1, 2)
    )
    finer = (2 * _blocks(summary_heads) * (parts - 1) <= SM_COUNT) & (two < one)
    cut, cycles = _Cut(parts, where(finer, 2, 1)), where(finer, two, one) + _START_SPLIT[heads]
    summary, scan = partial(_hopper_kernel, summary_heads), partial(_hopper_kernel, heads)
    return _split(name, summary, scan, cut, when=when, prefer=prefer & (parts >= 2), cost=cycles)


def _hopper_variants(states_aligned: Size, with_stream_k: bool) -> list[Variant]:
    """The stream-K variants are named as tuning files know them."""
    usable = (ARCH == 90) & T.among(bf16, f16) & ALIGNED & states_aligned & (BATCH * LENGTH > 0)
    one_head, several = usable & (STATE_DIM <= 256), usable & (STATE_DIM <= 128)
    wide = (HEAD_DIM > 16) | (STATE_DIM > 32)  # a smaller state is mostly padding here, and mma.sync wins
    relays = [_hopper_stream_k("hopper_relay", 1, one_head, wide), _hopper_stream_k("hopper_relay3", 3, several, wide)]
    return [
        _hopper_whole("hopper", 1, one_head, wide),
        _hopper_whole("hopper2", 2, several, wide),
        _hopper_whole("hopper3", 3, several, wide),
        *(relays if with_stream_k else []),
        _hopper_split("hopper_split", 1, 1, one_head, wide),
        _hopper_split("hopper_split2", 2, 3, several, wide),
    ]


def scan_variants(states_aligned: Size, with_stream_k: bool) -> list[Variant]:
    """The kernels that `ssd_scan` and `ssd_prefill` share. The Hopper kernel needs states aligned to 8 bytes."""
    portable = Variant("portable", [_recurrent_kernel(repairs=False)], define={"SEQUENCES": SEQUENCES})
    return [*_hopper_variants(states_aligned, with_stream_k), *_mma_variants(), portable]


def _with_repair(scan: Variant) -> Variant:
    repair = [] if scan.name == "portable" else [_recurrent_kernel(repairs=True)]
    define = {**scan.define, "POOLED": False, "CHECKPOINTED": False}
    return dataclasses.replace(scan, kernels=[*scan.kernels, *repair], define=define)


_STATES_ALIGNED = aligned("final_state", 8) & (~given("initial_state") | aligned("initial_state", 8))
VARIANTS = [_with_repair(scan) for scan in scan_variants(_STATES_ALIGNED, with_stream_k=True)]
