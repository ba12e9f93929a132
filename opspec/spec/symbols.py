"""The named things that a declaration is written in: sizes, parameters, dtype variables and facts about a call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from numbers import Integral
from operator import or_

from opspec.errors import SpecError
from opspec.spec.expr import Expr, Size, Symbol, where
from opspec.spec.formats import Format, find_format


@dataclass(frozen=True, eq=False, repr=False)
class Dim(Symbol):
    """A size, read from a shape or given by an integer argument.

    A static Dim is compiled in; any other is an `int64_t` in the kernel, and never causes a compile.
    `edges` and `fuzz_max` guide the fuzzer: tile sizes that no expression shows, and the largest value to try.
    """

    _: KW_ONLY
    static: bool = False
    min: int = 0
    max: int | None = None
    multiple_of: int = 1
    edges: tuple[int, ...] = ()
    fuzz_max: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "edges", tuple(self.edges))
        numbers = (self.min, self.multiple_of, *self.edges, *(n for n in (self.max, self.fuzz_max) if n is not None))
        if not all(isinstance(number, int) for number in numbers):
            raise SpecError(f"Dim {self.name}: its limits must be plain integers; relate Dims with `requires`.")
        if self.min < 0 or self.multiple_of < 1:
            raise SpecError(f"Dim {self.name}: min must be at least 0, and multiple_of at least 1.")
        if self.max is not None and self.max // self.multiple_of * self.multiple_of < self.min:
            raise SpecError(f"Dim {self.name}: no multiple of {self.multiple_of} lies in [{self.min}, {self.max}].")

    @property
    def limit(self) -> int | None:
        """The largest value that is accepted."""
        return MAX_STATIC_SIZE if self.static and self.max is None else self.max

    def objection(self, value: int) -> str | None:
        """Say what `value` would have to be, if this Dim cannot take it."""
        if value < self.min:
            return f"at least {self.min}"
        if self.limit is not None and value > self.limit:
            return f"at most {self.limit}"
        return f"a multiple of {self.multiple_of}" if value % self.multiple_of else None


MAX_STATIC_SIZE = 65_536  # unless the Dim states a max: a template may unroll over it


class Axes(Dim):
    """Any number of axes, perhaps none. In expressions and kernels it is the product of their sizes."""


@dataclass(frozen=True)
class Maybe:
    """An axis that an input may leave out. Its stride is then 0, and its Dim is 1 unless another input sets it.

    An output has the axis if `when` holds, which is a condition on flags, optional inputs and dtypes.
    """

    dim: Dim
    _: KW_ONLY
    when: Expr | None = None

    def __repr__(self) -> str:
        return f"[{self.dim}]" if self.when is None else f"[{self.dim} if {self.when}]"

    @property
    def size(self) -> Size:
        return self.dim if self.when is None else where(self.when, self.dim, 1)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Param(Symbol):
    """A compile-time integer that changes how the result is computed, but not the result: a tuning knob."""

    values: tuple[int, ...]
    default: int

    def __init__(self, name: str, values: Iterable[int], default: int | None = None) -> None:
        options = tuple(values) if isinstance(values, Iterable) else ()
        if not options or not all(isinstance(value, Integral) for value in options):
            raise SpecError(f"Param {name}: expected one or more integers to choose from, got {values!r}.")
        options = tuple(dict.fromkeys(map(int, options)))
        if default is not None and default not in options:
            raise SpecError(f"Param {name}: the default {default!r} is not among its values {options}.")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "values", options)
        object.__setattr__(self, "default", options[0] if default is None else int(default))


@dataclass(frozen=True, init=False, repr=False)
class DType:
    """A dtype chosen by the call. An option may be another DType, and then means "the same as that one"."""

    name: str
    options: tuple[Format | DType, ...]

    def __init__(self, name: str, *options: object) -> None:
        if not options:
            raise SpecError(f'DType {name} needs at least one option, as in DType("{name}", f32, f16).')
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "options", tuple(as_dtype(option) for option in options))

    def __repr__(self) -> str:
        return self.name

    @property
    def formats(self) -> tuple[Format, ...]:
        """Every format that it can take in some call."""
        return tuple(dict.fromkeys(format for option in self.options for format in formats_of(option)))

    @property
    def size(self) -> Expr:
        """Its size in bytes."""
        return Symbol(f"{self.name}.size")

    def among(self, *formats: Format) -> Expr:
        """The condition that it is one of `formats`."""
        conditions: list[Expr] = [Symbol(f"{self.name}.is_{as_dtype(format).name}") for format in formats]
        return reduce(or_, conditions)


def formats_of(dtype: Format | DType) -> tuple[Format, ...]:
    return dtype.formats if isinstance(dtype, DType) else (dtype,)


def as_dtype(dtype: object) -> Format | DType:
    found = dtype if isinstance(dtype, DType) else find_format(dtype)
    if found is None:
        raise SpecError(f"Expected a dtype, such as f32, or a DType; got {dtype!r}.")
    return found


def given(name: str) -> Expr:
    """The condition that the optional argument `name` was passed, or that the flag `name` is set."""
    return Symbol(f"{name}.given")


def aligned(name: str, size: int) -> Expr:
    """The condition that the array's address, and each stride that the kernel gets, is a multiple of `size` bytes."""
    if size not in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        raise SpecError(f"aligned({name!r}, {size}): the size must be a power of two, up to 256.")
    return Symbol(f"{name}.address") % size == 0


def stride(name: str, axis: int) -> Expr:
    """The stride of a strided input along `axis`, in elements; 0 if the axis has one element or none."""
    return Symbol(f"{name}_stride{axis}")


ARCH = Symbol("ARCH")  # the compute capability, as 80 or 90; compiled in
SHARED_LIMIT = Symbol("SHARED_LIMIT")  # the bytes of shared memory that one block can have; compiled in
SM_COUNT = Symbol("SM_COUNT")  # the GPU's SMs; known only at launch
