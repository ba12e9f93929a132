"""A plan: one variant of an op with every compile-time choice made. It is all that a launch needs, as plain data.

Its expressions mention only dynamic Dims, strides, addresses and SM_COUNT.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opspec.codegen.lowering.choices import Choices, describe
from opspec.spec.arguments import MAX_LIST_LENGTH
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Size, symbols
from opspec.spec.formats import Format

LIST_CAPACITY = 256  # pointers in one launch; 2 KiB fits the parameter space of every driver


def longest_list(op: Declaration) -> int:
    """A longer list than one launch holds is shared out by the grid, so every kernel's has to depend on its count."""
    count = str(op.tensors[op.list_input].sizes[0]) if op.list_input else ""
    grids = (kernel.grid for variant in op.variants for kernel in variant.kernels)
    return MAX_LIST_LENGTH if all(count in map(str, symbols(*grid)) for grid in grids) else LIST_CAPACITY


@dataclass(frozen=True, eq=False)
class MapLayout:
    """A TMA descriptor over `array`. Axes go outermost first; strides are in bytes, for all axes but the last."""

    array: str
    format: Format
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter of a kernel. A size or a map carries its own value; the rest take theirs from the call by name."""

    name: str
    kind: Literal["pointer", "list", "size", "scalar", "seed", "map"]
    c_type: str
    format: Format | None = None  # of a scalar
    count: int = 1  # the numbers in a scalar
    size: Size = 0
    map: MapLayout | None = None


class Attributes(NamedTuple):
    """How a kernel is launched: see `Kernel`."""

    cluster: tuple[int, ...] = (1, 1, 1)
    cooperative: bool = False
    pdl: bool = False


@dataclass(frozen=True, eq=False)
class KernelPlan:
    symbol: str
    template: str
    parameters: tuple[Parameter, ...]
    grid: tuple[Size, ...]
    block: tuple[Size, ...]
    shared: Size
    launch_bounds: tuple[int, ...]
    types: Mapping[str, str]  # alias: a format's name
    constants: Mapping[str, int]  # at file scope
    switches: Mapping[str, int]  # inside the kernel, where they cannot clash with a function such as `round`
    texts: Mapping[str, str]  # for Jinja only
    attributes: Attributes = field(default_factory=Attributes)


@dataclass(frozen=True, eq=False)
class Scratch:
    name: str
    format: Format
    count: Size
    fill: float | None


@dataclass(frozen=True, eq=False)
class Plan:
    op: str
    variant: str
    arch: str
    choices: Choices
    when: Size
    prefer: Size
    scratch: tuple[Scratch, ...]
    kernels: tuple[KernelPlan, ...]
    tuned: bool = False  # if so, `prefer` is the card and the size class that it won on

    @property
    def settings(self) -> Choices:
        return {"variant": self.variant, **self.choices}

    def __str__(self) -> str:
        return f"{self.op}[{describe(self.settings)}] on {self.arch}"
