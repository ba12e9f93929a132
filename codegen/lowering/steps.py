"""The steps of a call program. They work on named integers, called slots, and their operands are expressions of those.

Every rule of a call is turned into these steps once, in this package. The interpreter, the Python emitter and the C
serialiser know what each step means, and no rule. A step with a `when` is skipped unless that holds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opspec.codegen.lowering.plan import LIST_CAPACITY, Attributes
from opspec.spec.arguments import Scalar
from opspec.spec.expr import Size
from opspec.spec.formats import Format, i64

LIST_BYTES, MAP_BYTES, SEED_BYTES = 16 + 8 * LIST_CAPACITY, 128, 16

Slots: TypeAlias = Mapping[str, int]
Message: TypeAlias = Callable[[Slots], str]  # says why a call is refused
Status: TypeAlias = Literal["BAD_SIZE", "BAD_POINTER", "OVERLAP", "TOO_LARGE"]  # the same, for C
Role: TypeAlias = Literal["input", "inout", "output", "scratch"]


@dataclass(frozen=True, eq=False)
class Layout:
    """Where an array's elements are. Strides are in bytes."""

    address: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    format: Format


@dataclass(frozen=True, eq=False)
class Read:
    """A fact about an argument. A list has its stack's axes, and `item` says whose address or stride is meant."""

    slot: str
    fact: Literal["integer", "shape", "stride", "pointer"]
    argument: str
    axis: int = 0
    item: Size | None = None


@dataclass(frozen=True, eq=False)
class ReadScalar:
    """Round a number, or a tuple of them, to `format`, and keep its bytes under `slot`.

    A finite number beyond `largest` is refused. So is one that rounds to outside `limits`, if there are any.
    With `through`, a number is first rounded to that format.
    """

    slot: str
    argument: str
    kind: Scalar
    format: Format
    largest: float
    limits: tuple[float, float] | None
    through: Format | None = None


@dataclass(frozen=True, eq=False)
class ReadSeed:
    """Keep the two words of a kernel's `Seed` under `slot`."""

    slot: str


@dataclass(frozen=True, eq=False)
class Ask:
    """A fact about a compiled kernel on this GPU; 0 if skipped.

    shared_limit: the dynamic shared memory that it can have.
    resident_blocks: how many of its blocks run at once. The operands are a block's sizes and its shared bytes.
    """

    slot: str
    fact: Literal["shared_limit", "resident_blocks"]
    kernel: int
    when: Size
    operands: tuple[Size, ...] = ()


@dataclass(frozen=True, eq=False)
class Let:
    slot: str
    value: Size


@dataclass(frozen=True, eq=False)
class Require:
    condition: Size
    status: Status
    message: Message


@dataclass(frozen=True, eq=False)
class RequireApart:
    """Refuse the call if two arrays have a byte in common. Their spans are known to meet, but they may interleave."""

    when: Size
    first: Layout
    second: Layout
    message: Message


@dataclass(frozen=True, eq=False)
class Repeat:
    """Take `steps` once for each value of `slot` below `count`. A slot that only they set ends with them."""

    slot: str
    count: Size
    steps: "Steps"


@dataclass(frozen=True, eq=False)
class Allocate:
    """An output from the caller's array library, whose address goes into `slot`. Strides are in elements."""

    slot: str
    output: str
    format: Format
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None  # None: dense


@dataclass(frozen=True, eq=False)
class Reserve:
    """The workspace: one block, aligned to 256 bytes, for all of the scratch and the dense copies."""

    slot: str
    size: Size


@dataclass(frozen=True, eq=False)
class Fill:
    when: Size
    address: Size
    count: Size
    pattern: bytes  # one element


@dataclass(frozen=True, eq=False)
class Copy:
    when: Size
    source: Layout
    target: Layout
    why: Message | None = None  # for the log


@dataclass(frozen=True, eq=False)
class Pass:
    """Hand an array, or one item of a list, to the kernels: `slot` gets the address at which they see it.

    That differs from the layout's only for host arrays, which have to be staged on a GPU or mapped in the simulator.
    """

    slot: str
    when: Size
    name: str
    layout: Layout
    role: Role
    item: Size | None = None


@dataclass(frozen=True, eq=False)
class Integer:
    """A whole number, which is passed in `format`. That can be f32 or f64 too."""

    value: Size
    format: Format = i64


@dataclass(frozen=True, eq=False)
class Bytes:
    """What a ReadScalar or a ReadSeed kept."""

    slot: str


@dataclass(frozen=True, eq=False)
class Items:
    """The prelude's `ArrayList`: a stack at `base` if there is a stride, or else `count` items from `first` on."""

    argument: str
    first: Size
    count: Size
    stride: Size
    base: Size


@dataclass(frozen=True, eq=False)
class Map:
    """A TMA descriptor, or zeros if skipped. The layout has no stride for its last axis."""

    when: Size
    layout: Layout
    box: tuple[int, ...]
    swizzle: int


Field: TypeAlias = Integer | Bytes | Items | Map


@dataclass(frozen=True, eq=False)
class Packed:
    """One parameter of a kernel: zeros, apart from each field at its offset. The offsets rise."""

    size: int
    fields: tuple[tuple[int, Field], ...]


@dataclass(frozen=True, eq=False)
class Launch:
    when: Size
    kernel: int  # its place in the plan
    grid: tuple[Size, ...]
    block: tuple[Size, ...]
    shared: Size
    attributes: Attributes
    parameters: tuple[Packed, ...]


Check: TypeAlias = Read | ReadScalar | Ask | Let | Require | RequireApart
Step: TypeAlias = Check | ReadSeed | Repeat | Allocate | Reserve | Fill | Copy | Pass | Launch
Steps: TypeAlias = Sequence[Step]
