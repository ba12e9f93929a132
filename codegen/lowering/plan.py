"""A plan: one variant of an op with every compile-time choice made. It is all that a launch needs, as plain data.

Its expressions mention only dynamic Dims, strides, addresses and SM_COUNT.
"""

from collections.abc import Mapping, Sequence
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
    """One parameter of a kernel. A size or a map carries its own value; the rest take theirs from the call by name.

    A function of the user's has only `packed` ones: `count` bytes, which are zero apart from the `fields`.
    """

    name: str
    kind: Literal["pointer", "list", "size", "scalar", "seed", "map", "packed"]
    c_type: str
    format: Format | None = None  # of a scalar; as a field, also of a size
    count: int = 1  # the numbers in a scalar
    size: Size = 0
    map: MapLayout | None = None
    fields: tuple[tuple[int, "Parameter"], ...] = ()  # each with its offset


class Passed(NamedTuple):
    """What goes into the parameter at `position`, or into its `member`. None leaves it zero."""

    position: int
    member: str
    value: Parameter | float | None


@dataclass(frozen=True, eq=False)
class Entry:
    """A `__global__` function of the user's, as a C++ expression, and what is passed for its `count` parameters."""

    name: str
    count: int
    leaves: tuple[Passed, ...]


class CType(NamedTuple):
    """A parameter or a member of one. `number` is the format that it is, points to or has `items` of, if it is ours."""

    offset: int
    size: int
    form: str  # value, pointer or items
    number: str | None


class CompiledSignature(NamedTuple):
    """What the compiler found for a kernel's `entry` and its `shared_type`."""

    symbol: str
    declarations: Sequence[str]  # each parameter as it is written, or "" if that was not found
    sizes: Sequence[int]
    types: Sequence[CType]  # one for each leaf
    shared: int = 0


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
    entry: Entry | None = None  # if so, `symbol` and `parameters` are not final: see entry.py
    source: str | None = None
    include: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    shared_type: str | None = None  # if so, `shared` is not final: it becomes the size of this C++ type

    @property
    def relative_include(self) -> list[str]:
        """An absolute folder differs from machine to machine, so only the headers found in it tell builds apart."""
        return [folder for folder in self.include if not folder.startswith("/")]

    @property
    def is_plain(self) -> bool:
        """Whether the file is CUDA as it stands, with no Jinja and no prelude."""
        return self.entry is not None and not self.template.endswith(".j2")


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
    tuned: bool = False  # if so, `prefer` is the GPU and the size class that it won on

    @property
    def settings(self) -> Choices:
        return {"variant": self.variant, **self.choices}

    def __str__(self) -> str:
        return f"{self.op}[{describe(self.settings)}] on {self.arch}"
