"""From a plan and a call to launches: a grid and the bytes of each parameter. Both backends take these."""

import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opspec.codegen.architecture import shared_limit
from opspec.codegen.lowering.plan import LIST_CAPACITY, MapLayout, Parameter, Plan
from opspec.errors import ArgumentError
from opspec.runtime.call.checks import Call
from opspec.runtime.call.program import Program
from opspec.spec.expr import Size, evaluate, show
from opspec.spec.kernels import MAX_THREADS

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)
LIST_BYTES = 16 + 8 * LIST_CAPACITY
MAP_BYTES = 128

# Takes an address, an element size, a shape, strides in bytes, a box and a swizzle.
MapEncoder = Callable[[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int], bytes]


@dataclass(frozen=True)
class Launch:
    kernel: int  # its place in the plan
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    items: range  # its share of the list, if the op takes one


def measure(size: Size, values: Mapping[str, int]) -> int:
    try:
        value = evaluate(size, values)
    except ZeroDivisionError:
        raise ArgumentError(f"{show(size)} divides by zero for these sizes.") from None
    if not -(2**63) <= value < 2**63:
        raise ArgumentError(f"{show(size)} is {value} for these sizes, which does not fit 64 bits.")
    return value


def scratch_counts(plan: Plan, values: Mapping[str, int]) -> dict[str, int]:
    return {scratch.name: max(0, measure(scratch.count, values)) for scratch in plan.scratch}


def schedule(program: Program, call: Call, values: Mapping[str, int]) -> list[Launch]:
    """The launches in order, without those whose grid is empty. One that no card could run is refused."""
    launches = []
    name = call.op.list_input
    count_dim = "" if name is None else show(call.op.tensors[name].sizes[0])
    count = values.get(count_dim, 0)
    step = LIST_CAPACITY if name is not None and call.is_list(name) else max(count, 1)
    for index, kernel in enumerate(program.plan.kernels):
        for first in range(0, max(count, 1), step):
            items = range(first, min(first + step, count))
            x, y, z = (measure(size, {**values, count_dim: len(items)}) for size in kernel.grid)
            if min(x, y, z) > 0:
                u, v, w = (measure(size, values) for size in kernel.block)
                launches.append(Launch(index, (x, y, z), (u, v, w), measure(kernel.shared, values), items))
                _check_limits(program, launches[-1])
    return launches


def dynamic_shared_limit(program: Program, kernel: int) -> int:
    static = program.binaries[kernel].static_shared_bytes
    return shared_limit(program.plan.arch) - static


def _check_limits(program: Program, launch: Launch) -> None:
    kernel = program.plan.kernels[launch.kernel]
    for axis, size, limit, expression in zip("xyz", launch.grid, MAX_GRID, kernel.grid, strict=True):
        if size > limit:
            raise ArgumentError(f"the grid's {axis} size, {show(expression)}, is {size}; CUDA's limit is {limit}.")
    if math.prod(launch.block) > MAX_THREADS or not all(
        1 <= n <= m for n, m in zip(launch.block, MAX_BLOCK, strict=True)
    ):
        raise ArgumentError(
            f"a block of {launch.block} threads is outside CUDA's limits: 1 to 1024 in all, 64 along z."
        )
    limit = dynamic_shared_limit(program, launch.kernel)
    if not 0 <= launch.shared <= limit:
        raise ArgumentError(
            f"{kernel.template} asks for {launch.shared} bytes of dynamic shared memory, "
            f"but {program.plan.arch} has {limit} beside the kernel's static arrays."
        )


def pack_list(first: int, stride: int, addresses: Sequence[int]) -> bytes:
    return struct.pack(f"=qq{len(addresses)}Q", first, stride, *addresses).ljust(LIST_BYTES, b"\0")


def fresh_key() -> int:
    return int.from_bytes(os.urandom(8))


def pack_map(
    encode: MapEncoder, map: MapLayout, address: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> bytes:
    if not address or 0 in shape:
        return bytes(MAP_BYTES)  # the array is absent or empty, so the kernel has nothing to copy
    # An axis of one element is never stepped along, so its stride need not be one that TMA could take.
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=False))
    return encode(address, map.format.size, shape, strides, map.box, map.swizzle)


def pack(
    plan: Plan,
    launch: Launch,
    call: Call,
    values: Mapping[str, int],
    addresses: Mapping[str, list[int]],
    encode: MapEncoder,
) -> list[bytes]:
    def one(parameter: Parameter) -> bytes:
        name, map = parameter.name, parameter.map
        if parameter.kind == "pointer":
            return struct.pack("=Q", addresses.get(name, [0])[0])
        if parameter.kind == "size":
            return struct.pack("=q", measure(parameter.size, values))
        if parameter.kind == "seed":
            seed = call.scalars[name]
            return struct.pack("=QQ", fresh_key() if seed is None else seed, seed is None)
        if parameter.kind == "list" and call.is_list(name):
            return pack_list(launch.items.start, 0, addresses[name][launch.items.start : launch.items.stop])
        if parameter.kind == "list":
            return pack_list(0, call.views[name][0].nbytes // max(len(launch.items), 1) or 256, addresses[name])
        if map is not None:
            shape, strides = (tuple(measure(size, values) for size in sizes) for sizes in (map.shape, map.strides))
            return pack_map(encode, map, addresses.get(map.array, [0])[0], shape, strides)
        assert parameter.format is not None
        return call.scalars[name].tobytes() if name in call.scalars else bytes(parameter.count * parameter.format.size)

    return [one(parameter) for parameter in plan.kernels[launch.kernel].parameters]
