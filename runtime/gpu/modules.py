"""Load kernels onto a device. None is ever unloaded, since a captured graph may outlive every reference to its op."""

import ctypes
import dataclasses
import functools
import math

from opspec.codegen.architecture import serves
from opspec.codegen.cuda import nvrtc
from opspec.codegen.lowering.plan import Attributes
from opspec.errors import DeviceError
from opspec.runtime import settings
from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device
from opspec.runtime.gpu.packet import LoadedKernel, Packet
from opspec.runtime.store.compiled import CompiledPlan


def kernel_of(device: Device, program: CompiledPlan, index: int) -> LoadedKernel:
    """A program for an older architecture is loaded as PTX, which the driver compiles for this GPU."""
    binary, plan = program.binaries[index], program.launchable.kernels[index]
    image = binary.cubin if serves(program.plan.arch, device.arch) else binary.ptx
    handle = load(device, image, plan.symbol, not isinstance(plan.shared, int) or plan.shared > 0)
    return LoadedKernel(device, plan.symbol, handle, plan.attributes)


@functools.cache
def load(device: Device, image: bytes | str, symbol: str, dynamic_shared: bool = False) -> int:
    """Return a CUkernel. Unlike a module's function, it belongs to no context, so a caller's own can launch it."""
    attributes, code = (
        driver.bindings().CUfunction_attribute,
        image.encode() + b"\0" if isinstance(image, str) else image,
    )
    with device.outside_capture():
        status, library = driver.bindings().cuLibraryLoadData(code, None, None, 0, None, None, 0)
        if not status:
            status, kernel = driver.bindings().cuLibraryGetKernel(library, symbol.encode())
        status = status or driver.bindings().cuKernelGetFunction(kernel)[0]  # or it would be loaded by its first launch
        if status:
            _explain_refusal(status, device, symbol)
        if dynamic_shared:
            static = driver.call(
                "cuKernelGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, device.handle
            )
            room = device.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuKernelSetAttribute", most, room, kernel, device.handle)
    return int(kernel)


@functools.lru_cache(maxsize=1024)
def resident_blocks(kernel: LoadedKernel, block: tuple[int, ...], shared: int) -> int:
    """How many blocks of a kernel the whole GPU runs at once."""
    count, cluster = ctypes.c_int(), kernel.attributes.cluster
    with kernel.device.outside_capture():
        function = ctypes.c_void_p(int(driver.call("cuKernelGetFunction", kernel.handle)))
        if math.prod(cluster) > 1:
            packet = Packet.filled(
                dataclasses.replace(kernel, attributes=Attributes(cluster)), cluster, block, shared, [], 0
            )
            driver.call_raw("cuOccupancyMaxActiveClusters", ctypes.byref(count), function, packet.buffer)
            return count.value * math.prod(cluster)
        sizes = math.prod(block), ctypes.c_size_t(shared)
        driver.call_raw("cuOccupancyMaxActiveBlocksPerMultiprocessor", ctypes.byref(count), function, *sizes)
    return count.value * kernel.device.sm_count


def _explain_refusal(status: int, device: Device, symbol: str) -> None:
    name = driver.bindings().CUresult(status).name.removeprefix("CUDA_ERROR_")
    if name in ("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION", "INVALID_SOURCE"):
        supported = driver.version()
        if not settings.may_compile() or settings.bundle_folder():
            raise DeviceError(
                f"The driver for {device.name} refused {symbol} ({name}). It supports CUDA {supported[0]}."
                f"{supported[1]}: update it, or build the kernels with NVRTC {supported[0]}."
            )
        compiler = nvrtc.version()
        if compiler > supported:
            raise DeviceError(
                f"The driver for {device.name} refused {symbol} ({name}): it supports CUDA "
                f"{supported[0]}.{supported[1]}, and NVRTC is {compiler[0]}.{compiler[1]}. "
                f"{nvrtc.advice_for_driver(supported)}"
            )
    driver.check(status, f"Loading {symbol}")
