"""Expert dispatch: send each routed token to one physical copy of its expert, as SGLang's LPLB does."""

import numpy as np

from opspec.operation import op
from opspec.ops.philox import philox_uniform
from opspec.spec.arguments import Scalar, Seed, Tensor
from opspec.spec.domains import Indices, Values
from opspec.spec.expr import Size, ceil_div
from opspec.spec.formats import f32, i32, i64, u64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Axes, Dim, DType, Param, aligned

IDS = Axes("IDS", fuzz_max=600)
E = Dim("E", fuzz_max=12)
MAX_COPIES = Dim("MAX_COPIES", static=True, min=1, edges=(4, 16, 32), fuzz_max=80)
ID = DType("ID", i32, i64)
SLOT = DType("SLOT", i32, i64)
BLOCK_DIM = Param("BLOCK_DIM", (64, 128, 256), default=128)
LANES = Param("LANES", (4, 8), default=4)


def _padded(table: np.ndarray, rng: "np.random.Generator", padding: float) -> np.ndarray:
    """Real tables are mostly padding, and some rows are nothing else."""
    return np.where(rng.random(table.shape) < rng.random((len(table), 1)) * 1.3, padding, table).astype(table.dtype)


def _wide(name: str, vector: int, when: Size) -> Variant:
    kernel = Kernel("dispatch/wide.cu.j2", grid=ceil_div(IDS * LANES, BLOCK_DIM), block=BLOCK_DIM)
    return Variant(name, [kernel], when=when, prefer=MAX_COPIES > 16, define={"VECTOR": vector})


@op(
    inputs={
        "topk_ids": Tensor(ID, IDS, values=Indices(E, stray=True)),
        "log2phy_prob": Tensor(
            f32, E, MAX_COPIES, values=Values(0, special=True, shape=lambda table, rng, _: _padded(table, rng, 0))
        ),
        "log2phy_map": Tensor(
            SLOT, E, MAX_COPIES, values=Values(0, 1000, shape=lambda table, rng, _: _padded(table, rng, -1))
        ),
        "random_vals": Tensor(f32, IDS, optional=True, flat=True, values=Values(0, 1, special=True)),
        "seed": Seed(),
        "offset": Scalar(u64),
    },
    outputs={"out": Tensor(ID, IDS)},
    variants=[
        _wide("wide", 4, (MAX_COPIES % 4 == 0) & aligned("log2phy_prob", 16) & (MAX_COPIES <= 512)),
        _wide("wide_unaligned", 1, MAX_COPIES <= 512),
        Variant("portable", [Kernel("dispatch/narrow.cu.j2", grid=ceil_div(IDS, BLOCK_DIM), block=BLOCK_DIM)]),
    ],
    example={"IDS": 16384, "E": 256, "MAX_COPIES": 288},
)
def dispatch_probability(
    topk_ids: np.ndarray,
    log2phy_prob: np.ndarray,
    log2phy_map: np.ndarray,
    random_vals: np.ndarray | None = None,
    *,
    seed: int | None = None,
    offset: int = 0,
) -> np.ndarray:
    """Send each id to one copy of its expert, drawn in proportion to the expert's row of `log2phy_prob`.

    With `u = r * total` in f32, the copy is the first whose running sum exceeds `u`, or else the last with a positive
    weight; the result is its entry in `log2phy_map`. A row whose total is not positive counts each slot whose map entry
    is at least 0 as 1. An id outside `[0, E)`, or a row with no copy, gives -1. `r` comes from `random_vals`, or is
    drawn in the kernel from `seed` and `offset`.
    """
    if random_vals is None:
        assert seed is not None
        random_vals = philox_uniform(topk_ids.shape, seed, offset)
    ids, r = topk_ids.reshape(-1), random_vals.reshape(-1)
    routed = (ids >= 0) & (ids < len(log2phy_map))
    weights, slots = log2phy_prob[ids[routed]], log2phy_map[ids[routed]]
    weights = np.where(np.cumsum(weights, axis=1)[:, -1:] > 0, weights, slots >= 0)
    running = np.cumsum(weights, axis=1)
    exceeds = running > r[routed, None] * running[:, -1:]
    last_positive = weights.shape[1] - 1 - np.argmax(weights[:, ::-1] > 0, axis=1)
    copy = np.where(exceeds.any(axis=1), np.argmax(exceeds, axis=1), last_positive)
    out = np.full(ids.shape, -1, np.int64)
    out[routed] = np.where(exceeds.any(axis=1) | (weights > 0).any(axis=1), slots[np.arange(len(slots)), copy], -1)
    return out.reshape(topk_ids.shape)
