"""Tell which library an array belongs to, without importing any."""

import sys

import numpy as np

from opspec.errors import ArgumentError
from opspec.runtime.arrays.foreign_arrays import FOREIGN
from opspec.runtime.arrays.library import Library
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.view import View


def library_of(array: object) -> Library:
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        from opspec.runtime.arrays.torch_arrays import TORCH

        return TORCH
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        from opspec.runtime.arrays.cupy_arrays import CUPY

        return CUPY
    if isinstance(array, View) or hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
        return FOREIGN
    came = "None" if array is None else f"a {type(array).__name__}"
    raise ArgumentError(f"is {came}, expected an array: torch, CuPy, JAX, NumPy, DLPack or the CUDA array interface")
