"""Mamba-2's scan over heads and groups, in the chunked form of Dao and Gu's state space duality."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Flag, Scalar, Tensor
from opspec.spec.domains import Offsets, Values
from opspec.spec.expr import Size, ceil_div, maximum, minimum, where
from opspec.spec.formats import bf16, f16, f32, i32, i64
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SM_COUNT, Dim, DType, Maybe, aligned, given

BATCH = Dim("BATCH", fuzz_max=2)
LENGTH = Dim("LENGTH", max=2**31 - 256, edges=(16, 64), fuzz_max=330)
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


def _parts(blocks: Size, room: Size) -> Size:
    """Into how many parts to cut each sequence, if whole ones give `blocks` blocks and the card has `room` for more."""
    return minimum(room // maximum(blocks, 1), MEAN_LENGTH // 512, 32)


def _chunked(
    name: str, kernel: Callable[[bool, Size], Kernel], *, when: Size, prefer: Size = True, parts: Size | None = None
) -> Variant:
    """A variant that scans whole sequences, or with `parts` first summarises each part but the last."""
    count = 1 if parts is None else maximum(parts, 2)
    define = {"SEQUENCES": SEQUENCES, "PARTS": count, "SPLIT": parts is not None}
    if parts is None:
        return Variant(name, [kernel(True, 1)], when=when, prefer=prefer, define=define)
    scratch = {
        "part_states": Tensor(f32, SEQUENCES, HEADS, count - 1, HEAD_DIM, STATE_DIM),
        "part_decays": Tensor(f32, SEQUENCES, HEADS, count - 1),
    }
    kernels = [kernel(False, count - 1), kernel(True, count)]
    return Variant(name, kernels, when=when, prefer=prefer, scratch=scratch, define=define)


def _mma_kernel(output: bool, parts: Size) -> Kernel:
    width = where(STATE_DIM > 128, WIDTH, ceil_div(STATE_DIM, 16) * 16)
    channels = where(HEAD_DIM <= 16, 16, where(HEAD_DIM <= 32, 32, 64))
    stage = 16 * T.size * (2 * (width + 8) + (1 + GATED) * (channels + 8))
    stages = minimum(maximum(48_000 // stage, 2), 4)
    return Kernel(
        "ssd/mma.cu.j2",
        grid=ALL_SLICES * parts,
        block=2 * channels,
        shared=stages * stage,
        define={"OUTPUT": output, "WIDTH": width, "CHANNELS": channels, "STAGES": stages, "ALIGNED": ALIGNED},
    )


def _mma_variants() -> list[Variant]:
    when = (STATE_DIM <= 256) & ((ARCH >= 80) | T.among(f16))
    parts = _parts(ALL_SLICES, 3 * SM_COUNT)
    return [
        _chunked("mma_split", _mma_kernel, when=when, prefer=parts >= 3, parts=parts),
        _chunked("mma", _mma_kernel, when=when),
    ]


_HOPPER_SHARED = 227 * 1024


def _teams(team: int) -> Size:
    return SEQUENCES * GROUPS * ceil_div(HEADS // GROUPS * SLICES, team)


def _hopper_kernel(team: int) -> Callable[[bool, Size], Kernel]:
    def kernel(output: bool, parts: Size) -> Kernel:
        stage = 128 * (2 * WIDTH + team * 64 * (1 + GATED) if output else WIDTH + team * 64)
        # The rest of `Shared` in hopper_shared.cuh: two slots of `mix`, the tables and the barriers.
        rest = (team * 16384 if output else 0) + (10240 if team == 1 else team * 3072) + 1024
        stages = minimum((_HOPPER_SHARED - rest) // stage, 5)
        shared = stages * stage + rest
        arrays = ("x", "B", "C", "z", "y") if output else ("x", "B")
        return Kernel(
            "ssd/hopper.cu.j2",
            grid=_teams(team) * parts,
            block=128 * (team + 1),
            shared=shared,
            min_blocks=1,
            define={"OUTPUT": output, "TEAM": team, "WIDTH": WIDTH}
            | {"STAGES": stages, "SLOTS": 2, "SHARED_BYTES": shared},
            maps={f"{name.lower()}_map": TensorMap(name, box=(1, 64, 1, 64), swizzle=128) for name in arrays},
        )

    return kernel


def _hopper_variants() -> list[Variant]:
    usable = (
        (ARCH == 90)
        & T.among(bf16, f16)
        & ALIGNED
        & (aligned("final_state", 8) & (~given("initial_state") | aligned("initial_state", 8)))
        & (BATCH * LENGTH > 0)
    )
    when = {team: usable & ((256 if team == 1 else 128) >= STATE_DIM) for team in (1, 2, 3)}
    # Times, in hundreds of cycles. A larger team takes longer over a chunk, but less for each slice; and the last part
    # starts by reading the summaries of all the others.
    scan, summary, chunks = {1: 18, 2: 31, 3: 44}, {1: 10, 3: 23}, ceil_div(MEAN_LENGTH, 64)
    whole = {team: ceil_div(_teams(team), SM_COUNT) * chunks * time for team, time in scan.items()}
    parts = {team: _parts(_teams(team), SM_COUNT) for team in summary}
    split = {
        team: chunks * (scan[team] + summary[team]) // maximum(parts[team], 1) + 20 * team * parts[team]
        for team in summary
    }
    split_pays = (parts[3] >= 2) & (split[3] < minimum(split[1], whole[1], whole[2]))
    wide_enough = (HEAD_DIM > 16) | (STATE_DIM > 32)  # a smaller state is mostly padding here, and mma.sync wins
    return [
        _chunked(name, _hopper_kernel(team), when=when[team], prefer=wide_enough & prefer, parts=count)
        for name, team, count, prefer in (
            ("hopper_split3", 3, parts[3], split_pays),
            ("hopper_split", 1, parts[1], parts[1] >= 2),
            ("hopper3", 3, None, whole[3] < minimum(whole[1], whole[2])),
            ("hopper2", 2, None, whole[2] < whole[1]),
            ("hopper", 1, None, True),
        )
    ]


_RECURRENT = Variant(
    "portable",
    [Kernel("ssd/recurrent.cu.j2", grid=SEQUENCES * HEADS * ceil_div(HEAD_DIM, 4), block=32)],
    define={"SEQUENCES": SEQUENCES, "ROWS": 4},
)


def _recurrence(
    x: np.ndarray,
    dt: np.ndarray,
    A: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    D: np.ndarray | None,
    dt_bias: np.ndarray | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    initial_state: np.ndarray | None,
    cu_seqlens: np.ndarray | None,
    magnitudes: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The ungated outputs and the final states, in f64. With `magnitudes`, every term counts as its absolute value."""

    def wide(array: np.ndarray) -> np.ndarray:
        return np.abs(array.astype(np.float64)) if magnitudes else array.astype(np.float64)

    batch, length, heads, channels = x.shape
    step = dt.astype(np.float64) + (0 if dt_bias is None else dt_bias.astype(np.float64))
    step = np.minimum(np.maximum(np.logaddexp(step, 0) if dt_softplus else step, dt_limit[0]), dt_limit[1])
    decay, step, x = np.exp(step * A.astype(np.float64)), wide(step), wide(x)
    B, C = (wide(array).repeat(heads // array.shape[2], axis=2) for array in (B, C))
    skip = 0 if D is None else wide(D).reshape(heads, -1)
    if cu_seqlens is None:
        spans = [(row, range(length)) for row in range(batch)]
    else:
        spans = [(0, range(*ends)) for ends in itertools.pairwise(cu_seqlens.clip(0, length))]

    y = np.zeros(x.shape)
    states = np.zeros((len(spans), heads, channels, B.shape[3])) if initial_state is None else wide(initial_state)
    for h, (row, tokens) in zip(states, spans, strict=True):
        for t in tokens:
            h *= decay[row, t, :, None, None]
            h += (step[row, t, :, None] * x[row, t])[:, :, None] * B[row, t, :, None, :]
            y[row, t] = (h @ C[row, t, :, :, None])[..., 0] + skip * x[row, t]
    return y, states


def _silu(z: np.ndarray | None) -> np.ndarray | float:
    return 1.0 if z is None else z.astype(np.float64) * np.exp(-np.logaddexp(-z.astype(np.float64), 0))


def _error_bound(result: int) -> Within:
    """Tensor cores take operands rounded to x's dtype, so each term is off by a few roundings, or by an underflow."""

    def bound(expected: np.ndarray, *, A: np.ndarray, z: np.ndarray | None, **arguments: Any) -> np.ndarray:
        x, B, C = (np.abs(arguments[name].astype(np.float64)) for name in ("x", "B", "C"))
        rounding, underflow = {"float16": (2**-9, 2**-19), "bfloat16": (2**-7, 2**-100)}.get(
            arguments["x"].dtype.name, (2**-19, 2**-100)
        )
        # A decay's relative error grows with its exponent; the square root of the decay covers that.
        terms = _recurrence(A=A.astype(np.float64) / 2, magnitudes=True, **arguments)[result]
        lost = underflow * (1 + B.max(initial=0))
        if result == 1:
            return np.asarray(rounding * terms + lost)
        lost = lost * C.sum(axis=-1).max(initial=0) + underflow * x.max(initial=0)
        return np.asarray((rounding * terms + lost) * np.abs(_silu(z)))

    return Within(bound=bound)


_ACTIVATIONS = Values(scales=(0.05, 2))  # so that f16 operands stay in range
_STEPS = Values(scales=(0.01, 4))


@op(
    inputs={
        "x": Tensor(T, BATCH, LENGTH, HEADS, HEAD_DIM, strided=True, values=_ACTIVATIONS),
        "dt": Tensor(DType("DT", f32, T), BATCH, LENGTH, HEADS, strided=True, values=_STEPS),
        "A": Tensor(DType("AT", f32, T), HEADS, values=Values(high=0, scales=(0.001, 30))),
        "B": Tensor(T, BATCH, LENGTH, GROUPS, STATE_DIM, strided=True, values=_ACTIVATIONS),
        "C": Tensor(T, BATCH, LENGTH, GROUPS, STATE_DIM, strided=True, values=_ACTIVATIONS),
        "D": Tensor(DType("SKIP", f32, T), HEADS, Maybe(HEAD_DIM), optional=True, values=_ACTIVATIONS),
        "z": Tensor(T, BATCH, LENGTH, HEADS, HEAD_DIM, optional=True, strided=True, values=_ACTIVATIONS),
        "dt_bias": Tensor(DType("BIAS", f32, T), HEADS, optional=True, values=Values(scales=(0.01, 1))),
        "dt_softplus": Flag(),
        "dt_limit": Scalar(f32, count=2, values=Values(0, 10, scales=(0.01, 4))),
        "initial_state": Tensor(f32, SEQUENCES, HEADS, HEAD_DIM, STATE_DIM, optional=True, values=_ACTIVATIONS),
        "cu_seqlens": Tensor(DType("INDEX", i32, i64), BOUNDS, optional=True, values=Offsets(LENGTH, padded=True)),
    },
    outputs={
        "y": Tensor(T, BATCH, LENGTH, HEADS, HEAD_DIM),
        "final_state": Tensor(f32, SEQUENCES, HEADS, HEAD_DIM, STATE_DIM),
    },
    variants=[*_hopper_variants(), *_mma_variants(), _RECURRENT],
    requires=[
        (HEADS % GROUPS == 0, "Each group serves the same number of heads"),
        (~PACKED | (BATCH == 1), "Packed sequences come as one row"),
        (~PACKED | (BOUNDS > 1) | (LENGTH == 0), "cu_seqlens must hold a sequence for the tokens"),
    ],
    compare={"y": _error_bound(0), "final_state": _error_bound(1)},
    flops=4 * BATCH * LENGTH * HEADS * HEAD_DIM * STATE_DIM,
    example={"BATCH": 1, "LENGTH": 16384, "HEADS": 80, "HEAD_DIM": 64, "GROUPS": 1, "STATE_DIM": 128},
)
def ssd_scan(
    x: np.ndarray,
    dt: np.ndarray,
    A: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    D: np.ndarray | None = None,
    *,
    z: np.ndarray | None = None,
    dt_bias: np.ndarray | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: np.ndarray | None = None,
    cu_seqlens: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Scan each sequence with `h = exp(δ A) h + δ x B` and `y = C·h + D x`; return `y` and the final states `h`.

    `δ = clamp(softplus(dt + dt_bias), *dt_limit)`, the softplus only with `dt_softplus`. With `z`, `y` is multiplied
    by `silu(z)`. Head `i` uses group `i // (HEADS / GROUPS)`. With `cu_seqlens`, the one row holds independent
    sequences between those offsets, each with its own state; tokens before the first or after the last give zeros.
    """
    y, states = _recurrence(x, dt, A, B, C, D, dt_bias, dt_softplus, dt_limit, initial_state, cu_seqlens)
    return y * _silu(z), states
