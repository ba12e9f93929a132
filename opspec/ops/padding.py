"""The input `lengths` of the ops that take padded batches, as `lib/lengths.cuh` reads it."""

import numpy as np

from opspec.spec.arguments import Tensor
from opspec.spec.domains import Indices
from opspec.spec.expr import Size
from opspec.spec.formats import i32, i64
from opspec.spec.symbols import Dim, DType

LENGTH = DType("LENGTH", i32, i64)


def optional_lengths(*rows: Size, up_to: Dim) -> Tensor:
    """How many leading tokens of each row are real. A kernel cannot raise, so it clamps those that are out of range."""
    return Tensor(LENGTH, *rows, optional=True, values=Indices(up_to + 1, stray=True))


def real_tokens(lengths: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of `shape`, whose last axis counts tokens: true for those that are not padding."""
    return np.ones(shape, bool) if lengths is None else np.arange(shape[-1]) < lengths[..., None]
