"""Mamba-2, `h = exp(step * A) h + step * x B` and `y = C . h + D x`: the per-channel scan, and both steps."""

import math
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops import stream_k
from opspec.spec.arguments import Argument, Flag, Scalar, Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import bf16, e4m3, f16, f32, i32, i64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SHARED_LIMIT, SM_COUNT, Dim, DType, Maybe, Param, aligned, given

BATCH = Dim("BATCH", fuzz_max=3)
LENGTH = Dim("LENGTH", edges=(8, 32), fuzz_max=140)
CHANNELS = Dim("CHANNELS", edges=(16, 64), fuzz_max=70)
STATE_DIM = Dim("STATE_DIM", static=True, min=1, max=256, edges=(8, 16), fuzz_max=40)
T = DType("T", f32, bf16, f16)
RATES = Values(high=0.0, scales=(0.01, 16.0))

BLOCK_DIM = Param("BLOCK_DIM", (64, 128, 256), default=128)
_TOO_MANY_ROWS = "One step takes at most 2**31 channels over the whole batch: split the batch"


def _channel_inputs(*tokens: Dim) -> dict[str, Argument]:
    return {
        "u": Tensor(T, *tokens, CHANNELS, strided=True),
        "dt": Tensor(T, *tokens, CHANNELS, strided=True),
        "A": Tensor(f32, CHANNELS, values=RATES),
        "B": Tensor(T, *tokens, STATE_DIM, strided=True),
        "C": Tensor(T, *tokens, STATE_DIM, strided=True),
        "D": Tensor(f32, CHANNELS),
        "state": Tensor(f32, BATCH, CHANNELS, STATE_DIM, inplace=True),
        "fp8_input": Flag(),
    }


def _advance_channels(h: np.ndarray, u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, fp8_input: bool) -> Any:
    """Take the f64 state `h` through one token, and return its y."""
    u, dt, A, B, C, D = (np.asarray(v, np.float64) for v in (e4m3.round(u) if fp8_input else u, dt, A, B, C, D))
    step = np.logaddexp(0, dt)
    h[...] = np.exp(step * A)[..., None] * h + (step * u)[..., None] * B[:, None]
    return (h * C[:, None]).sum(axis=-1) + D * u


def _scan_variants() -> list[Variant]:
    """The layout of shared memory is that of tile.cuh."""
    tile_channels = Param("TILE_CHANNELS", (32, 64), default=64)
    slices = ceil_div(STATE_DIM, 8)
    stage_bytes = 512 * slices + 16 * tile_channels * T.size + 256  # these two are for one chunk of 8 tokens
    exchange_bytes = 72 * tile_channels + 256
    # A large state takes nearly all of a thread's registers, which only a block of 256 threads can have.
    room = minimum(SHARED_LIMIT // (2 * stage_bytes + exchange_bytes), where(slices > 16, 2, 4))
    tile_chunks = where(room >= 4, 4, where(room >= 2, 2, 1))
    stages = minimum(3, (SHARED_LIMIT // tile_chunks - exchange_bytes) // stage_bytes)
    shared = tile_chunks * (stages * stage_bytes + exchange_bytes)

    tiles = ceil_div(LENGTH, 8 * tile_chunks)
    chunks = tiles * tile_chunks
    blocks = BATCH * ceil_div(CHANNELS, tile_channels)
    segment_tiles = maximum(1, ceil_div(tiles, maximum(3, SM_COUNT // maximum(1, blocks))))
    segments = ceil_div(tiles, segment_tiles)

    def scan(name: str, grid: tuple[Size, Size], length: Size) -> Kernel:
        tiling = {"TILE_CHUNKS": tile_chunks, "STAGES": stages, "SHARED_BYTES": shared, "SEGMENT_TILES": length}
        return Kernel(
            "mamba/selective/scan.cu.j2",
            grid=grid,
            block=(2 + tile_chunks) * tile_channels,
            shared=shared,
            min_blocks=1,
            define={"PASS": name, **tiling},
        )

    pack = Kernel("mamba/selective/pack.cu.j2", grid=ceil_div(BATCH * chunks, 4), block=128)
    carry = Kernel(
        "mamba/selective/carry.cu.j2",
        grid=ceil_div(BATCH * CHANNELS * STATE_DIM, 128),
        block=128,
        define={"SEGMENTS": segments},
    )
    packed = {"fragments": Tensor(f32, BATCH, chunks, slices, 128), "overlaps": Tensor(f32, BATCH, chunks, 8, 8)}
    summaries = {
        "carried": Tensor(f32, segments, BATCH, CHANNELS, STATE_DIM),
        "decays": Tensor(f32, segments, BATCH, CHANNELS),
    }
    sizes = {"SLICES": slices, "CHUNKS": chunks}
    summarise, resume = (scan(name, (blocks, segments), segment_tiles) for name in ("summarise", "resume"))
    idle = ceil_div(blocks, SM_COUNT) * SM_COUNT - blocks  # multiprocessors, during the last wave
    return [
        Variant(
            "split",
            [pack, summarise, carry, resume],
            prefer=(3 * blocks <= SM_COUNT) & (LENGTH >= 512),
            scratch=packed | summaries,
            define=sizes,
        ),
        Variant(
            "relay",
            [pack, scan("relay", (blocks + stream_k.cuts(blocks), 1), tiles)],
            prefer=(blocks > SM_COUNT) & (idle * LENGTH > 256 * SM_COUNT),
            scratch=packed | stream_k.counters(blocks),
            define=sizes | {"JOBS": blocks, "CUTS": stream_k.cuts(blocks)},
        ),
        Variant("whole", [pack, scan("whole", (blocks, 1), tiles)], scratch=packed, define=sizes),
    ]


@op(
    inputs=_channel_inputs(BATCH, LENGTH),
    outputs={"y": Tensor(T, BATCH, LENGTH, CHANNELS)},
    variants=_scan_variants(),
    flops=6 * BATCH * LENGTH * CHANNELS * STATE_DIM,
    example={"BATCH": 4, "LENGTH": 4096, "CHANNELS": 2048, "STATE_DIM": 64},
)
def selective_scan(
    u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: Any, *, fp8_input: bool = False
) -> np.ndarray:
    """Run the recurrence over a sequence, with one decay rate per channel; update `state` in place and return y.

    For each token, `step = softplus(dt)`, `h = exp(step * A) h + step * u B` and `y = C . h + D u`. With `fp8_input`,
    `u` is first rounded to e4m3, saturating.
    """
    h, y = state.astype(np.float64), np.empty(u.shape)
    for t in range(u.shape[1]):
        y[:, t] = _advance_channels(h, u[:, t], dt[:, t], A, B[:, t], C[:, t], D, fp8_input)
    state[...] = h
    return y


def _step_variants(
    template: str, items: Size, height: Dim, columns: Dim, size: Size, most_rows: Size | None = None, **define: Size
) -> list[Variant]:
    """For `items` states of `height` rows, whose values have `size` bytes. A team of lanes takes a row of one.

    With `most_rows` it takes that many, which then share their step, unless single rows would not fill the card.
    """

    def variant(name: str, width: Size, rows: Size, when: Size, prefer: Size = True) -> Variant:
        lanes: Size = 32
        for fewer in (16, 8, 4, 2, 1):
            lanes = where(columns <= fewer * width, fewer, lanes)
        kernel = Kernel(template, grid=ceil_div(items * ceil_div(height, rows) * lanes, BLOCK_DIM), block=BLOCK_DIM)
        sizes = {"WIDTH": width, "LANES": lanes, "ROWS": rows, **define}
        return Variant(name, [kernel], when=when, prefer=prefer, define=sizes)

    width, whole_vectors = 16 // size, (columns * size % 16 == 0) & aligned("state", 16)
    single_rows = [variant("vectorised", width, 1, whole_vectors), variant("portable", 1, 1, True)]
    if most_rows is None:
        return single_rows
    full = items * height * columns > 2048 * SM_COUNT * width
    return [variant("several_rows", width, most_rows, whole_vectors, prefer=full), *single_rows]


@op(
    inputs=_channel_inputs(BATCH),
    outputs={"y": Tensor(T, BATCH, CHANNELS)},
    variants=_step_variants("mamba/step/selective.cu.j2", BATCH, CHANNELS, STATE_DIM, 4),
    requires=[(BATCH * CHANNELS <= 2**31, _TOO_MANY_ROWS)],
    flops=6 * BATCH * CHANNELS * STATE_DIM,
    example={"BATCH": 128, "CHANNELS": 5120, "STATE_DIM": 64},
)
def selective_step(
    u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: Any, *, fp8_input: bool = False
) -> np.ndarray:
    """`selective_scan` for one token: the same arguments without the sequence's axis."""
    h = state.astype(np.float64)
    y: np.ndarray = _advance_channels(h, u, dt, A, B, C, D, fp8_input)
    state[...] = h
    return y


SLOTS = Dim("SLOTS", fuzz_max=4)
HEADS = Dim("HEADS", fuzz_max=6)
GROUPS = Dim("GROUPS", min=1, fuzz_max=3)
HEAD_DIM = Dim("HEAD_DIM", static=True, min=1, edges=(4,), fuzz_max=20)
HEAD_STATE_DIM = Dim("STATE_DIM", static=True, min=1, edges=(8, 128), fuzz_max=140)
STATE = DType("STATE", f32, bf16, f16)


@op(
    inputs={
        "state": Tensor(STATE, SLOTS, HEADS, HEAD_DIM, HEAD_STATE_DIM, inplace=True, strided=True),
        "x": Tensor(T, BATCH, HEADS, HEAD_DIM, strided=True),
        "dt": Tensor(DType("DT", f32, T), BATCH, HEADS, strided=True),
        "A": Tensor(DType("RATE", f32, T), HEADS, values=RATES),
        "B": Tensor(T, BATCH, GROUPS, HEAD_STATE_DIM, strided=True),
        "C": Tensor(T, BATCH, GROUPS, HEAD_STATE_DIM, strided=True),
        "D": Tensor(DType("SKIP", f32, T), HEADS, Maybe(HEAD_DIM), optional=True),
        "z": Tensor(T, BATCH, HEADS, HEAD_DIM, strided=True, optional=True),
        "dt_bias": Tensor(DType("BIAS", f32, T), HEADS, optional=True),
        "dt_softplus": Flag(),
        "dt_limit": Scalar(f32, count=2, values=Values(low=0.0)),
        "slots": Tensor(
            DType("INDEX", i32, i64), BATCH, optional=True, values=Indices(SLOTS, distinct=True, stray=True)
        ),
        "pad_slot": Scalar(i64, values=Values(-1, 2)),
    },
    outputs={"y": Tensor(T, BATCH, HEADS, HEAD_DIM)},
    variants=_step_variants(
        "mamba/step/ssd.cu.j2",
        BATCH * HEADS,
        HEAD_DIM,
        HEAD_STATE_DIM,
        STATE.size,
        most_rows=4,
        HEADS_PER_GROUP=HEADS // GROUPS,
    ),
    requires=[
        (HEADS % GROUPS == 0, "Each group serves the same number of heads"),
        (given("slots") | (SLOTS == BATCH), "Without slots, state needs one row for each row of x"),
        (BATCH * HEADS * HEAD_DIM <= 2**31, _TOO_MANY_ROWS),
    ],
    flops=6 * BATCH * HEADS * HEAD_DIM * HEAD_STATE_DIM,
    bytes_moved=2 * BATCH * HEADS * HEAD_DIM * (HEAD_STATE_DIM * STATE.size + T.size),
    example={"BATCH": 128, "SLOTS": 128, "HEADS": 80, "HEAD_DIM": 64, "STATE_DIM": 128, "GROUPS": 1},
)
def ssd_step(
    state: Any,
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    *,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    slots: Any = None,
    pad_slot: int = -1,
) -> np.ndarray:
    """Take each head's `state` through one token, in place, and return y.

    `step = clamp(softplus(dt + dt_bias), *dt_limit)`, the softplus only with `dt_softplus`. Head `h` uses group
    `h // (HEADS / GROUPS)` of `B` and `C`. With `z`, y is multiplied by `silu(z)`. With `slots`, all distinct,
    row `b` uses `state[slots[b]]`; a slot equal to `pad_slot` or out of range gives zeros and changes nothing.
    """
    x, dt, A, B, C = (np.asarray(v, np.float64) for v in (x, dt, A, B, C))
    B, C = (v.repeat(x.shape[1] // v.shape[1], axis=1)[:, :, None] for v in (B, C))
    step = dt if dt_bias is None else dt + dt_bias.astype(np.float64)
    step = np.clip(np.logaddexp(0, step) if dt_softplus else step, *dt_limit)
    y = np.zeros(x.shape)
    for b, slot in enumerate(range(len(x)) if slots is None else slots):
        if slots is not None and (slot == pad_slot or not 0 <= slot < len(state)):
            continue
        h = np.exp(step[b] * A)[:, None, None] * state[slot].astype(np.float64)
        h += (step[b, :, None] * x[b])[..., None] * B[b]
        state[slot], y[b] = h, (h * C[b]).sum(axis=-1)
        if D is not None:
            y[b] += (D if D.ndim == 2 else D[:, None]).astype(np.float64) * x[b]
        if z is not None:
            gate = z[b].astype(np.float64)
            y[b] *= gate * np.exp(-np.logaddexp(0, -gate))
    return y
