"""What the GPU can do at best, measured on the clock that times ops, for `opspec bench` and the benchmark."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.operation import op
from opspec.runtime.call.checks import check_call
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import driver
from opspec.runtime.gpu.device import Device
from opspec.runtime.tuner.clock import Clock
from opspec.runtime.tuner.workbench import Workbench
from opspec.spec.accuracy import Exact
from opspec.spec.arguments import Flag, Tensor
from opspec.spec.domains import Values
from opspec.spec.formats import f32
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import Dim

_COPIED_BYTES, _DRAWN_BYTES = 2**30, 2**20
_THREADS, _PER_ROUND = 256, 8192
BLOCKS, ROUNDS = Dim("BLOCKS", fuzz_max=2), Dim("ROUNDS", max=256, fuzz_max=2)


@op(
    inputs={"ones": Tensor(f32, BLOCKS, values=Values(1, 1)), "rounds": ROUNDS, "tensor_cores": Flag()},
    outputs={"counts": Tensor(f32, BLOCKS, _THREADS)},
    kernels=[Kernel("limits/arithmetic.cu.j2", grid=BLOCKS, block=_THREADS, shared=2**15)],
    compare=Exact(),
)
def multiply_adds(ones: Any, rounds: int, tensor_cores: bool) -> np.ndarray:
    """Keep the arithmetic units busy, and return how many multiply-adds each thread did."""
    return np.full((len(ones), _THREADS), _PER_ROUND * rounds)


@dataclass(frozen=True)
class Limits:
    """Per microsecond: the bytes read plus written by a copy, and the operations in f32 and on f16 tensor cores."""

    copy: float
    f32: float
    tensor: float


def measure_limits(device: Device) -> Limits:
    return Limits(_copied_bytes(device), _operations(device, 8, False), _operations(device, 128, True))


def _copied_bytes(device: Device) -> float:
    """The source is random, since zeros may move faster than real data."""
    source, target = device.allocate(_COPIED_BYTES), device.allocate(_COPIED_BYTES)
    drawn, filled = np.random.default_rng(0).integers(256, size=_DRAWN_BYTES, dtype=np.uint8), _DRAWN_BYTES
    with device.current():
        driver.call("cuMemcpyHtoDAsync", source.address, drawn.ctypes.data, filled, 0)
        while filled < _COPIED_BYTES:
            driver.call("cuMemcpyDtoDAsync", source.address + filled, source.address, filled, 0)
            filled *= 2
    copying = Clock(device).time(
        lambda: driver.call("cuMemcpyDtoDAsync", target.address, source.address, _COPIED_BYTES, 0)
    )
    return 2 * _COPIED_BYTES / copying


def _operations(device: Device, rounds: int, tensor_cores: bool) -> float:
    arguments = {"ones": np.ones(12 * device.sm_count, np.float32), "rounds": rounds, "tensor_cores": tensor_cores}
    bench = Workbench(check_call(multiply_adds._declaration, arguments))
    selector = Selector(multiply_adds._declaration, {}, serving=False)
    return 2 * float(bench.run(selector)["counts"].sum(dtype=np.float64)) / bench.time(selector)
