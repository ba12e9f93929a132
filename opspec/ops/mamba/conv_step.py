"""The causal convolution while decoding: new tokens against a state that holds the latest inputs."""

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.conv_arguments import BATCH, CHANNELS, FILTER, INDEX, WIDTH, convolve
from opspec.ops.mamba.layer_parts import T, all_aligned, sigmoid
from opspec.spec.arguments import Argument, Scalar, Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.expr import Size, ceil_div
from opspec.spec.formats import bf16, f16, f32, i32, i64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Dim, DType, Param, given, stride

SLOTS = Dim("SLOTS", fuzz_max=4)
KEPT = Dim("KEPT", static=True, min=1, fuzz_max=6)
TOKENS = Dim("TOKENS", fuzz_max=7)
STATE = DType("STATE", bf16, f16, f32)
BLOCK_DIM = Param("BLOCK_DIM", (64, 128, 256), default=128)

_ITEMS = 4
_SLOTS: dict[str, Argument] = {
    "slots": Tensor(INDEX, BATCH, optional=True, values=Indices(SLOTS, distinct=True, stray=True)),
    "pad_slot": Scalar(i64, values=Values(-1, 2)),
}
_POSITIONS = Tensor(DType("POSITION", i32, i64), BATCH, optional=True, values=Values(-3, 40))
_REQUIRES = [
    (KEPT >= WIDTH - 1, "The state must hold at least WIDTH - 1 tokens"),
    (given("slots") | (SLOTS == BATCH), "Without slots, state needs one row for each row of x"),
    (BATCH * CHANNELS <= 2**31, "One step takes at most 2**31 channels over the whole batch: split the batch"),
]
_EXAMPLE = {"BATCH": 128, "SLOTS": 128, "CHANNELS": 5376, "WIDTH": 4, "KEPT": 3}


def _variants(channels_first: bool, **define: Size) -> list[Variant]:
    def variant(name: str, items: int, when: Size = True) -> Variant:
        grid = ceil_div(BATCH * CHANNELS // items, BLOCK_DIM)
        kernel = Kernel("mamba/conv/step.cu.j2", grid=grid, block=BLOCK_DIM, pdl=True)
        sizes = {"THREAD_CHANNELS": items, "CHANNELS_FIRST": channels_first, **define}
        return Variant(name, [kernel], when=when, define=sizes)

    whole = all_aligned("state", "x", "weight", "y", optional=("bias",)) & (CHANNELS % _ITEMS == 0)
    return [*([] if channels_first else [variant("vectorised", _ITEMS, whole)]), variant("portable", 1)]


def _advance(
    state: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    silu: bool,
    slots: np.ndarray | None,
    pad_slot: int,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    """For `state` of [slots, kept, channels] and `x` of [batch, tokens, channels]."""
    y, kept, tokens = np.zeros(x.shape), state.shape[1], x.shape[1]
    for row, slot in enumerate(range(len(x)) if slots is None else slots):
        if slots is not None and (slot == pad_slot or not 0 <= slot < len(state)):
            continue
        oldest = 0 if positions is None else int(positions[row]) % kept
        inputs = np.concatenate([np.roll(state[slot], -oldest, axis=0).astype(np.float64), x[row].astype(np.float64)])
        total = convolve(inputs[kept - weight.shape[1] + 1 :], weight, bias)
        y[row] = total * sigmoid(total) if silu else total
        state[slot] = np.roll(inputs[-kept:], 0 if positions is None else oldest + tokens, axis=0)
    return y


@op(
    inputs={
        "state": Tensor(STATE, SLOTS, KEPT, CHANNELS, inplace=True, strided=True),
        "x": Tensor(T, BATCH, CHANNELS, strided=True),
        **FILTER,
        **_SLOTS,
    },
    outputs={"y": Tensor(T, BATCH, CHANNELS)},
    variants=_variants(False, TOKENS=1, TOKEN_STRIDE=0, RING=False),
    requires=_REQUIRES,
    example=_EXAMPLE,
)
def causal_conv1d_step(
    state: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool = False,
    slots: np.ndarray | None = None,
    pad_slot: int = -1,
) -> np.ndarray:
    """Return `causal_conv1d`'s result for one more token, and move that token into `state`, in place.

    A state holds its sequence's latest `KEPT` inputs, oldest first. A final state of `causal_conv1d` is one.
    With `slots`, all distinct, row `b` uses `state[slots[b]]`; a slot equal to `pad_slot` or out of range gives zeros
    and changes nothing.
    """
    return _advance(state, x[:, None], weight, bias, silu, slots, pad_slot)[:, 0]


_SEVERAL: dict[str, Argument] = {
    "x": Tensor(T, BATCH, TOKENS, CHANNELS, strided=True),
    **FILTER,
    **_SLOTS,
    "positions": _POSITIONS,
}


@op(
    inputs={"state": Tensor(STATE, SLOTS, KEPT, CHANNELS, inplace=True, strided=True), **_SEVERAL},
    outputs={"y": Tensor(T, BATCH, TOKENS, CHANNELS)},
    variants=_variants(False, TOKEN_STRIDE=stride("x", 1), RING=given("positions")),
    requires=_REQUIRES,
    example=_EXAMPLE | {"TOKENS": 1},
)
def causal_conv1d_steps(
    state: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool = False,
    slots: np.ndarray | None = None,
    pad_slot: int = -1,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    """As `causal_conv1d_step`, for several tokens of each row.

    With `positions` a state is a ring, in which the row's token `t` overwrites entry `(positions[row] + t) % KEPT`.
    """
    return _advance(state, x, weight, bias, silu, slots, pad_slot, positions)


@op(
    inputs={"state": Tensor(STATE, SLOTS, CHANNELS, KEPT, inplace=True, strided=True), **_SEVERAL},
    outputs={"y": Tensor(T, BATCH, TOKENS, CHANNELS)},
    variants=_variants(True, TOKEN_STRIDE=stride("x", 1), RING=given("positions")),
    requires=_REQUIRES,
    example=_EXAMPLE | {"TOKENS": 1, "KEPT": 4},
)
def causal_conv1d_steps_by_channel(
    state: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool = False,
    slots: np.ndarray | None = None,
    pad_slot: int = -1,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    """As `causal_conv1d_steps`, for a state that keeps each channel's inputs together, as transformers' cache does."""
    return _advance(state.swapaxes(1, 2), x, weight, bias, silu, slots, pad_slot, positions)
