"""Compile an exported library, and make a Python call's C twin."""

import ctypes
import dataclasses
import random
import shutil
import subprocess

import pytest

from opspec import Maybe
from opspec.codegen.bundle.contents import specialisations
from opspec.codegen.c import signature
from opspec.codegen.c.released import function_name
from opspec.codegen.lowering.choices import call_choices
from opspec.runtime.arrays.detect import library_of
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.view import HOST, dense_strides
from opspec.runtime.call.arguments import labelled
from opspec.runtime.call.checks import check_call
from opspec.testing.sizes import Sizes
from opspec.testing.specialisations import Specialisation
from opspec.testing.strategies import draw_case

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
UNTUNED = {"no Param": 0}  # any pin keeps tuned plans out
_NUMBERS = {"float": ctypes.c_float, "double": ctypes.c_double, "int64_t": ctypes.c_int64, "uint64_t": ctypes.c_uint64}

needs_cc = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")


def load(source, *flags):
    shared = source.with_suffix(".so")
    result = subprocess.run(
        ["cc", "-shared", "-fPIC", *flags, source, "-o", shared, "-ldl", "-lpthread"], capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()[:3000]
    return ctypes.CDLL(str(shared))


def two_specialisations(op, arch):
    """The first dtypes with every option off, and the last with every option on."""
    declaration = op._declaration
    ends = []
    for on in (False, True):
        some = list(call_choices(declaration, {name: [on] for name in declaration.switches})) or list(
            call_choices(declaration)
        )
        ends.append(some[-on])
    narrowings = [{name: [value] for name, value in choices.items()} for choices in ends[: 1 + (ends[0] != ends[1])]]
    return [entry for narrowed in narrowings for entry in specialisations(declaration, arch, narrowed, [])]


def cases(op, contents, sm_count, each):
    """Drawn cases around each variant's conditions, which leave the choice of variant open."""
    rng = random.Random(0)
    for plan in (plan for entry in contents if entry.op is op._declaration for plan in entry.plans):
        sizes = Sizes(op._declaration, plan, sm_count)
        for _ in range(0 if sizes.smallest is None else each):
            if case := draw_case(op, Specialisation(plan, sm_count, sizes), rng.choice):
                yield case


def call_of(op, case):
    """As C can pass it: a list as a list, and no view that Python would copy."""
    for layouts in (case.layouts, dict.fromkeys(case.layouts, "offset")):
        arguments = dataclasses.replace(case, layouts=layouts).arguments(op)
        out = arguments.pop(op._declaration.out_keyword)
        if name := op._declaration.list_input:
            arguments[name] = [item[...] for item in arguments[name]]
        call = check_call(op._declaration, arguments, out)
        if any(output.strides for output in call.match.outputs.values()):
            out = [NUMPY.empty(o.shape, o.format, HOST, o.strides) for o in call.match.outputs.values()]
            call = check_call(op._declaration, arguments, out)
        if not any(call.values[f"{name}.copied"] for name in call.views):
            return call
    raise AssertionError(f"{case} needs a copy")


def views_of(op, arguments, out):
    groups = labelled(op, arguments, out)
    return {name: [library_of(array).view(array, 0) for array in group.values()] for name, group in groups.items()}


def c_arguments(call, views=None, arguments=None):
    """By name, without the scratch and the stream. Other views and scalars may stand in for the call's own."""
    passed = views or call.views, arguments or call.arguments
    return {argument.name: _value(call, argument, *passed) for argument in signature.arguments(call.op)}


def _value(call, argument, views, arguments):
    role, name, choices = argument.role, argument.subject, call.match.choices
    if role == "size":
        return ctypes.c_int64(call.match.sizes[name])
    if role in ("dtype", "flag"):
        return signature.CODES[choices[name]] if role == "dtype" else int(choices[name])
    if role == "seed":
        return ctypes.c_uint64(arguments[name])
    if not choices.get(name, True):
        return 0 if role == "axis" else None
    if role == "scalar":
        value, kind = arguments[name], _NUMBERS[argument.c_type.removeprefix("const ").strip(" *")]
        values = value if isinstance(value, tuple) else (value,)
        return (kind * len(values))(*values) if argument.c_type.endswith("*") else kind(value)
    if role in ("list", "array"):
        pointers = [view.address for view in views[name]]
        return (ctypes.c_void_p * len(pointers))(*pointers) if role == "list" else ctypes.c_void_p(pointers[0])
    tensor, view = call.op.tensors[name], views[name][0]
    if role == "axis":
        return int(len(view.shape) == len(tensor.shape))
    strides = [stride // view.format.size for stride in view.strides]
    if len(strides) < len(tensor.shape):
        strides.insert(next(index for index, axis in enumerate(tensor.shape) if isinstance(axis, Maybe)), 0)
    is_dense = view.strides == dense_strides(view.shape, view.format.size)
    return None if is_dense else (ctypes.c_int64 * len(strides))(*strides)


def scratch_bytes(library, op, arguments):
    size = ctypes.c_size_t(1)
    assert getattr(library, f"opspec_{function_name(op)}_scratch_bytes")(*arguments.values(), ctypes.byref(size)) == 0
    return size.value


def run(library, op, arguments, scratch=None, size=0, stream=None):
    ends = ctypes.c_void_p(scratch), ctypes.c_size_t(size), ctypes.c_void_p(stream)
    return getattr(library, f"opspec_{function_name(op)}")(*arguments.values(), *ends)
