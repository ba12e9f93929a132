"""Plans for a `__global__` function that the user wrote.

Its parameters' types are known only once it is compiled. So its plan starts with an `Entry`, which says what the
declaration passes, and `bound` then turns that into parameters that can be launched.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

from opspec.codegen.lowering.plan import CompiledSignature, CType, Entry, KernelPlan, Parameter, Passed, Plan
from opspec.errors import CompileError
from opspec.spec.entry import Value
from opspec.spec.expr import show, substitute
from opspec.spec.formats import FORMATS, Format, i64
from opspec.spec.kernels import Kernel

_NVIDIAS = {
    "f64": "double",
    "f32": "float",
    "f16": "__half",
    "bf16": "__nv_bfloat16",
    "e4m3": "__nv_fp8_e4m3",
    "e5m2": "__nv_fp8_e5m2",
    "e8m0": "__nv_fp8_e8m0",
    "e2m1x2": "__nv_fp4x2_e2m1",
}
_UNQUALIFIED_NAME = re.compile(r"(?<![\w.])(?<!::)[A-Za-z_]\w*\b(?!\s*::)")
_MAP_BYTES = 128


def with_choices(text: str, plan: KernelPlan) -> str:
    """Put each DType's type and each compile-time value in place of its name."""
    values = {name: str(value).lower() for name, value in {**plan.constants, **plan.switches}.items()}
    values |= {alias: _NVIDIAS.get(name, FORMATS[name].c_type) for alias, name in plan.types.items()}
    values |= {name: _UNQUALIFIED_NAME.sub(lambda m: values.get(m[0], m[0]), t) for name, t in plan.texts.items()}
    return _UNQUALIFIED_NAME.sub(lambda match: values.get(match[0], match[0]), text)


def options_of(kernel: Kernel, plan: KernelPlan) -> tuple[str, ...]:
    """The value of a macro, as in `-DTILE=BLOCK_DIM`, can name choices too."""
    parts = (option.partition("=") for option in kernel.options)
    return tuple(
        name + sign + (with_choices(value, plan) if name[:2] == "-D" else value) for name, sign, value in parts
    )


def entry_of(kernel: Kernel, plan: KernelPlan, known: Mapping[str, int], arrays: Mapping[str, Format]) -> Entry:
    """`plan` is the kernel's as a template would have it, whose parameters are all that `args` can name."""
    assert kernel.entry is not None
    constants = {**plan.constants, **plan.switches}
    named = {name: Parameter(name, "size", "", size=value) for name, value in constants.items()}
    named |= {p.name: dataclasses.replace(p, format=arrays.get(p.name, p.format)) for p in plan.parameters}

    def passed(value: Value) -> Parameter | float | None:
        if isinstance(value, str):
            return named.get(value) if plan.switches.get(f"has_{value}", True) else None
        if value is None or isinstance(value, float):
            return value
        return Parameter(show(value), "size", "", size=substitute(value, known))

    leaves = tuple(Passed(leaf.position, leaf.member, passed(leaf.value)) for leaf in kernel.leaves)
    function, bracket, arguments = kernel.entry.partition("<")
    return Entry(function + bracket + with_choices(arguments, plan), kernel.arity, leaves)


def bound_plan(plan: Plan, signatures: Sequence[CompiledSignature | None]) -> Plan:
    if not any(kernel.entry or kernel.shared_type for kernel in plan.kernels):
        return plan
    return dataclasses.replace(plan, kernels=tuple(map(bound, plan.kernels, signatures)))


def bound(kernel: KernelPlan, signature: CompiledSignature | None) -> KernelPlan:
    """The kernel as it is launched. Raises if `args` do not fit the function's parameters."""
    if kernel.shared_type and signature is not None:
        kernel = dataclasses.replace(kernel, shared=signature.shared)
    if kernel.entry is None or signature is None:
        return kernel
    entry, declarations = kernel.entry, signature.declarations
    names = [f"`{text}`" if text else f"number {place + 1}" for place, text in enumerate(declarations)]
    if entry.count != len(names):
        odd = f"Nothing is passed for its parameter {names[entry.count]}" if entry.count < len(names) else ""
        odd = odd or (f"Its last parameter is {names[-1]}" if names else "It takes none")
        raise CompileError(f"{entry.name} has {len(names)} parameters, but args has {entry.count} items. {odd}.")
    fields: list[list[tuple[CType, Parameter]]] = [[] for _ in names]
    for leaf, c_type in zip(entry.leaves, signature.types, strict=True):
        place = f"{f'{leaf.member} of ' if leaf.member else ''}{entry.name}'s parameter {names[leaf.position]}"
        if leaf.value is not None:
            fields[leaf.position].append((c_type, _converted(leaf.value, c_type, place)))
    parameters = tuple(map(_packed, names, signature.sizes, fields))
    return dataclasses.replace(kernel, symbol=signature.symbol, parameters=parameters)


def _packed(name: str, size: int, fields: list[tuple[CType, Parameter]]) -> Parameter:
    fields = sorted(fields, key=lambda field: field[0].offset)
    for (first, one), (second, other) in itertools.pairwise(fields):
        if first.offset + first.size > second.offset:
            raise CompileError(f"{one.c_type} and {other.c_type} share their bytes, so only one can be passed.")
    return Parameter(name, "packed", "", count=size, fields=tuple((c_type.offset, value) for c_type, value in fields))


def _converted(value: Parameter | float, c_type: CType, place: str) -> Parameter:
    """A field whose `format` is the parameter's own, and whose `c_type` says where it goes, for error messages."""
    target = FORMATS.get(c_type.number or "")
    if isinstance(value, float):
        if c_type.form == "value" and target and target.kind == "float":
            return _constant(value, target, place)
        given = f"the number {value}"
    elif value.kind == "size":
        if c_type.form == "value" and target and target.kind == "float" and isinstance(value.size, int):
            return _constant(value.size, target, place)
        if c_type.form == "value" and target and (target.kind != "float" or target.size >= 4):
            return dataclasses.replace(value, c_type=place, format=target)
        given = f"the size {value.name}"
    elif value.kind == "map":
        if (c_type.form, c_type.size) == ("value", _MAP_BYTES):
            return dataclasses.replace(value, c_type=place)
        given = f"the tensor map {value.name}"
    elif value.kind == "pointer":
        assert value.format is not None
        if c_type.form == "pointer" and (target is None or _can_point_to(target, value.format)):
            return dataclasses.replace(value, c_type=place, format=None)
        given = f"{value.name}, an array of {value.format}"
    else:
        assert value.format is not None
        if target is None and value.format.kind == "float" and value.format.size < 4:
            target = value.format  # a class of the user's own for this narrow float
        fits = target and c_type.form != "pointer" and c_type.size == value.count * target.size
        if target and fits and (target.kind == "float" or value.format.kind != "float"):
            return dataclasses.replace(value, c_type=place, format=target)
        given = f"{value.name}, {'a scalar' if value.count == 1 else f'a tuple of {value.count}'} of {value.format}"
    raise CompileError(f"{place} is {_described(c_type)}, and cannot take {given}.")


def _constant(number: float, format: Format, place: str) -> Parameter:
    """A float that is known now is passed as the integer with its bits."""
    if format.max < abs(number) < float("inf"):
        raise CompileError(f"{place} is {format}, and cannot hold {number}.")
    bits = int.from_bytes(format.round(float(number)).tobytes(), "little", signed=True)
    return Parameter(str(number), "size", place, FORMATS.get(f"i{8 * format.size}", i64), size=bits)


def _can_point_to(pointee: Format, element: Format) -> bool:
    """Bytes can be read as anything and anything as bytes, and unsigned words can hold the bits of floats."""
    if pointee is element or any(format.size == 1 and format.kind != "float" for format in (pointee, element)):
        return True
    if element.kind == "float":
        return pointee.kind == "uint"
    return pointee.kind != "float" and pointee.size == element.size


def _described(c_type: CType) -> str:
    if c_type.form == "pointer":
        return f"a pointer to {c_type.number}" if c_type.number else "a pointer"
    if c_type.form == "items" and c_type.number:
        return f"{c_type.size // FORMATS[c_type.number].size} of {c_type.number}"
    return c_type.number or f"a struct of {c_type.size} bytes, which takes a dict of its members"
