"""Find the faults of a declaration when it is declared, not at its first call."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from opspec.errors import SpecError
from opspec.spec.accuracy import Predicate
from opspec.spec.arguments import Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.callbacks import check_names
from opspec.spec.declaration import GRAD, Declaration
from opspec.spec.expr import Expr, Size, symbols
from opspec.spec.formats import ARRAYS_ONLY, FORMATS
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Axes, Dim, DType, Maybe, Param, formats_of

CPP_KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    compl concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename union unsigned using virtual void volatile wchar_t
    while xor xor_eq""".split()  # noqa: SIM905
)
_RESERVED = {"stream", "kernel", "variant", "ARCH", "SM_COUNT", "SHARED_LIMIT"}
_RESERVED |= {name for name, format in FORMATS.items() if format not in ARRAYS_ONLY}  # those two came later
_RESERVED |= {"threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize", "self", "NULL"}
# What lib/prelude.cuh declares, and the generated signature or the preprocessor would trip over.
_PRELUDE = re.compile(
    r"u?int(8|16|32|64|ptr)_t|INFINITY|NAN|HUGE_VALF?|(FLT|DBL)_(MAX|MIN|EPSILON)|(INT(8|16|32|64)?|LLONG)_(MAX|MIN)"
    r"|U(INT(8|16|32|64)?|LLONG)_MAX|M_(E|LOG2E|LOG10E|LN2|LN10|PI|PI_2|PI_4|1_PI|2_PI|2_SQRTPI|SQRT2|SQRT1_2)|__\w+__"
)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def validate(op: Declaration) -> None:
    _check_identifier(op.name, "the op's name")
    _check_inputs(op)
    _check_definitions_agree(op)
    _check_everything_is_set(op)
    for name, tensor in op.outputs.items():
        check_written_array(f"output {name}", tensor)
    placed = [condition for condition, _ in (*op.requires_arch, *op.requires_aligned)]
    if params := [symbol for symbol in symbols(*op.interface_expressions(), *placed) if isinstance(symbol, Param)]:
        raise SpecError(f"Param {params[0]} appears in a shape or in requires, but must not change the result.")
    _check_facts(op.interface_expressions(), _compiled_in(op), "shapes and requires")
    _check_facts(op.expressions(), _compiled_in(op) | _known_at_launch(op), "this op")
    _check_facts(placed, _compiled_in(op) | _known_at_launch(op) - {"SM_COUNT", *_strides(op)}, "requires")
    _check_variants(op)
    _check_callbacks(op)
    for name, value in op.example.items():
        if name not in op.dims:
            raise SpecError(f"example names {name!r}, which is not one of its Dims ({', '.join(op.dims)}).")
        if objection := op.dims[name].objection(value):
            raise SpecError(f"example: {name} must be {objection}, got {value}.")


def _check_callbacks(op: Declaration) -> None:
    known = [*op.inputs, *op.dims]
    for name, tensor in {**op.tensors, **op.outputs}.items():
        if tensor.unused is not None:
            check_names(f"unused of {name}", tensor.unused, [*known, *op.outputs] if name in op.outputs else known)
    for name, accuracy in op.compare.items():
        if isinstance(accuracy, Predicate):
            check_names(f"the predicate of {name}", accuracy.check, [*known, *op.outputs], leading=2)
    for name in (name for variant in op.variants for name, tensor in variant.scratch.items() if tensor.unused):
        raise SpecError(f"scratch {name}: unused is for inputs and outputs.")


def _check_identifier(name: object, what: str) -> None:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise SpecError(f"{what}, {name!r}, must be made of ASCII letters, digits and underscores.")


def _check_inputs(op: Declaration) -> None:
    is_backward = any(name.startswith(GRAD) for name in op.outputs)
    if (keyword := op.out_keyword if is_backward else "out") in op.inputs:
        raise SpecError(f"an input cannot be named {keyword}: a call passes its outputs under that name.")
    if sum(isinstance(kind, TensorList) for kind in op.inputs.values()) > 1:
        raise SpecError("an op can take only one TensorList.")
    for name, kind in op.inputs.items():
        if isinstance(kind, Tensor) and kind.fill is not None:
            raise SpecError(f"input {name} has a fill, which only outputs and scratch can have.")
        if isinstance(kind, Tensor) and kind.declared_strides is not None:
            raise SpecError(f"input {name} declares strides, which only an output can. An input can be `strided`.")
        if isinstance(kind, Tensor) and any(isinstance(axis, Maybe) and axis.when is not None for axis in kind.shape):
            raise SpecError(f"input {name}: the call decides whether it has a Maybe axis, so that takes no `when`.")
        if isinstance(kind, Scalar) and (odd := [format for format in formats_of(kind.dtype) if format in ARRAYS_ONLY]):
            raise SpecError(f"input {name}: only an array can be of {odd[0]}. Pass an f32, or its bits as a u8.")
        if isinstance(kind, Axes):
            raise SpecError(f"input {name}: an integer argument can set a Dim, but not Axes.")
        if isinstance(kind, Tensor | Scalar) and not kind.optional and op.signature.parameters[name].default is None:
            raise SpecError(f"input {name} defaults to None, so declare it with optional=True.")


def check_written_array(what: str, tensor: Tensor) -> None:
    if tensor.optional or tensor.inplace or tensor.strided or tensor.flat or tensor.values is not None:
        raise SpecError(f"{what}: optional, inplace, strided, flat and values are for inputs.")
    for axis in (axis for axis in tensor.shape if isinstance(axis, Maybe)):
        if axis.when is None:
            raise SpecError(f"{what}: only an input can leave an axis out. Say when it is there, with Maybe(when=).")
        if not isinstance(axis.when, Expr) or any(isinstance(symbol, Dim) for symbol in symbols(axis.when)):
            raise SpecError(f"{what}: Maybe's `when` must be a condition on flags, optional inputs and dtypes.")
    if tensor.declared_strides is not None and not what.startswith("output"):
        raise SpecError(f"{what} declares strides, which only an output can.")
    for format in formats_of(tensor.dtype):
        whole = isinstance(tensor.fill, int) and format.min <= tensor.fill <= format.max
        if tensor.fill is not None and not (whole or (format.kind == "float" and isinstance(tensor.fill, int | float))):
            raise SpecError(f"{what}: fill={tensor.fill!r} is not a value of {format}.")


def _check_definitions_agree(op: Declaration) -> None:
    seen: dict[str, object] = {}
    named: list[Dim | Param | DType] = [s for s in symbols(*op.expressions()) if isinstance(s, Dim | Param)]
    for thing in (*named, *op.mentioned_dtypes()):
        definition = (type(thing), [getattr(thing, field.name) for field in dataclasses.fields(thing)])
        if seen.setdefault(thing.name, definition) != definition:
            raise SpecError(f"the name {thing.name} is used for two different Dims, Params or DTypes.")


def _check_everything_is_set(op: Declaration) -> None:
    """Each Dim, and each DType with a choice, needs an input to take its value from."""
    dims = {kind.name for kind in op.inputs.values() if isinstance(kind, Dim)}
    dims |= {s.name for tensor in op.tensors.values() if not tensor.flat for s in tensor.sizes if isinstance(s, Dim)}
    for name in op.dims.keys() - dims:
        raise SpecError(f"no input sets Dim {name}: it must be a whole axis of an input, or an integer argument.")
    dtypes = {kind.name for kind in op.inputs.values() if isinstance(kind, DType)}
    dtypes |= {tensor.dtype.name for tensor in op.tensors.values() if isinstance(tensor.dtype, DType)}
    for name, dtype in op.dtypes.items():
        if name not in dtypes and len(dtype.options) > 1:
            raise SpecError(f"no input sets DType {name}: it must be the dtype of an array, or a dtype argument.")


def _compiled_in(op: Declaration) -> set[str]:
    facts = {f"{name}.given" for name in op.switches} | {f"{name}.size" for name in op.dtypes}
    return facts | {f"{name}.is_{format}" for name in op.dtypes for format in FORMATS}


def _known_at_launch(op: Declaration) -> set[str]:
    return {
        "ARCH",
        "SHARED_LIMIT",
        "SM_COUNT",
        *_strides(op),
        *(f"{name}.address" for name in (*op.tensors, *op.outputs)),
    }


def _strides(op: Declaration) -> list[str]:
    return [f"{name}_stride{axis}" for name, tensor in op.tensors.items() for axis in tensor.strides]


def _check_facts(sizes: Iterable[Size], known: set[str], place: str) -> None:
    for symbol in symbols(*sizes):
        if isinstance(symbol, Dim | Param) or symbol.name in known:
            continue
        subject, _, fact = symbol.name.partition(".")
        if fact == "given":
            raise SpecError(f"given({subject!r}) needs a Flag or an optional input of that name.")
        if fact == "address":
            raise SpecError(
                f"aligned({subject!r}) needs an input or output array of that name, and cannot be part of a shape."
            )
        raise SpecError(f"{symbol.name} has no value in {place}.")


def _check_variants(op: Declaration) -> None:
    names = [variant.name for variant in op.variants]
    for variant in op.variants:
        _check_identifier(variant.name, "a variant's name")
        if names.count(variant.name) > 1:
            raise SpecError(f"two variants are named {variant.name}.")
        for name, tensor in variant.scratch.items():
            check_written_array(f"scratch {name}", tensor)
        for kernel in variant.kernels:
            _check_namespace(op, variant, kernel)
            _check_kernel(op, variant, kernel)
            _check_args(op, variant, kernel)
    if sum(variant.cost is not None for variant in op.variants) == 1:
        raise SpecError("only one variant has a cost, so there is nothing to compare it with.")
    if op.variants[-1].when is not True or op.variants[-1].prefer is not True:
        raise SpecError(
            f"the last variant, {names[-1]}, must have no condition: it takes the calls that no other does."
        )


def _names_in_scope(op: Declaration, variant: Variant, kernel: Kernel) -> Iterator[str]:
    # An integer or dtype argument may share the name of the Dim or DType that it sets.
    yield from (name for name, kind in op.inputs.items() if not (isinstance(kind, Dim | DType) and kind.name == name))
    yield from (*op.outputs, *op.dims, *op.params, *op.dtypes, *_strides(op))
    yield from (f"has_{name}" for name in op.switches if not isinstance(op.inputs[name], Flag))
    yield from (*variant.scratch, *variant.define, *kernel.define, *kernel.maps)


def _check_namespace(op: Declaration, variant: Variant, kernel: Kernel) -> None:
    seen = set()
    for name in _names_in_scope(op, variant, kernel):
        _check_identifier(name, "a name")
        if name in CPP_KEYWORDS:
            raise SpecError(f"{name} is a C++ keyword, so a template could not use it: choose another name.")
        if name in _RESERVED or _PRELUDE.fullmatch(name):
            raise SpecError(f"the name {name} is reserved: choose another.")
        if name in seen:
            raise SpecError(f"the name {name} is used twice; arguments, Dims, Params and DTypes share one namespace.")
        seen.add(name)


def _check_args(op: Declaration, variant: Variant, kernel: Kernel) -> None:
    texts = [name for name, value in {**variant.define, **kernel.define}.items() if isinstance(value, str)]
    others = {*texts, *op.dtypes, *(name for name, kind in op.inputs.items() if isinstance(kind, DType))}
    names = [name for name in _names_in_scope(op, variant, kernel) if name not in others]
    for leaf in kernel.leaves:
        if isinstance(leaf.value, str) and leaf.value not in names:
            raise SpecError(f"{kernel.entry}: {leaf} is {leaf.value!r}, expected one of: {', '.join(names)}.")
        if isinstance(leaf.value, str) and isinstance(kind := op.inputs.get(leaf.value), TensorList | Seed):
            advice = "a Scalar(u64)" if isinstance(kind, Seed) else "a Tensor"
            raise SpecError(
                f"{kernel.entry}: only a template can take a {type(kind).__name__}. Make {leaf.value} {advice}."
            )


def _check_kernel(op: Declaration, variant: Variant, kernel: Kernel) -> None:
    static = _compiled_in(op) | {
        "ARCH",
        "SHARED_LIMIT",
        *op.params,
        *(name for name in op.dims if op.dims[name].static),
    }
    compiled_in = [*kernel.cluster, 0 if kernel.min_blocks is None else kernel.min_blocks]
    arrays = {**op.tensors, **op.outputs, **variant.scratch}
    for name, map in kernel.maps.items():
        tensor = arrays.get(map.array)
        if tensor is None or isinstance(tensor, TensorList):
            raise SpecError(f"tensor map {name} is over {map.array!r}, which is not one of the op's arrays.")
        if len(map.box) != len(tensor.shape if map.shape is None else map.shape):
            raise SpecError(f"tensor map {name}: its box and its shape differ in rank.")
        if map.shape is not None and map.strides is None and tensor.strides:
            raise SpecError(f"tensor map {name} reshapes the strided array {map.array}, so it needs strides too.")
        if map.strides is None and tensor.declared_strides is not None:
            raise SpecError(f"tensor map {name} is over {map.array}, which declares strides, so it needs strides too.")
        compiled_in += [*map.box, map.swizzle]
    for symbol in symbols(*compiled_in):
        if symbol.name not in static:
            raise SpecError(f"{kernel.template}: min_blocks, cluster, box and swizzle are compiled in, not {symbol}.")
