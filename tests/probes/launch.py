"""Compiles a probe and runs it, on the simulator or on the GPU. Both return the bytes of `out`."""

from pathlib import Path

import numpy as np

from opspec.codegen.cuda.compiler import build
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import KernelPlan, Parameter
from opspec.runtime import sim
from opspec.runtime.gpu import device, driver, modules, tensor_map

KERNELS = Path(__file__).with_name("kernels")
PARAMETERS = (
    Parameter("in", "pointer", "const uint8_t*"),
    Parameter("table", "pointer", "const int*"),
    Parameter("out", "pointer", "uint8_t*"),
    Parameter("in_map", "map", "const __grid_constant__ TensorMap"),
    Parameter("out_map", "map", "const __grid_constant__ TensorMap"),
)
_binaries = {}


def compiled(probe, folder=KERNELS):
    key = (folder, probe.template, probe.arch, probe.block, *probe.variables.items())
    if key not in _binaries:
        texts = {name: value for name, value in probe.variables.items() if isinstance(value, str)}
        numbers = {name: value for name, value in probe.variables.items() if name not in texts}
        numbers["ARCH"], template = int(probe.arch[3:5]), f"{probe.template}.cu.j2"
        plan = KernelPlan("probe", template, PARAMETERS, (), (), 0, (probe.block, 1), {}, numbers, {}, texts)
        _binaries[key] = build(plan, probe.arch, Sources.of(plan, folder)).binary
    return _binaries[key]


def aligned_copy(array):
    room = np.zeros(array.nbytes + 256, np.uint8)
    copy = room[-room.ctypes.data % 256 :][: array.nbytes]
    copy[:] = array.ravel().view(np.uint8)
    return copy


def _arrays(probe):
    return [aligned_copy(array) for array in (probe.data, probe.table, np.zeros(probe.out_bytes, np.uint8))]


def _parameters(probe, addresses, encode):
    maps = zip(addresses[::2], (probe.in_map, probe.out_map), strict=True)
    pointers = [address.to_bytes(8, "little") for address in addresses]
    return pointers + [encode(at, m.itemsize, m.shape, m.strides, m.box, m.swizzle) for at, m in maps]


def _grid(probe):
    return probe.grid if isinstance(probe.grid, tuple) else (probe.grid, 1, 1)


def simulate(probe, folder=KERNELS, schedule=None):
    memory, arrays = sim.Memory(), _arrays(probe)
    addresses = list(map(memory.map, ("in", "table", "out"), arrays, ("input", "input", "inout")))
    module = sim.load(probe.ptx or compiled(probe, folder).ptx)
    shape = _grid(probe), (probe.block, 1, 1), probe.shared, _parameters(probe, addresses, sim.encode_tensor_map)
    attributes = {"cluster": probe.cluster, "cooperative": probe.cooperative}
    sim.launch(module, "probe", *shape, memory, schedule or sim.Schedule(), **attributes)
    return arrays[-1]


def hopper():
    """Return the first GPU if it is a Hopper."""
    return device.get(0) if driver.start() is None and device.get(0).arch == "sm_90a" else None


def _configuration(probe):
    cuda = driver.bindings()
    config, attribute = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = _grid(probe)
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = probe.block, 1, 1, probe.shared
    if probe.cluster == (1, 1, 1):
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = probe.cooperative
    else:
        attribute.id, size = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attribute.value.clusterDim
        size.x, size.y, size.z = probe.cluster
    config.attrs, config.numAttrs = [attribute], 1
    return config


def run_on_gpu(probe):
    gpu, arrays = hopper(), _arrays(probe)
    image = probe.ptx or (compiled(probe).cubin if probe.arch == gpu.arch else compiled(probe).ptx)
    function = modules.load(gpu, image, "probe", True)
    with gpu.outside_capture():
        addresses = [int(driver.call("cuMemAlloc", array.nbytes)) for array in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            driver.call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
        values = [np.frombuffer(item, np.uint8) for item in _parameters(probe, addresses, tensor_map.encode_tensor_map)]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        driver.call("cuLaunchKernelEx", _configuration(probe), function, pointers.ctypes.data, 0)
        driver.call("cuMemcpyDtoH", arrays[-1].ctypes.data, addresses[-1], probe.out_bytes)
        for address in addresses:
            driver.call("cuMemFree", address)
    return arrays[-1]
