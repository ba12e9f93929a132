"""The kinds of argument that an op can declare."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opspec.errors import SpecError
from opspec.spec.domains import Domain, Values
from opspec.spec.expr import Size, as_size
from opspec.spec.formats import Format
from opspec.spec.symbols import Axes, Dim, DType, Maybe, as_dtype

MAX_RANK = 16
MAX_LIST_LENGTH = 65_535


def _assign(instance: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Tensor:
    """An array. The kernel sees a pointer to dense, row-major elements; any other view is copied first.

    optional: the call may pass None. The template gets `has_<name>`.
    inplace: the op updates this input.
    strided: a view with a dense last axis is passed as it is, with `<name>_stride<axis>` for each other axis.
    flat: a one-axis array with the same number of elements is accepted too.
    fill: an output or scratch array starts with this value in every element.
    strides: an output's strides in elements, one for each axis, if it is not to be dense and row-major.
    values: what the fuzzer may put into it.
    unused: a function of the arguments and Dims that it names, which returns a mask. The op does not depend on those
        elements of an input, and need not write those of an output, whose function may also name the other results.
    """

    dtype: Format | DType
    shape: tuple[Size | Maybe, ...]
    optional: bool
    inplace: bool
    strided: bool
    flat: bool
    fill: float | None
    declared_strides: tuple[Size, ...] | None
    values: Domain | None
    unused: Callable[..., Any] | None

    def __init__(
        self,
        dtype: object,
        *shape: Size | Maybe,
        optional: bool = False,
        inplace: bool = False,
        strided: bool = False,
        flat: bool = False,
        fill: float | None = None,
        strides: Sequence[Size] | None = None,
        values: Domain | None = None,
        unused: Callable[..., Any] | None = None,
    ) -> None:
        if odd := [axis for axis in shape if isinstance(axis, tuple | list | str)]:
            raise SpecError(
                f"Tensor takes each axis as an argument of its own, as in Tensor(f32, Dim('N'), 3), but got {odd[0]!r}."
            )
        axes = tuple(axis if isinstance(axis, Maybe) else as_size(axis) for axis in shape)
        _assign(self, dtype=as_dtype(dtype), shape=axes, optional=optional, inplace=inplace)
        _assign(self, strided=strided, flat=flat, fill=fill, values=values, unused=unused)
        if strides is not None and not (isinstance(strides, tuple | list) and len(strides) == len(axes)):
            raise SpecError(f"{self}: strides takes one size for each of its {len(axes)} axes, got {strides!r}.")
        _assign(self, declared_strides=None if strides is None else tuple(map(as_size, strides)))
        if strides is not None and fill is not None:
            raise SpecError(f"{self} cannot have both strides and a fill, which would also cover what lies between.")
        if len(axes) > MAX_RANK:
            raise SpecError(f"{self} has {len(axes)} axes; the limit is {MAX_RANK}.")
        if any(isinstance(axis, int) and axis < 0 for axis in axes):
            raise SpecError(f"{self} has a negative size. For a size that the call decides, use a Dim.")
        if sum(isinstance(axis, Axes | Maybe) for axis in axes) > 1:
            raise SpecError(f"{self} can have only one Axes or Maybe, or its axes could not be told apart.")
        if any(isinstance(axis, Maybe) and type(axis.dim) is not Dim for axis in axes):
            raise SpecError(f"{self}: Maybe takes a Dim.")
        if (strided and any(isinstance(axis, Axes) for axis in axes)) or (flat and self.strides):
            raise SpecError(
                f"{self}: Axes cannot be strided, and a flat array can be neither strided nor have a Maybe."
            )
        if not isinstance(values, Domain | None):
            raise SpecError(f"{self}: values must be Values, Indices or Offsets, got {values!r}.")
        if unused is not None and not callable(unused):
            raise SpecError(f"{self}: unused must be a function that returns a mask, got {unused!r}.")

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(repr, self.shape))}]"

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The shape, with every axis present."""
        return tuple(axis.size if isinstance(axis, Maybe) else axis for axis in self.shape)

    def sizes_at(self, rank: int) -> list[Size]:
        """The shape of an array of this rank, which may have left out a Maybe."""
        kept = (rank >= len(self.shape) or not isinstance(axis, Maybe) for axis in self.shape)
        return list(itertools.compress(self.sizes, kept))

    @property
    def strides(self) -> range:
        """The axes whose strides the kernel is told."""
        if not self.strided and not any(isinstance(axis, Maybe) and axis.when is None for axis in self.shape):
            return range(0)
        return range(len(self.shape) - (not self.shape or not isinstance(self.shape[-1], Maybe)))


class TensorList(Tensor):
    """A list of `count` arrays of one shape, or one array with `count` as its first axis.

    A long list takes several launches. In `grid`, `count` is the number of arrays in one launch; the kernel reads the
    i-th of them as `xs[i]`, and `xs.first + i` is its place in the whole list.
    """

    def __init__(self, dtype: object, count: Dim, *shape: Size, values: Domain | None = None) -> None:
        super().__init__(dtype, count, *shape, values=values)
        if type(count) is not Dim or count.static or any(isinstance(axis, Axes | Maybe) for axis in shape):
            raise SpecError(f"TensorList {self}: its count must be a dynamic Dim, and its arrays of one fixed rank.")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Scalar:
    """A number passed by value, or a tuple of `count` numbers. Calls are checked against `min`, `max` and `above`."""

    dtype: Format | DType
    count: int | None
    optional: bool
    min: float | None
    max: float | None
    above: float | None
    values: Values | None

    def __init__(
        self,
        dtype: object,
        *,
        count: int | None = None,
        optional: bool = False,
        min: float | None = None,
        max: float | None = None,
        above: float | None = None,
        values: Values | None = None,
    ) -> None:
        _assign(self, dtype=as_dtype(dtype), count=count, optional=optional, min=min, max=max, above=above)
        _assign(self, values=values)
        if count is not None and not (isinstance(count, int) and 1 <= count <= 64):
            raise SpecError(f"Scalar: count must be an integer from 1 to 64, got {count!r}.")
        if not all(isinstance(bound, int | float | None) for bound in (min, max, above)):
            raise SpecError("Scalar: min, max and above must be plain numbers.")
        if max is not None and ((min is not None and min > max) or (above is not None and above >= max)):
            raise SpecError(f"Scalar: no number is within min={min}, above={above} and max={max}.")
        if not isinstance(values, Values | None):
            raise SpecError(f"Scalar: values must be a Values, got {values!r}.")

    def __repr__(self) -> str:
        return f"{self.dtype}" if self.count is None else f"{self.count} × {self.dtype}"


@dataclass(frozen=True, repr=False)
class Flag:
    """True or False, compiled in: a Jinja variable, and a `constexpr bool` inside the kernel."""

    def __repr__(self) -> str:
        return "flag"


@dataclass(frozen=True, repr=False)
class Seed:
    """A 64-bit seed for `lib/philox.cuh`. None asks for fresh draws on every launch."""

    def __repr__(self) -> str:
        return "seed"


# A Dim as an argument is an integer that sets it; a DType as an argument is a dtype that sets it.
Argument: TypeAlias = Tensor | Scalar | Flag | Seed | Dim | DType
