"""Ask the compiler for the parameters of a user's `__global__` function, and for the size of a type.

A few lines after the user's file put each parameter's size and type into a table, which is read back from the PTX.
"""

import re
import struct
from collections.abc import Iterable, Iterator

from opspec.codegen.lowering.plan import CompiledSignature, CType, Entry
from opspec.spec.formats import FORMATS

_NUMBERS = (None, "i", "u", "bool", "f32", "f64", "f16", "bf16", "e4m3", "e5m2")  # as in lib/signature.cuh
_FORMS = ("value", "pointer", "items")
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", "__nv_fp8": "cuda_fp8.h", "__nv_fp4": "cuda_fp4.h"}
_TABLE = re.compile(r"opspec_signature_table\[(\d+)\] = \{([^}]*)\}")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)

PLACE = "Kernel."  # errors in these lines are given as in `Kernel.entry` and `Kernel.args[2]`


def question(entry: Entry) -> str:
    """The lines that follow the user's file."""
    lines = [f"#include <{header}>" for name, header in _HEADERS.items() if name in entry.name]
    lines += ['#include "lib/signature.cuh"', f'#line 1 "/{PLACE}entry"']
    lines += [f"using opspec_parameters = decltype(opspec_signature::parameters(&{entry.name}));"]
    rows = [f"sizeof(opspec_parameters::At<{position}>)," for position in range(entry.count)]
    for position, member, _ in entry.leaves:
        place = f'#line 1 "/{PLACE}args[{position}]{member}"'
        indices = re.finditer(r"\[(\d+)\]", member)
        lines += [f"{place}\nOPSPEC_HOLDS({position}, {member[: index.start()]}, {index[1]})" for index in indices]
        rows += [place, f"OPSPEC_ROW({position}, {member}),"]
    lines += ["__device__ int opspec_signature_table[] = {opspec_parameters::count,", *rows]
    return "\n".join([*lines, "1};\n"])  # the PTX would leave out zeros at the end


def answer(entry: Entry, symbol: str, ptx: str, texts: Iterable[str]) -> CompiledSignature:
    """`texts` are the user's files, in which the parameters' names are looked up for error messages."""
    table = _TABLE.search(ptx)
    assert table is not None
    data = bytes(map(int, table[2].split(","))).ljust(int(table[1]), b"\0")
    count, *numbers = struct.unpack(f"<{len(data) // 4}i", data)
    sizes, rows = numbers[: entry.count], numbers[entry.count : -1]
    types = [_c_type(*rows[start : start + 5]) for start in range(0, len(rows), 5)]
    declared = (found for text in texts for found in _declarations(entry.name, text) if len(found) == count)
    return CompiledSignature(symbol, next(declared, [""] * count), sizes, types)


def size_question(c_type: str) -> str:
    return f'#line 1 "/{PLACE}shared"\n__device__ int opspec_shared_bytes = sizeof({c_type});\n'


def size_answer(ptx: str) -> int:
    size = re.search(r"opspec_shared_bytes = (\d+)", ptx)
    assert size is not None
    return int(size[1])


def _c_type(offset: int, size: int, form: int, number: int, number_size: int) -> CType:
    name = _NUMBERS[number]
    name = f"{name}{8 * number_size}" if name in ("i", "u") else name
    return CType(offset, size, _FORMS[form], name if name in FORMATS else None)


def _declarations(entry: str, text: str) -> Iterator[list[str]]:
    """The parameter lists of the kernels of this name, as they are written. One that a macro declares is not found."""
    name = re.escape(entry.partition("<")[0].rpartition(":")[2].strip())
    for match in re.finditer(rf"__global__[^;{{}}]*?\b{name}\s*\(([^;{{}}]*)\)", _COMMENT.sub(" ", text)):
        parameters, depth = [""], 0
        for character in " ".join(match[1].split()):
            depth += (character in "(<[") - (character in ")>]")
            if character == "," and depth == 0:
                parameters.append("")
            else:
                parameters[-1] += character
        yield [parameter.strip() for parameter in parameters if parameter.strip()]
