"""Attention in NumPy, for the references. Sums are in f64, and each stage's result is rounded to f32."""

from collections.abc import Iterator

import numpy as np


def logits(query: np.ndarray, keys: np.ndarray) -> np.ndarray:
    dots = np.einsum("...d,...td->...t", query.astype(np.float64), keys.astype(np.float64))
    return np.asarray(dots / np.sqrt(query.shape[-1]), np.float32)


def softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float32)
    exponentials = np.exp((logits - logits.max(axis=-1, keepdims=True, initial=-np.inf)).astype(np.float64))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True), np.float32)


def aggregate(probabilities: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.einsum("...t,...td->...d", probabilities.astype(np.float64), values.astype(np.float64))
    return np.asarray(sums, np.float32)


def each_query(lengths: np.ndarray, least: int = 0) -> Iterator[tuple[tuple[int, ...], slice]]:
    """Each query's index, and the tokens that it sees."""
    return ((index, slice(max(int(length), least))) for index, length in np.ndenumerate(lengths))


def summing_error(terms: int, *factors: np.ndarray) -> float:
    """The most that the order of an f64 sum of products can matter. Padding need not be finite, and has no part."""
    largest = [np.abs(factor.astype(np.float64)).max(initial=0, where=np.isfinite(factor)) for factor in factors]
    return terms**2 * 2.0**-53 * float(np.prod(largest))
