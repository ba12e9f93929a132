"""Small calls of `ssd_scan`, for the simulator."""

import itertools

import numpy as np
from ml_dtypes import bfloat16

# Relative to the whole result. A few roundings of tensor cores' operands, and one of the result, mostly cancel.
TOLERANCE = {np.float32: 1e-6, np.float16: 6e-4, bfloat16: 5e-3}


def arguments(lengths, dtype=bfloat16, heads=2, p=16, groups=1, n=16, seed=0):
    """Packed sequences with every option. x, B and C are slices of one projection."""
    rng, length = np.random.default_rng(seed), sum(lengths)

    def normal(*shape, dtype=np.float32):
        return rng.standard_normal(shape).astype(dtype)

    projection = normal(1, length, heads * p + 2 * groups * n, dtype=dtype)
    x, B, C = np.split(projection, [heads * p, heads * p + groups * n], axis=2)
    return {
        "x": x.reshape(1, length, heads, p),
        "dt": normal(1, length, heads),
        "A": -np.exp(normal(heads)),
        "B": B.reshape(1, length, groups, n),
        "C": C.reshape(1, length, groups, n),
        "D": normal(heads, p),
        "z": normal(1, length, heads, p, dtype=dtype),
        "dt_bias": normal(heads) - 4,
        "dt_softplus": True,
        "initial_state": normal(len(lengths), heads, p, n),
        "cu_seqlens": np.array([0, *itertools.accumulate(lengths)], np.int32),
    }


def tokens(a, index):
    return a | {name: a[name][:, index] for name in ("x", "dt", "B", "C", "z")}


def assert_close(results, expected, dtype, tolerance=None):
    for result, exact in zip(results, expected, strict=True):
        result, exact = result.astype(np.float64), exact.astype(np.float64)
        assert result.shape == exact.shape
        assert np.linalg.norm(result - exact) <= (tolerance or TOLERANCE[dtype]) * np.linalg.norm(exact)


def by_seq_idx(a):
    """The same sequences, marked by seq_idx. Only the first can start from a state."""
    lengths = np.diff(a["cu_seqlens"])
    marks = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]
    return a | {"cu_seqlens": None, "seq_idx": marks, "initial_state": a["initial_state"][:1]}
