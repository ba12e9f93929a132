"""Mamba-2's scan as a server runs it: from and to a pool of states, with checkpoints for a prefix cache."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.mamba.ssd_accuracy import magnitudes, state_error, y_error
from opspec.ops.mamba.ssd_arguments import (
    ACTIVATIONS,
    BATCH,
    HEAD_DIM,
    HEADS,
    INDEX,
    INPUTS,
    LENGTH,
    SEQUENCES,
    SHAPE_REQUIRES,
    STATE,
    STATE_DIM,
    STATE_SHAPE,
    X_SHAPE,
    T,
)
from opspec.ops.mamba.ssd_reference import Recurrence, silu
from opspec.ops.mamba.ssd_variants import scan_variants
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Scalar, Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.expr import ceil_div, where
from opspec.spec.formats import bool_, f32, i32, i64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Dim, DType, aligned, given

SLOTS = Dim("POOL_SLOTS", fuzz_max=80)
CHECKPOINTS = Dim("CHECKPOINTS", max=2**20, edges=(32,), fuzz_max=35)  # a warp reads 32 offsets at a time
SLOT = DType("SLOT", i32, i64)
_CHECKPOINTED = given("checkpoint_offsets")
_STORE_THREADS = 128


def _with_store(scan: Variant) -> Variant:
    """The scan leaves its states in scratch, in f32, and one more kernel moves them to the pool."""
    checkpoints = where(_CHECKPOINTED, CHECKPOINTS, 0)
    head_blocks = ceil_div(ceil_div(HEAD_DIM, 4) * ceil_div(STATE_DIM, 4), _STORE_THREADS)
    store = Kernel(
        "mamba/ssd/store.cu.j2",
        grid=SEQUENCES * (1 + checkpoints) * HEADS * head_blocks,
        block=_STORE_THREADS,
        define={"STORED": 1 + checkpoints, "HEAD_BLOCKS": head_blocks, "THREADS": _STORE_THREADS},
    )
    states = {
        "final_state": Tensor(f32, *STATE_SHAPE),
        "checkpoint_states": Tensor(f32, SEQUENCES, checkpoints, *STATE_SHAPE[1:]),
    }
    define = {**scan.define, "POOLED": True, "CHECKPOINTED": _CHECKPOINTED, "has_seq_idx": False}
    return dataclasses.replace(scan, kernels=[*scan.kernels, store], scratch={**scan.scratch, **states}, define=define)


def _distinct_slots(parity: int) -> Values:
    """Sequences get even slots and checkpoints odd ones, so that no two states share one. Some are out of range."""

    def draw(drawn: np.ndarray, rng: np.random.Generator, sizes: Mapping[str, int]) -> np.ndarray:
        choices = rng.permutation(max(drawn.size, sizes[SLOTS.name] // 2) + 1)
        return (2 * choices[: drawn.size] - parity).reshape(drawn.shape)

    return Values(0, 1, shape=draw)


def _is_slot(slot: int, a: Mapping[str, Any]) -> bool:
    return bool(slot != a["pad_slot"] and 0 <= slot < len(a["pool"]))


def _as_scan(a: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the `ssd_scan` that starts from the same states."""
    first = np.zeros((len(a["slots"]), *a["pool"].shape[1:]))
    for sequence, slot in enumerate(a["slots"]):
        if _is_slot(slot, a) and (a["resume"] is None or a["resume"][sequence]):
            first[sequence] = a["pool"][slot]
    return {name: a.get(name) for name in INPUTS} | {"initial_state": first}


def _stored(scan: Recurrence, a: Mapping[str, Any]) -> Iterator[tuple[int, np.ndarray]]:
    """Each slot that is written, with its state."""
    offsets, first = a["checkpoint_offsets"], scan.states_from(scan.arguments["initial_state"])
    for sequence, (row, tokens) in enumerate(scan.spans):
        for taken, state in enumerate(scan.states(first[sequence], row, tokens)):
            due = [a["slots"][sequence]] if taken == len(tokens) else []
            if offsets is not None and taken > 0:
                due += list(a["checkpoint_slots"][sequence, offsets[sequence] == taken])
            yield from ((slot, state) for slot in due if _is_slot(slot, a))


def _y_bound(expected: np.ndarray, **a: Any) -> np.ndarray:
    return y_error(_as_scan(a))


def _pool_bound(expected: np.ndarray, **a: Any) -> np.ndarray:
    """A slot that is not written must not change. One that is has been rounded to its dtype by the reference too."""
    error, terms = np.zeros(expected.shape), magnitudes(_as_scan(a))
    for slot, state in _stored(terms, a):
        rounding = np.spacing(np.abs(expected[slot]).astype(a["pool"].dtype)).astype(np.float64) / 2
        error[slot] = state_error(terms, state) + rounding
    return error


@op(
    inputs={
        "pool": Tensor(STATE, SLOTS, HEADS, HEAD_DIM, STATE_DIM, inplace=True, strided=True, values=ACTIVATIONS),
        **{name: kind for name, kind in INPUTS.items() if name not in ("initial_state", "seq_idx")},
        "slots": Tensor(SLOT, SEQUENCES, values=_distinct_slots(0)),
        "pad_slot": Scalar(i64, values=Values(-1, 2)),
        "resume": Tensor(bool_, SEQUENCES, optional=True),
        "checkpoint_offsets": Tensor(
            INDEX, SEQUENCES, CHECKPOINTS, optional=True, values=Indices(LENGTH + 1, stray=True)
        ),
        "checkpoint_slots": Tensor(SLOT, SEQUENCES, CHECKPOINTS, optional=True, values=_distinct_slots(1)),
    },
    outputs={"y": Tensor(T, *X_SHAPE)},
    variants=[_with_store(scan) for scan in scan_variants(aligned("pool", 8), with_stream_k=False)],
    requires=[
        *SHAPE_REQUIRES,
        (
            (_CHECKPOINTED & given("checkpoint_slots")) | ~(_CHECKPOINTED | given("checkpoint_slots")),
            "checkpoint_offsets and checkpoint_slots come together",
        ),
    ],
    compare={"y": Within(bound=_y_bound), "pool": Within(bound=_pool_bound)},
    flops=4 * BATCH * LENGTH * HEADS * HEAD_DIM * STATE_DIM,
    example={"BATCH": 1, "LENGTH": 4096, "HEADS": 80, "HEAD_DIM": 64, "GROUPS": 1, "STATE_DIM": 128},
)
def ssd_prefill(
    pool: np.ndarray,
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
    cu_seqlens: np.ndarray | None = None,
    slots: np.ndarray,
    pad_slot: int = -1,
    resume: np.ndarray | None = None,
    checkpoint_offsets: np.ndarray | None = None,
    checkpoint_slots: np.ndarray | None = None,
) -> np.ndarray:
    """Return `ssd_scan`'s y, taking each sequence's state from `pool[slots[s]]` and leaving its final one there.

    Where `resume[s]` is false, the sequence starts from zeros. Its state after `checkpoint_offsets[s, k]` tokens, from
    1 to all, is also stored in `pool[checkpoint_slots[s, k]]`. A slot equal to `pad_slot` or out of range is neither
    read nor written; the others must be distinct.
    """
    arguments = dict(locals())
    scan = Recurrence(**_as_scan(arguments))
    for slot, state in _stored(scan, arguments):
        pool[slot] = state
    return scan.scan()[0] * silu(z)
