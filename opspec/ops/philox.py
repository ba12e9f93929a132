"""The draws of `lib/philox.cuh` in NumPy, for references."""

import numpy as np


def philox_bits(index: np.ndarray, seed: int, offset: int = 0) -> np.ndarray:
    """Word 0 of Philox4x32-10, for the counter (index, offset) and the key `seed`."""
    low = 0xFFFFFFFF
    index = np.asarray(index, np.uint64)
    c0, c1 = index & low, index >> 32
    c2, c3 = np.full_like(index, int(offset) & low), np.full_like(index, int(offset) >> 32)
    for round in range(10):
        k0, k1 = (int(seed) + round * 0x9E3779B9) & low, ((int(seed) >> 32) + round * 0xBB67AE85) & low
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & low, (a >> 32) ^ c3 ^ k1, a & low
    return c0.astype(np.uint32)


def philox_uniform(shape: tuple[int, ...], seed: int, offset: int = 0) -> np.ndarray:
    """One f32 for each element in row-major order, strictly between 0 and 1."""
    bits = philox_bits(np.arange(np.prod(shape, dtype=np.int64)), seed, offset)
    return ((2 * (bits >> 9) + 1) * 2.0**-24).astype(np.float32).reshape(shape)
