"""What a `Kernel` with an `entry` passes to a `__global__` function that the user wrote."""

import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple, TypeAlias

from opspec.errors import SpecError
from opspec.spec.expr import Expr, Size, as_size

Value: TypeAlias = str | Size | float | None
Arg: TypeAlias = "Value | Mapping[str, Arg] | Sequence[Arg]"

_MEMBER = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*|\[\d+\])*", re.ASCII)
_INCLUDE_OPTION = re.compile(r"-I|--include-path|-include|--pre-include")
_OWN_OPTION = re.compile(
    r"-arch|--gpu-architecture|-rdc|--relocatable|-dc$|--device-c$|-dlto|--dlink|-G$|--device-debug"
)


class Leaf(NamedTuple):
    """One value of `args`. It goes into the parameter at `position`, or into its `member`, such as `.shape[1]`."""

    position: int
    member: str
    value: Value

    def __str__(self) -> str:
        return f"args[{self.position}]{self.member}"


def leaves_of(args: Sequence[Arg]) -> tuple[Leaf, ...]:
    if not isinstance(args, tuple | list):
        raise SpecError(f"args must be a tuple with an item for each of the function's parameters, got {args!r}.")
    return tuple(leaf for position, arg in enumerate(args) for leaf in _leaves(position, "", arg))


def _leaves(position: int, member: str, arg: Arg) -> Iterator[Leaf]:
    if isinstance(arg, Mapping):
        for name, item in arg.items():
            if not isinstance(name, str) or not _MEMBER.fullmatch(name):
                raise SpecError(f"args[{position}]{member}: {name!r} is not the name of a struct's member.")
            yield from _leaves(position, f"{member}.{name}", item)
    elif isinstance(arg, tuple | list):
        for index, item in enumerate(arg):
            yield from _leaves(position, f"{member}[{index}]", item)
    elif arg is None or isinstance(arg, str):
        yield Leaf(position, member, arg)
    elif isinstance(arg, Expr | Integral):
        yield Leaf(position, member, as_size(arg))
    elif isinstance(arg, Real):
        yield Leaf(position, member, float(arg))
    else:
        raise SpecError(
            f"args[{position}]{member} is {arg!r}, expected a name, a size, a number, None, or a dict for a struct."
        )


def check_option(option: str) -> None:
    if not option.startswith("-") or "\0" in option:
        raise SpecError(f'{option!r} is not an option of NVRTC\'s. Write each as one string, such as "-DTILE=32".')
    if _INCLUDE_OPTION.match(option):
        raise SpecError(f"The cache could not follow the files that {option} brings in. Use include=, and #include.")
    if _OWN_OPTION.match(option):
        raise SpecError(f"{option} cannot be an option: opspec chooses the architecture, and loads one whole module.")
