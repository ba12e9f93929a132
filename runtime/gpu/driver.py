"""The CUDA driver, through cuda-python. Nothing is loaded until it is needed."""

import ctypes
import functools
import os
from typing import Any

from opspec.errors import DeviceError

FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. "
    'Start processes with multiprocessing.get_context("spawn").'
)
_started_in: int | None = None


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def start() -> str | None:
    """Start the driver. Return why there is no GPU to use, or None."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise DeviceError(FORKED)
    reason = _initialise()
    if reason is None:
        _started_in = os.getpid()
    return reason


@functools.cache
def _initialise() -> str | None:
    try:
        (status,) = bindings().cuInit(0)
    except Exception:  # each version of the bindings has its own way to say that libcuda is missing
        return "no NVIDIA driver was found"
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":
        raise DeviceError(FORKED)
    if status.name == "CUDA_ERROR_NO_DEVICE":
        return "the driver sees no GPU"
    return f"the driver did not start ({status.name})" if status else None


def call(function: str, *args: Any) -> Any:
    """Call a driver function, and return what it gives beside its status."""
    status, *results = getattr(bindings(), function)(*args)
    check(status, function)
    return results[0] if len(results) == 1 else tuple(results)


def check(status: int, what: str) -> None:
    if not status:
        return
    start()
    code = bindings().CUresult(status)
    text = bindings().cuGetErrorString(code)[1]
    raise DeviceError(f"{what} failed with {code.name}: {text.decode() if text else 'no description'}.")


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


@functools.cache
def raw(function: str) -> Any:
    """A driver function that takes ready-made ctypes arguments: a launch cannot afford to have them converted."""
    address, _ = call("cuGetProcAddress", function.encode(), 12000, 0)
    pointer = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    pointer.argtypes = None  # type: ignore[assignment]
    return pointer


def call_raw(function: str, *args: Any) -> None:
    """Call the function as CUDA 12.0 has it. The bindings use its newest version, which an older driver lacks."""
    check(raw(function)(*args), function)
