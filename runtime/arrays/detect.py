"""Tell which library an array or a stream belongs to, without importing any."""

import sys
from typing import Any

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


def stream_handle(stream: Any) -> int:
    """Return the driver's handle for a stream of torch, CuPy or cuda-python, or for the handle itself."""
    handle = getattr(stream, "cuda_stream", None)
    if handle is None and (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    if handle is None:
        is_handle = type(stream).__name__ in ("CUstream", "cudaStream_t")
        handle = int(stream) if is_handle else getattr(stream, "ptr", stream)
    # 0, 1 and 2 are the default streams. Any other handle is a pointer, and the driver would follow a small one.
    if type(handle) is not int or not (0 <= handle <= 2 or 4096 <= handle < 2**64):
        raise ArgumentError(f"stream is {stream!r}, expected a CUDA stream or its handle.")
    return handle
