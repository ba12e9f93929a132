"""Render the C library's three files."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opspec.codegen.bundle.contents import Specialisation
from opspec.codegen.c.calls import Function
from opspec.codegen.c.released import function_name, released
from opspec.codegen.c.signature import CODES
from opspec.codegen.c.tables import Tables, format_row
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.lowering.plan import KernelPlan
from opspec.errors import ArgumentError
from opspec.spec.arguments import MAX_RANK
from opspec.spec.declaration import Declaration
from opspec.spec.formats import FORMATS
from opspec.templates import ROOT
from opspec.version import VERSION

STATUSES = {
    "OK": (0, "success"),
    "BAD_SIZE": (1, "a size is out of range, or breaks a condition of the op"),
    "BAD_POINTER": (2, "a pointer is NULL or misaligned, or a stride is negative or repeats what is written"),
    "BAD_SCALAR": (3, "a scalar is out of range"),
    "OVERLAP": (4, "an array that is written overlaps another"),
    "BAD_SCRATCH": (5, "the scratch is too small, or not aligned to 256 bytes"),
    "NOT_BUILT": (6, "no kernel was built for this GPU with these dtypes, flags, optional arguments and static sizes"),
    "TOO_LARGE": (7, "the launch would need more blocks, threads or shared memory than the GPU has"),
    "NO_DRIVER": (8, "no NVIDIA driver for CUDA 12 or later was found"),
    "DRIVER_ERROR": (1000, "plus the driver's CUresult"),
}


def file_names(name: str) -> list[str]:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ArgumentError(f"--name {name!r} must start with a letter, and have only letters, digits and underscores.")
    return [f"{name}.h", f"{name}.c", "CMakeLists.txt"]


def check_names(name: str, ops: Sequence[Declaration]) -> None:
    functions = [*map(function_name, ops), *(earlier.name for earlier in map(released, ops) if earlier)]
    taken = {"version", "status_text", "dtype", *(f"{function}_scratch_bytes" for function in functions)}
    taken |= {function for function in functions if functions.count(function) > 1}
    for op in ops:
        if op.name in taken:
            raise ArgumentError(f"The C library already has something named {name}_{op.name}. Rename the op {op.name}.")


def files(name: str, contents: Sequence[Specialisation], builds: Mapping[KernelPlan, Build]) -> dict[str, bytes]:
    import jinja2

    tables, ops = Tables(builds), list[dict[str, Any]]()
    for op in dict.fromkeys(entry.op for entry in contents):
        own = [entry for entry in contents if entry.op is op]
        function = Function(op, own, tables)
        described = {"name": function_name(op), "doc": _doc(op, own), "released": released(op)}
        ops.append({**described, "function": function, "arguments": function.arguments})
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "host" / "c"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=_comment, initialiser=_initialiser, words=_words)
    names = {
        "name": name,
        "version": VERSION,
        "architectures": sorted({entry.arch for entry in contents}),
        "codes": CODES,
        "statuses": STATUSES,
        "formats": [format_row(FORMATS[format]) for format in CODES],
        "limits": {
            "MAX_RANK": MAX_RANK,
            "MAX_SLOTS": tables.most_slots,
            "MAX_PARAMETERS": tables.most_parameters,
            "MAX_PARAMETER_BYTES": tables.most_parameter_bytes,
        },
        "nodes": list(tables.nodes),
        "images": list(tables.images),
        "scalars": list(tables.scalars),
        "sections": tables.sections,
        "ops": ops,
    }
    templates = ("header.h.j2", "source.c.j2", "CMakeLists.txt.j2")
    texts = (environment.get_template(template).render(names).encode() for template in templates)
    return dict(zip(file_names(name), texts, strict=True))


def _doc(op: Declaration, contents: Sequence[Specialisation]) -> list[str]:
    built = {name: dict.fromkeys(str(entry.choices[name]) for entry in contents) for name in contents[0].choices}
    listing = [f"  {name}: {', '.join(values)}" for name, values in built.items()]
    return [*(inspect.getdoc(op.reference) or op.name).splitlines(), *(["", "Built for:", *listing] if built else [])]


def _comment(text: str) -> str:
    """Nothing may end the comment, open another, join two lines or make a trigraph."""
    plain = "".join(c if c.isprintable() else " " for c in text.replace("×", "x")).rstrip()
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", plain) + "." * plain.endswith("\\")


def _initialiser(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "{" + ", ".join(map(_initialiser, value)) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return "INT64_MIN" if value == -(2**63) else str(int(value) if isinstance(value, bool) else value)


def _words(data: bytes) -> str:
    """Eight bytes to a number: the driver wants a cubin aligned, and a compiler reads fewer numbers faster."""
    words = [f"{word:#x}" if word else "0" for word in np.frombuffer(data + bytes(-len(data) % 8), "<u8").tolist()]
    return "\n".join(",".join(words[start : start + 12]) + "," for start in range(0, len(words), 12))
