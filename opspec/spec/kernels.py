"""What an op launches: kernels, and the variants that group them."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from opspec.errors import SpecError
from opspec.spec.arguments import Tensor
from opspec.spec.entry import Arg, Leaf, check_option, leaves_of
from opspec.spec.expr import Expr, Size, as_size
from opspec.spec.symbols import Param

MAX_THREADS = 1024
MAX_CLUSTER = 8  # blocks: the most that every GPU with clusters takes


def _sizes(sizes: Size | Sequence[Size]) -> tuple[Size, ...]:
    return tuple(map(as_size, sizes if isinstance(sizes, tuple | list) else (sizes,)))


def _definitions(define: Mapping[str, Size | str]) -> dict[str, Size | str]:
    if not isinstance(define, Mapping):
        raise SpecError(f"define must be a dict from names to sizes or strings, got {define!r}.")
    return {name: value if isinstance(value, str) else as_size(value) for name, value in define.items()}


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A TMA descriptor over an array, for sm_90 and later. Axes go outermost first; reads out of bounds give zeros.

    box: the tile that one copy moves. swizzle: 0, 32, 64 or 128 bytes.
    shape, strides: another view of the same memory; strides are in elements, for each axis but the last.
    """

    array: str
    _: KW_ONLY
    box: Sequence[Size]
    swizzle: Size = 0
    shape: Sequence[Size] | None = None
    strides: Sequence[Size] | None = None

    def __post_init__(self) -> None:
        for name in ("box", "shape", "strides"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _sizes(getattr(self, name)))
        if not 1 <= len(self.box) <= 5:
            raise SpecError(f"TensorMap of {self.array}: a box has 1 to 5 axes, got {len(self.box)}.")
        if isinstance(self.swizzle, int) and self.swizzle not in (0, 32, 64, 128):
            raise SpecError(f"TensorMap of {self.array}: swizzle must be 0, 32, 64 or 128, got {self.swizzle}.")
        if self.strides is not None and len(self.strides) != len(self.box) - 1:
            raise SpecError(f"TensorMap of {self.array}: give a stride for each axis but the last.")


@dataclass(frozen=True, eq=False, init=False)
class Kernel:
    """One launch of a template or a CUDA file, found beside the file that declares the op.

    entry: the `__global__` function to launch, as `ns::scale<T, BLOCK_DIM>`. The file is then plain CUDA, unless its
        name ends in `.j2`. args: what its parameters get, in order: names, sizes, numbers, None, dicts for structs.
    source: the text, in place of a file. include: folders of headers. options: more options for NVRTC.
    shared: bytes of dynamic shared memory, or the name of a C++ type whose size that is.
    min_blocks: how many blocks should fit on an SM, which caps registers.
    define: more names for the template. One that depends only on compile-time values is a `constexpr` and a Jinja
        variable, a string is a Jinja variable, and any other is an `int64_t` argument.
    maps: TMA descriptors, passed under these names.
    cluster: the blocks in a thread block cluster, along each axis. The grid counts blocks, and must be a multiple.
    cooperative: all blocks are resident at once, so that the grid can synchronise.
    pdl: programmatic dependent launch. The kernel may start before the one ahead of it in the stream has ended.
    """

    template: str
    grid: tuple[Size, ...]
    block: tuple[Size, ...]
    shared: Size
    shared_type: str | None
    min_blocks: Size | None
    define: Mapping[str, Size | str]
    maps: Mapping[str, TensorMap]
    cluster: tuple[Size, ...]
    cooperative: bool
    pdl: bool
    entry: str | None
    arity: int  # the items of `args`
    leaves: tuple[Leaf, ...]  # the values in them
    source: str | None
    include: tuple[str, ...]
    options: tuple[str, ...]

    def __init__(
        self,
        template: str | os.PathLike[str] | None = None,
        *,
        grid: Size | Sequence[Size],
        block: Size | Sequence[Size],
        shared: Size | str = 0,
        min_blocks: Size | None = None,
        define: Mapping[str, Size | str] | None = None,
        maps: Mapping[str, TensorMap] | None = None,
        cluster: Size | Sequence[Size] = 1,
        cooperative: bool = False,
        pdl: bool = False,
        entry: str | None = None,
        args: Sequence[Arg] | None = None,
        source: str | None = None,
        include: Sequence[str | os.PathLike[str]] = (),
        options: Sequence[str] = (),
    ) -> None:
        self._set_code(template, source, entry, include, options)
        if (entry is None) != (args is None):
            raise SpecError(f"Kernel {self.template}: entry names a function and args fills its parameters: give both.")
        if entry is not None and min_blocks is not None:
            raise SpecError(f"Kernel {self.template}: with entry, put min_blocks in the function's __launch_bounds__.")
        object.__setattr__(self, "leaves", leaves_of(() if args is None else args))
        object.__setattr__(self, "arity", len(args or ()))
        for name, sizes in (("grid", _sizes(grid)), ("block", _sizes(block)), ("cluster", _sizes(cluster))):
            if not 1 <= len(sizes) <= 3:
                raise SpecError(f"Kernel {self.template}: {name} takes one to three sizes, got {len(sizes)}.")
            object.__setattr__(self, name, sizes + (1,) * (3 - len(sizes)))
        fixed = [size for size in self.block if isinstance(size, int)]
        if min(fixed, default=1) < 1 or math.prod(fixed) > MAX_THREADS:
            raise SpecError(f"Kernel {self.template}: a block has 1 to {MAX_THREADS} threads, got {self.block}.")
        fixed = [size for size in self.cluster if isinstance(size, int)]
        if min(fixed, default=1) < 1 or math.prod(fixed) > MAX_CLUSTER:
            raise SpecError(f"Kernel {self.template}: a cluster has 1 to {MAX_CLUSTER} blocks, got {self.cluster}.")
        for name, value in (("cooperative", cooperative), ("pdl", pdl)):
            if not isinstance(value, bool):
                raise SpecError(f"Kernel {self.template}: {name} must be True or False, got {value!r}.")
            object.__setattr__(self, name, value)
        if not isinstance(maps, Mapping | None) or not all(isinstance(m, TensorMap) for m in (maps or {}).values()):
            raise SpecError(f"Kernel {self.template}: maps must be a dict from names to TensorMaps, got {maps!r}.")
        object.__setattr__(self, "shared", 0 if isinstance(shared, str) else as_size(shared))
        object.__setattr__(self, "shared_type", shared if isinstance(shared, str) else None)
        if isinstance(shared, str) and not (shared.strip() and shared.isprintable()):
            raise SpecError(f"Kernel {self.template}: shared must be a size or a C++ type, got {shared!r}.")
        object.__setattr__(self, "min_blocks", None if min_blocks is None else as_size(min_blocks))
        object.__setattr__(self, "define", _definitions(define or {}))
        object.__setattr__(self, "maps", dict(maps or {}))

    def _set_code(
        self,
        template: str | os.PathLike[str] | None,
        source: str | None,
        entry: str | None,
        include: Sequence[str | os.PathLike[str]],
        options: Sequence[str],
    ) -> None:
        if not isinstance(source, str | None) or (template is None) == (source is None):
            raise SpecError("A Kernel takes either the name of a file, or its text as source=.")
        if template is None:  # a name for error messages, which tells an op's kernels apart
            template = f"source-{hashlib.sha256(ascii(source).encode()).hexdigest()[:6]}.cu{'' if entry else '.j2'}"
        if entry is not None and not (isinstance(entry, str) and entry.strip() and entry.isprintable()):
            raise SpecError(f"Kernel {template}: entry must be the name of a __global__ function, got {entry!r}.")
        for name, items, kind in (("include", include, str | os.PathLike), ("options", options, str)):
            if not isinstance(items, tuple | list) or not all(isinstance(item, kind) for item in items):
                raise SpecError(f"Kernel {template}: {name} must be a tuple of strings, got {items!r}.")
            object.__setattr__(self, name, tuple(map(os.fspath, items)))
        for option in options:
            check_option(option)
        for name, value in (("template", os.fspath(template)), ("source", source), ("entry", entry)):
            object.__setattr__(self, name, value)

    def expressions(self) -> Iterator[Size]:
        yield from (leaf.value for leaf in self.leaves if isinstance(leaf.value, Expr))
        yield from (*self.grid, *self.block, self.shared, 0 if self.min_blocks is None else self.min_blocks)
        yield from self.cluster
        yield from (value for value in self.define.values() if not isinstance(value, str))
        for map in self.maps.values():
            yield from (*map.box, map.swizzle, *(map.shape or ()), *(map.strides or ()))


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to compute an op. A call takes the first variant whose `when` and `prefer` both hold.

    when: where it is correct. prefer: where it is also worth using; fuzzing and tuning look past this.
    cost: an estimate of its time, in any unit. It gives way to a later variant that applies and costs less.
    scratch: arrays that its kernels share. define: as for Kernel, for all of them.
    params: Params that only its templates mention.
    """

    name: str
    kernels: Sequence[Kernel]
    _: KW_ONLY
    when: Size = True
    prefer: Size = True
    cost: Size | None = None
    scratch: Mapping[str, Tensor] = field(default_factory=dict)
    define: Mapping[str, Size | str] = field(default_factory=dict)
    params: Sequence[Param] = ()

    def __post_init__(self) -> None:
        kernels = self.kernels
        if not isinstance(kernels, list | tuple) or not kernels or not all(isinstance(k, Kernel) for k in kernels):
            raise SpecError(f"Expected a list of one or more Kernels, got {kernels!r}.")
        if not all(isinstance(param, Param) for param in self.params):
            raise SpecError(f"params must be a list of Params, got {self.params!r}.")
        object.__setattr__(self, "kernels", tuple(kernels))
        object.__setattr__(self, "when", as_size(self.when))
        object.__setattr__(self, "prefer", as_size(self.prefer))
        object.__setattr__(self, "cost", None if self.cost is None else as_size(self.cost))
        object.__setattr__(self, "define", _definitions(self.define))
        object.__setattr__(self, "params", tuple(self.params))

    def expressions(self) -> Iterator[Size]:
        yield from (self.when, self.prefer, 0 if self.cost is None else self.cost, *self.params)
        yield from (size for tensor in self.scratch.values() for size in tensor.sizes)
        yield from (value for value in self.define.values() if not isinstance(value, str))
        yield from (size for kernel in self.kernels for size in kernel.expressions())
