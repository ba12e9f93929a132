"""The rule for scales and codes, which blocks of weights and groups of activations share."""

import numpy as np

from opspec.spec.domains import Values
from opspec.spec.formats import e4m3, f32, find_format

BLOCK = 128  # the side of a block, and the length of a group
ANY_MAGNITUDE = Values(scales=(1e-40, 1e38), special=True)


def multiplier(amax: np.ndarray, dtype: np.dtype, pow2: bool) -> np.ndarray:
    """`s`, which takes a largest magnitude of `amax` to e4m3's largest. `dtype` is that of the op's input."""
    s = np.where(amax == 0, 1, np.float32(e4m3.max) / amax)
    s = np.where(np.isinf(s), np.float32((find_format(dtype) or f32).max), s)
    return np.where(s == 0, s, np.ldexp(np.float32(0.5), np.frexp(s)[1])) if pow2 else s
