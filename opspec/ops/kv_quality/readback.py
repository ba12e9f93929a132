"""For functions that are composed of ops and have to look at a result on the host."""

import dataclasses
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np

from opspec.errors import ArgumentError
from opspec.runtime.arrays.detect import library_of
from opspec.runtime.arrays.foreign_arrays import Array
from opspec.runtime.arrays.transfer import download
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.gpu import device as gpu


def _is_jax_tracer(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def obstacle_to_waiting(*arrays: Any) -> str | None:
    """Say what keeps the host from waiting for work on these arrays now, if anything does."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        return "traced by torch.compile"
    if any(map(_is_jax_tracer, arrays)):
        return "traced by JAX"
    try:
        library = library_of(arrays[0])
        device = library.device(arrays[0])
    except ArgumentError:
        return None  # the op that gets this argument says what is wrong with it
    if device != HOST and gpu.get(device).is_capturing(library.current_stream(device)):
        return "captured in a CUDA graph"
    return None


def _view(array: Any) -> tuple[View, int]:
    library = library_of(array)
    device = library.device(array)
    stream = 0 if device == HOST else library.current_stream(device)
    return library.view(array, stream), stream


def fetch(array: Any) -> np.ndarray:
    """Wait for an array of any library, and return its elements on the host."""
    if _is_jax_tracer(array):  # JAX also traces calls whose inputs are all constants
        raise ArgumentError("it waits for the device, so it cannot be traced by JAX.")
    view, stream = _view(array)
    return view.numpy() if view.device == HOST else download(gpu.get(view.device), view, stream)


def allowing_f64() -> AbstractContextManager[object]:
    """Let ops return f64, which JAX otherwise holds only if its user has asked for that."""
    jax = sys.modules.get("jax")
    if jax is None:
        return nullcontext()
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def shape_of(name: str, array: Any) -> tuple[int, ...]:
    try:
        library_of(array)
        return tuple(array.shape) if hasattr(array, "shape") else _view(array)[0].shape
    except ArgumentError as error:
        raise ArgumentError(f"{name} {error}.") from None


def with_axis(array: Any, place: Literal[-1, -2]) -> Any:
    """View an array with a new axis of size 1 at `place`, even for a library whose arrays cannot be indexed."""
    if hasattr(array, "__getitem__"):
        return array[..., None] if place == -1 else array[..., None, :]
    view, stream = _view(array)
    cut = len(view.shape) + 1 + place
    shape, strides = (*view.shape[:cut], 1, *view.shape[cut:]), (*view.strides[:cut], 0, *view.strides[cut:])
    return Array(dataclasses.replace(view, shape=shape, strides=strides), stream)
