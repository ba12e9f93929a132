"""Load kernels onto a device. None is ever unloaded, since a captured graph may outlive every reference to its op."""

import functools

from opspec.codegen.architecture import serves
from opspec.codegen.cuda import nvrtc
from opspec.errors import DeviceError
from opspec.runtime import settings
from opspec.runtime.call.program import Program
from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device


def kernel_function(device: Device, program: Program, kernel: int) -> int:
    """A program for an older architecture is loaded as PTX, which the driver compiles for this card."""
    binary, plan = program.binaries[kernel], program.plan.kernels[kernel]
    image = binary.cubin if serves(program.plan.arch, device.arch) else binary.ptx
    return load(device, image, plan.symbol, not isinstance(plan.shared, int) or plan.shared > 0)


@functools.cache
def load(device: Device, image: bytes | str, symbol: str, dynamic_shared: bool = False) -> int:
    attributes = driver.bindings().CUfunction_attribute
    with device.outside_capture():
        status, module = driver.bindings().cuModuleLoadData(image.encode() + b"\0" if isinstance(image, str) else image)
        if status:
            _explain_refusal(status, device, symbol)
        function = driver.call("cuModuleGetFunction", module, symbol.encode())
        if dynamic_shared:
            static = driver.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            room = device.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            driver.call(
                "cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room
            )
    return int(function)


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
