"""One GPU, in the thread's own context on it, or else in the primary one that torch, CuPy and JAX use."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from opspec.codegen import architecture
from opspec.errors import ArgumentError, DeviceError
from opspec.runtime.gpu import driver, lifetimes
from opspec.runtime.gpu.tensor_map import encode_tensor_map, mend_small_tensor

_LEGACY_STREAMS = (0, 1)
_DISABLE_TIMING = 2
_RELAXED_CAPTURE = 2


def absence() -> str | None:
    """Why there is no GPU to use, or None if there is one."""
    return driver.start()


def _require_driver() -> None:
    if reason := absence():
        raise DeviceError(f"This needs a GPU, but {reason}.")


def count() -> int:
    return 0 if absence() else driver.call("cuDeviceGetCount")


def current_ordinal() -> int:
    """The device of this thread's context, or the first."""
    _require_driver()
    return int(driver.call("cuCtxGetDevice")) if int(driver.call("cuCtxGetCurrent")) else 0


def holder_of(address: int) -> int:
    _require_driver()
    if not address:
        return current_ordinal()
    ordinal = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, device = driver.bindings().cuPointerGetAttribute(ordinal, address)
    if status:
        raise ArgumentError(f"points at {address:#x}, which is not memory that the driver knows")
    return int(device)


def context_of(address: int) -> Any:
    """The context that allocated this memory. Memory from a pool has none, nor has an empty array."""
    attribute = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    status, context = driver.bindings().cuPointerGetAttribute(attribute, address)
    return None if status or not int(context) else context


@contextlib.contextmanager
def inside(context: Any) -> Iterator[None]:
    """Make a context the thread's, and put back the one that was. A thread that had none keeps this one."""
    before = driver.call("cuCtxGetCurrent")
    driver.call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        if int(before):
            driver.call("cuCtxSetCurrent", before)


def run_inside(context: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in this context, or in the thread's own if it is None."""
    if context is None or int(driver.call("cuCtxGetCurrent")) == int(context):
        return function(*arguments)
    with inside(context):
        return function(*arguments)


def get(ordinal: int) -> "Device":
    _require_driver()
    return _open(ordinal)


@functools.cache
def _open(ordinal: int) -> "Device":
    return Device(ordinal)


class Allocation:
    """Device memory that is freed with this object."""

    def __init__(self, address: int) -> None:
        self.address = address


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = driver.call("cuDeviceGet", ordinal)
        self.name: str = driver.call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode()
        capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < architecture.OLDEST:
            raise DeviceError(f"{self.name} is sm_{capability}, but opspec needs sm_{architecture.OLDEST} or later.")
        self.arch = architecture.canonical(f"sm_{capability}")
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")

    @functools.cached_property
    def context(self) -> Any:
        return driver.call("cuDevicePrimaryCtxRetain", self.handle)

    def attribute(self, name: str) -> int:
        attribute = getattr(driver.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return driver.call("cuDeviceGetAttribute", attribute, self.handle)

    def is_current(self) -> bool:
        """It asks for the context first, since compute-sanitizer counts a call that fails as an error."""
        return bool(int(driver.call("cuCtxGetCurrent"))) and int(driver.call("cuCtxGetDevice")) == self.ordinal

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.is_current() else inside(self.context)

    @contextlib.contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Allow calls that a graph capture forbids by default, such as loading a module."""
        exchange, mode = driver.raw("cuThreadExchangeStreamCaptureMode"), ctypes.c_int(_RELAXED_CAPTURE)
        with self.current():
            exchange(ctypes.byref(mode))
            try:
                yield
            finally:
                exchange(ctypes.byref(mode))

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(driver.call("cuStreamIsCapturing", stream))

    def synchronize(self, stream: int) -> None:
        with self.current():
            driver.call("cuStreamSynchronize", stream)

    def order(self, producer: int, consumer: int) -> None:
        """Make `consumer` wait for the work now queued on `producer`."""
        if producer == consumer or (producer in _LEGACY_STREAMS and consumer in _LEGACY_STREAMS):
            return
        with self.current():
            event = driver.call("cuEventCreate", _DISABLE_TIMING)
            try:
                driver.call("cuEventRecord", event, producer)
                driver.call("cuStreamWaitEvent", consumer, event, 0)
            finally:
                driver.call("cuEventDestroy", event)

    def allocate(self, size: int, stream: int | None = None, in_background: bool = False) -> Allocation:
        """With a stream, the memory is taken and given back in that stream's order.

        Without one, giving it back waits for all work on the GPU: in the thread that drops it, or `in_background`.
        """
        if size == 0:
            return Allocation(0)
        with self.outside_capture():
            request = ("cuMemAlloc", size) if stream is None else ("cuMemAllocAsync", size, stream)
            try:
                allocation = Allocation(int(driver.call(*request)))
            except DeviceError:  # the room may be on its way back
                lifetimes.free_now()
                allocation = Allocation(int(driver.call(*request)))
        free = functools.partial(self._free, allocation.address, stream, os.getpid())
        weakref.finalize(allocation, lifetimes.freeing_later(size, free) if in_background else free).atexit = False
        return allocation

    def _free(self, address: int, stream: int | None, process: int) -> None:
        if process != os.getpid():
            return
        with contextlib.suppress(DeviceError), self.outside_capture():  # a failed context has been reported already
            if stream is None:
                driver.call("cuMemFree", address)
            else:
                driver.call("cuMemFreeAsync", address, stream)

    def fill(self, address: int, count: int, pattern: bytes, stream: int) -> None:
        """Write `count` elements, each of these bytes."""
        if count == 0:
            return
        with self.current():
            if len(set(pattern)) == 1:
                driver.call("cuMemsetD8Async", address, pattern[0], count * len(pattern), stream)
            elif len(pattern) < 8:
                driver.call(
                    f"cuMemsetD{8 * len(pattern)}Async", address, int.from_bytes(pattern, "little"), count, stream
                )
            else:
                for half in (0, 4):
                    word = int.from_bytes(pattern[half : half + 4], "little")
                    driver.call("cuMemsetD2D32Async", address + half, 8, word, 1, count, stream)

    @functools.lru_cache(maxsize=1024)  # noqa: B019 - a Device lives as long as the process
    def encode_map(self, *description: Any) -> bytes:
        """Takes the arguments of `encode_tensor_map`."""
        with self.current():
            encoded = encode_tensor_map(*description)
        is_faulty = architecture.capability(self.arch) >= 100 and driver.version() <= (13, 1)
        return mend_small_tensor(encoded, *description[1:4]) if is_faulty else encoded
