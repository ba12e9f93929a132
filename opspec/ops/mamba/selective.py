"""The recurrence with one decay rate for each channel: its scan and its step."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops import stream_k
from opspec.ops.mamba.step_variants import BATCH, RATES, TOO_MANY_ROWS, T, step_variants
from opspec.spec.arguments import Argument, Flag, Tensor
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import e4m3, f32
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SHARED_LIMIT, SM_COUNT, Dim, Param

LENGTH = Dim("LENGTH", edges=(8, 32), fuzz_max=140)
CHANNELS = Dim("CHANNELS", edges=(16, 64), fuzz_max=70)
STATE_DIM = Dim("STATE_DIM", static=True, min=1, max=256, edges=(8, 16), fuzz_max=40)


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
    idle = ceil_div(blocks, SM_COUNT) * SM_COUNT - blocks  # SMs, during the last wave
    return [
        Variant(
            "split",
            [pack, summarise, carry, resume],
            prefer=(3 * blocks <= SM_COUNT) & (LENGTH >= 512),
            scratch=packed | summaries,
            define=sizes,
        ),
        Variant(
            "relay",  # the stream-K split, under the name that tuning files know
            [pack, scan("stream_k", (blocks + stream_k.cuts(blocks), 1), tiles)],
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


@op(
    inputs=_channel_inputs(BATCH),
    outputs={"y": Tensor(T, BATCH, CHANNELS)},
    variants=step_variants("mamba/step/selective.cu.j2", BATCH, CHANNELS, STATE_DIM, 4),
    requires=[(BATCH * CHANNELS <= 2**31, TOO_MANY_ROWS)],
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
