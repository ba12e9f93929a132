"""An op's C parameters: its inputs, its outputs, its dtypes and then its sizes."""

import re
from dataclasses import dataclass
from typing import Literal

from opspec.spec.arguments import Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.formats import FORMATS, Format, f32, f64, i64, u64
from opspec.spec.summary import describe_argument, describe_dim
from opspec.spec.symbols import Axes, DType, Maybe, formats_of

# Programs are compiled against these numbers, so a new format goes at the end.
_NUMBERED = ("f64", "f32", "f16", "bf16", "e4m3", "e5m2", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bool")
CODES = {name: code for code, name in enumerate((*_NUMBERED, "e8m0", "e2m1x2"), start=1)}

_C_TYPES = {"f64": "double", "f32": "float"} | {n: f.c_type for n, f in FORMATS.items() if f.kind in ("int", "uint")}
# C++ keywords are refused in a declaration. These are C's own, ours, and what standard headers make into macros.
_TAKEN = re.compile(
    r"typeof\w*|scratch(_bytes)?|opspec_\w*|OPSPEC_\w*|_[A-Z_]\w*|\w+_t|linux|unix|errno|complex|noreturn|I"
    r"|NULL|EOF|NAN|INFINITY|std(in|out|err)|(U?INT|SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT)\w*_(MIN|MAX|WIDTH)"
)

Role = Literal["array", "list", "strides", "axis", "scalar", "seed", "flag", "dtype", "size"]


@dataclass(frozen=True)
class Argument:
    role: Role
    subject: str  # its name in the declaration
    name: str  # in the header
    c_type: str  # ready to go before the name
    note: str


def passed_as(dtype: Format | DType) -> Format:
    """Scalars of the formats that C lacks, or that the call chooses, are converted and checked by the library."""
    formats = formats_of(dtype)
    if formats in ((f32,), (u64,)):
        return formats[0]
    return f64 if any(format.kind == "float" for format in formats) else i64


def arguments(op: Declaration) -> list[Argument]:
    found: list[Argument] = []

    def add(role: Role, subject: str, c_type: str, note: str, suffix: str = "") -> None:
        name = subject + suffix
        name = f"arg_{name}_" if _TAKEN.fullmatch(name) else name
        while any(name == other.name for other in found):
            name += "_"
        found.append(Argument(role, subject, name, c_type if c_type.endswith("*") else f"{c_type} ", note))

    for name, kind in {**op.inputs, **op.outputs}.items():
        optional = ", or NULL" if getattr(kind, "optional", False) else ""
        if isinstance(kind, TensorList):
            add("list", name, f"const {_element(kind)} *const *", f"{kind}, as a host array of device pointers")
        elif isinstance(kind, Tensor):
            use = ", written" if name in op.outputs else ", updated in place" if kind.inplace else ""
            use += f", with the strides {kind.declared_strides} in elements" if kind.declared_strides else ""
            add("array", name, f"{'' if use else 'const '}{_element(kind)} *", f"{kind}{use}{optional}")
            if kind.strided and len(kind.shape) > 1:
                note = "in elements, for each axis but the last, on the host; NULL if it is dense"
                add("strides", name, "const int64_t *", note, "_strides")
            for axis in kind.shape:
                if isinstance(axis, Maybe) and axis.when is None:
                    add("axis", name, "int", f"0 if {name} leaves that axis out", f"_has_{axis.dim}")
        elif isinstance(kind, Scalar):
            c_type, note = _C_TYPES[passed_as(kind.dtype).name], describe_argument(kind)
            by_value = kind.count is None and not optional
            add(
                "scalar",
                name,
                *((c_type, note) if by_value else (f"const {c_type} *", f"{note}; on the host{optional}")),
            )
        elif isinstance(kind, Seed):
            add("seed", name, "uint64_t", "a seed")
        elif isinstance(kind, Flag):
            add("flag", name, "int", "0 or 1")
    for name, dtype in op.dtypes.items():
        if len(dtype.options) > 1:
            add("dtype", name, "opspec_dtype", " or ".join(map(repr, dtype.options)))
    for name, dim in op.dims.items():
        add(
            "size", name, "int64_t", "the product of any number of axes" if isinstance(dim, Axes) else describe_dim(dim)
        )
    return found


def _element(tensor: Tensor) -> str:
    return "void" if isinstance(tensor.dtype, DType) else _C_TYPES.get(tensor.dtype.name, "void")
