"""The largest sizes that a call can have: those that pass 32 bits, and those at which a launch is refused."""

import math
from collections.abc import Iterator

from opspec.codegen.architecture import shared_limit
from opspec.spec.expr import Size, evaluate, show
from opspec.spec.kernels import MAX_THREADS
from opspec.testing.regimes import GPU_BYTES, bases
from opspec.testing.sizes import Sizes
from opspec.testing.solver import Point, holds

_MARGIN = 2**22
MATRIX_AXIS = 2**31 - _MARGIN  # an `int` for one axis of a matrix is the custom, and no fault
_GRID = (2**31 - 1, 65_535, 65_535)
_LONGEST_LIST = 256
_WORTH_A_RUN = 2**27  # bytes: a smaller array is far from any 32-bit limit


def _launch_limits(space: Sizes) -> Iterator[tuple[Size, int, str]]:
    for kernel in space.plan.kernels:
        for axis, size, limit in zip("xyz", kernel.grid, _GRID, strict=True):
            yield space.settled(size), limit, f"the grid's {axis} size"
        yield space.settled(math.prod(kernel.block)), MAX_THREADS, "a block's threads"
        yield space.settled(kernel.shared), shared_limit(space.plan.arch), "its shared memory"


def is_launchable(space: Sizes, sizes: Point) -> bool:
    return all(holds(size <= limit, sizes) for size, limit, _ in _launch_limits(space))


def _ceiling(space: Sizes, name: str) -> int:
    op, limit = space.op, space.solver.limit(name)
    if op.list_input is not None and show(op.tensors[op.list_input].sizes[0]) == name:
        return min(limit, _LONGEST_LIST)
    arrays = [*op.tensors.values(), *op.outputs.values()]
    of_matrix = any(len(t.sizes) > 1 and name in map(show, t.sizes) for t in arrays)
    is_axis = any(name in map(show, tensor.sizes) for tensor in arrays)
    return MATRIX_AXIS if limit >= 2**31 and (of_matrix or not is_axis) else limit


def refusals(space: Sizes) -> Iterator[tuple[str, str]]:
    """For each axis that has one, the size above which a valid call cannot be launched."""
    base = bases(space)[-1]
    for name in space.ranges:
        past = space.solver.first(name, base, lambda sizes: not is_launchable(space, sizes))
        sizes = None if past is None else space.solver.at_least(base | {name: past}, [name])
        if past is None or sizes is None or past > _ceiling(space, name) or space.bytes(sizes) > GPU_BYTES:
            continue
        for size, limit, what in _launch_limits(space):
            if holds(size > limit, sizes):
                cause = f"{what}, {show(size)}, would be {evaluate(size, sizes)}, and the limit is {limit}"
                yield name, f"calls are refused from {name}={past} on: {cause}. Declare a max to say so."
                break


def far(space: Sizes, elements: int, ceiling: int) -> Iterator[Point]:
    """Each axis in turn grows until its arrays have `elements`, and where it cannot, the others grow after it.

    No axis passes `ceiling`, the declaration's limits, CUDA's limits or the memory of a large GPU.
    """
    solver, found = space.solver, list[Point]()
    for leader in space.ranges:
        sizes = bases(space)[0]
        for name in dict.fromkeys((leader, *space.ranges)):
            top = min(_ceiling(space, name), ceiling)
            start = sizes

            def is_beyond(point: Point) -> bool:
                valid = solver.at_least(point, [name]) if point[name] <= top else None  # noqa: B023
                return valid is None or space.bytes(valid) > GPU_BYTES or not is_launchable(space, valid)

            beyond = solver.first(name, start, is_beyond)
            enough = solver.first(name, start, lambda point: space.longest_along(leader, point) > elements + _MARGIN)  # noqa: B023
            size = min(top, solver.limit(name) if beyond is None else beyond - 1, enough or top)
            grown = solver.at_most(start | {name: size}, name)
            if grown is not None and space.bytes(grown) <= GPU_BYTES and is_launchable(space, grown):
                sizes = grown
            if space.longest_along(leader, sizes) > elements:
                break
        if sizes not in found and space.bytes(sizes) >= _WORTH_A_RUN:
            found.append(sizes)
            yield sizes
