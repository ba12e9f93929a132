"""CUDA's limits on a launch. A kernel whose grid is empty is skipped, so none of them applies to it."""

from collections.abc import Iterator, Sequence

from opspec.codegen.lowering.arithmetic import all_of, any_of, negation, product
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.shapes import values_of
from opspec.codegen.lowering.steps import Ask, Launch, Message, Require, Step
from opspec.spec.expr import Size, Symbol, evaluate, show
from opspec.spec.kernels import MAX_THREADS

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)


def check_launch(plan: Plan, launch: Launch) -> Iterator[Step]:
    """The limits that need the compiled kernel come last, so that a call which breaks the others compiles nothing."""
    kernel, grid, block, shared = plan.kernels[launch.kernel], launch.grid, launch.block, launch.shared

    def require(conditions: Sequence[Size], message: Message) -> Require:
        return Require(any_of([negation(launch.when), all_of(conditions)]), "TOO_LARGE", message)

    def check_axis(axis: str, size: Size, declared: Size, limit: int, cluster: int) -> Iterator[Step]:
        subject = f"the grid's {axis} size, {show(declared)}, is"
        yield require([size <= limit], lambda s: f"{subject} {evaluate(size, s)}; CUDA's limit is {limit}.")
        yield require(
            [cluster == 1 or size % cluster == 0],
            lambda s: f"{subject} {evaluate(size, s)}, which is not a multiple of the cluster's {cluster} blocks.",
        )

    for axis in zip("xyz", grid, kernel.grid, MAX_GRID, launch.attributes.cluster, strict=True):
        yield from check_axis(*axis)
    yield require(
        [
            *(all_of([n >= 1, n <= most]) for n, most in zip(block, MAX_BLOCK, strict=True)),
            product(block) <= MAX_THREADS,
        ],
        lambda s: f"a block of {values_of(block, s)} threads is outside CUDA's limits: 1 to 1024 in all, 64 along z.",
    )
    if show(shared) != "0":
        room = Symbol(f"kernel{launch.kernel}.shared_limit")
        yield Ask(room.name, "shared_limit", launch.kernel, launch.when)
        yield require(
            [shared >= 0, shared <= room],
            lambda s: (
                f"{kernel.template} asks for {evaluate(shared, s)} bytes of dynamic shared memory, "
                f"but {plan.arch} has {s[room.name]} beside the kernel's static arrays."
            ),
        )
    if launch.attributes.cooperative:
        resident = Symbol(f"kernel{launch.kernel}.resident")
        yield Ask(resident.name, "resident_blocks", launch.kernel, launch.when, (*block, shared))
        yield require(
            [product(grid) <= resident],
            lambda s: (
                f"{kernel.template} is cooperative, so its {evaluate(product(grid), s)} blocks must all be resident, "
                f"but this GPU holds {s[resident.name]} of them. Cap the grid with SM_COUNT, and loop in the kernel."
            ),
        )
