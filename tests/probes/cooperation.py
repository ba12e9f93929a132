"""Probes of what several lanes or blocks do together: `wmma`, clusters, and cooperative groups."""

import numpy as np

from tests.probes.catalogue import FORMATS, Map, Probe, integers

TYPES = FORMATS | {"f32": np.float32, "f64": np.float64, "s32": np.int32, "u8": np.uint8}
WMMA = [  # the shape, the types of the factors and of the sums, the layouts of A and B, and the registers of A, B and C
    "m16n16k16 f16 f32 row col 8 8 8",
    "m16n16k16 f16 f16 col row 8 8 4",
    "m32n8k16 f16 f32 col col 8 8 8",
    "m8n32k16 f16 f16 row row 8 8 4",
    "m16n16k16 bf16 f32 row row 4 4 8",
    "m32n8k16 bf16 f32 row col 8 2 8",
    "m8n32k16 bf16 f32 col col 2 8 8",
    "m16n16k8 tf32 f32 row row 4 4 8",
    "m16n16k16 s8 s32 row col 2 2 8",
    "m32n8k16 u8 s32 col row 4 1 8",
    "m8n32k16 s8 s32 row col 1 4 8",
    "m8n8k4 f64 f64 row col 1 1 2",
]


def wmma_probe(form):
    shape, factors, sums, first, second, *counts = form.split()
    m, n, k = (int(size) for size in shape[1:].replace("n", "k").split("k"))
    data, matrices = np.zeros((3, 8192), np.uint8), []
    parts = zip(data, (factors, factors, sums), (first, second, first), ((m, k), (k, n), (m, n)), strict=True)
    for seed, (room, name, layout, extents) in enumerate(parts):
        cells = room.view(TYPES[name])
        cells[:] = np.random.RandomState(seed).randint(0 if name == "u8" else -7, 8, len(cells))
        rows = cells[: len(cells) // 48 * 48].reshape(-1, 48)
        matrices.append((rows if layout == "row" else rows.T)[: extents[0], : extents[1]].astype(np.float64))
    product = (matrices[0] @ matrices[1] + matrices[2]).astype(TYPES[sums])
    variables = {"SHAPE": shape, "TYPE": factors, "SUMS": sums, "FIRST": first, "SECOND": second}
    variables |= dict(zip("ABC", map(int, counts), strict=True)) | {"WIDE": sums == "f64"}
    return Probe(
        f"wmma-{shape}-{factors}-{sums}",
        "wmma",
        data,
        1024 + 32 * 24 * 8,
        product if second == "row" else product.T,
        variables,
    )


def cluster_probe():
    data = np.arange(1000, 1096, dtype=np.uint32)
    return Probe(
        "cluster", "cluster", data, 8 * 32 * 64, in_map=Map((96,), (32,), 4), grid=(4, 2, 1), cluster=(2, 2, 1)
    )


def groups_probe():
    return Probe("groups", "groups", integers(3 * 128, np.int32, 20), 3 * 128 * 64, grid=3, block=128, cooperative=True)


def probes():
    return [*map(wmma_probe, WMMA), cluster_probe(), groups_probe()]
