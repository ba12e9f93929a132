"""The first half of a generated launcher: straight-line checks that a call is like the one that it was made from.

A failed check only returns MISS; explaining it is the general path's job. The generated text holds nothing from the
declaration but integers: names are numbered, and every other value is handed in as an object.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opspec.codegen.lowering.choices import facts, format_of
from opspec.codegen.lowering.plan import LIST_CAPACITY
from opspec.runtime.arrays.detect import library_of
from opspec.runtime.arrays.library import Phrases
from opspec.runtime.call import packing, scalars
from opspec.runtime.call.matching import expand
from opspec.runtime.gpu.job import Job
from opspec.runtime.gpu.speller import Speller
from opspec.spec.arguments import MAX_LIST_LENGTH, Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.expr import Size, symbols
from opspec.spec.formats import Format, find_format
from opspec.spec.kernels import MAX_THREADS
from opspec.spec.symbols import Axes, Dim, DType, Maybe

MISS = object()
_MISSES_BEFORE_FORGETTING = 32
_STRUCT_CODES = {"f64": "d", "f32": "f", "i32": "i", "i64": "q", "u32": "I", "u64": "Q"}


class Script:
    """The body of a function, and the objects that it mentions."""

    def __init__(self, **names: Any) -> None:
        self.names = names
        self.lines: list[str] = []

    def add(self, *lines: str) -> None:
        self.lines += lines

    def constant(self, value: object) -> str:
        name = f"k{len(self.names)}"
        self.names[name] = value
        return name

    def let(self, expression: str) -> str:
        if expression.isalnum():
            return expression
        name = f"v{len(self.lines)}"
        self.add(f"{name} = {expression}")
        return name

    def miss_if(self, *conditions: str) -> None:
        if real := [condition for condition in conditions if condition]:
            self.add(f"if {' or '.join(real)}:", "    return MISS")

    def define(self, signature: str) -> Callable[..., Any]:
        source = f"def generated{signature}:\n" + "".join(f"    {line}\n" for line in self.lines)
        exec(compile(source, "<opspec launcher>", "exec"), self.names)
        return self.names["generated"]


@dataclass
class Variables:
    """What the checks leave for the second half, each as the text of a Python expression."""

    phrases: Phrases
    speller: Speller
    symbols: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, str] = field(default_factory=dict)
    addresses: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, list[str]] = field(default_factory=dict)
    fields: dict[str, tuple[str, str]] = field(default_factory=dict)  # a struct code and its values, for a parameter
    geometries: list[list[str]] = field(default_factory=list)  # each kernel's grid, block and shared bytes

    def python(self, size: Size) -> str:
        return self.speller.python(size, self.symbols)


def write_checks(script: Script, job: Job, phrases: Phrases) -> Variables | None:
    """Return None if calls like this one are better left to the general path."""
    call = job.call
    owners = [view.owner for views in call.views.values() for view in views] + list(job.outputs.values())
    name = call.op.list_input
    if name is not None and len(call.views[name]) > LIST_CAPACITY:
        return None
    if not all(hasattr(owner, "dtype") and library_of(owner) is call.library for owner in owners):
        return None
    checks = _Checks(script, job, phrases)
    checks.write()
    # A wrong rank fails to unpack, an odd tensor to answer, and a wrong scalar to convert.
    failures = "except (ValueError, RuntimeError, ZeroDivisionError):"
    script.lines = ["try:", *(f"    {line}" for line in script.lines), failures, "    return MISS"]
    return checks.variables


class _Checks:
    def __init__(self, script: Script, job: Job, phrases: Phrases) -> None:
        self.script, self.job, self.call, self.op, self.phrases = script, job, job.call, job.call.op, phrases
        known = facts(self.op, self.call.match.choices) | {"SM_COUNT": job.device.sm_count}
        positive = {name for name, dim in self.op.dims.items() if dim.min > 0}
        self.variables = Variables(phrases, Speller(script.let, known, positive))
        self.axes: dict[str, list[str]] = {}
        self.extents: dict[str, str] = {}  # the bytes from each array's first element to the end of its last

    def write(self) -> None:
        arrays = {name: f"a{index}" for index, name in enumerate(self.op.inputs) if name in self.call.views}
        arrays |= self.read_outputs()
        self.script.miss_if(self.phrases.is_watching)
        self.describe({name: array for name, array in arrays.items() if not self.call.is_list(name)})
        for name in self.call.out:
            self.array(name, arrays[name], self.op.outputs[name])
        for index, (name, kind) in enumerate(self.op.inputs.items()):
            argument = f"a{index}"
            if name in self.op.switches and not isinstance(kind, Flag) and not self.call.match.choices[name]:
                self.absent(name, argument)
            elif isinstance(kind, Tensor):
                self.array(name, argument, kind)
            elif isinstance(kind, Scalar):
                self.scalar(name, argument, kind, format_of(kind.dtype, self.call.match.choices))
            else:
                self.setting(name, argument)
        self.bind_dims()
        self.check_shapes()
        self.check_overlaps()
        for condition in (*(condition for condition, _ in self.op.requires), *self.job.selection.guards):
            if (text := self.variables.python(condition)) != "1":
                self.script.miss_if(f"not {text}")
        self.check_geometries()

    def read_outputs(self) -> dict[str, str]:
        if not self.call.out:
            self.script.miss_if("out is not None")
            self.variables.symbols |= {f"{name}.address": "0" for name in self.op.outputs}
            return {}
        arrays = {name: f"o{index}" for index, name in enumerate(self.op.outputs)}
        self.script.miss_if("out is None")
        self.script.add(f"[{', '.join(arrays.values())}] = out if type(out) is tuple or type(out) is list else (out,)")
        return arrays

    def describe(self, arrays: dict[str, str]) -> None:
        """Check each array's type, dtype and device, and read its shape and strides.

        Asking a tensor anything is slow. Where the library has a quick test that arrays are like earlier ones, the
        answers for those are kept, and replaced once a run of calls has failed the test.
        """
        script, start, answers = self.script, len(self.script.lines), []
        script.miss_if(self.phrases.is_tracing)
        for name, array in arrays.items():
            tensor, rank = {**self.op.tensors, **self.op.outputs}[name], len(self.call.views[name][0].shape)
            sizes, strides = ([f"{array}{letter}{axis}" for axis in range(rank)] for letter in "ns")
            script.miss_if(*self.unfit(array, name, not tensor.strided))
            script.add(f"[{', '.join(sizes)}] = {array}.shape")
            answers += sizes
            if tensor.strided or tensor.strides:
                script.add(f"[{', '.join(strides)}] = {self.phrases.strides.format(array)}")
                answers += strides
        if self.phrases.remember is None or not arrays:
            return
        asking, script.lines = script.lines[start:], script.lines[:start]
        passed, answered = ", ".join(arrays.values()), f"[{', '.join(answers)}]"
        memory = script.constant(
            [(lambda *_: False, ()), _MISSES_BEFORE_FORGETTING]
        )  # the test and answers; the misses
        script.add(f"is_like, answers = {memory}[0]", f"if is_like({passed}):")
        script.add(f"    {answered} = answers", f"    {memory}[1] = 0", "else:", *(f"    {line}" for line in asking))
        script.add(f"    {memory}[1] += 1", f"    if {memory}[1] > {_MISSES_BEFORE_FORGETTING}:")
        script.add(f"        {memory}[:] = ({script.constant(self.phrases.remember)}({passed}), {answered}), 0")

    def absent(self, name: str, argument: str) -> None:
        self.script.miss_if(f"{argument} is not None")
        kind = self.op.inputs[name]
        if isinstance(kind, Tensor):
            self.variables.symbols |= {f"{name}.address": "0", **{f"{name}_stride{axis}": "0" for axis in kind.strides}}
        elif isinstance(kind, Scalar):
            size = (kind.count or 1) * format_of(kind.dtype, self.call.match.choices).size
            self.variables.fields[name] = (f"{size}s", 'b""')

    def setting(self, name: str, argument: str) -> None:
        """A flag, a seed, or an argument that sets a Dim or a DType."""
        script, kind = self.script, self.op.inputs[name]
        if isinstance(kind, Flag):
            script.miss_if(f"{argument} is not {bool(self.call.match.choices[name])}")
        elif isinstance(kind, DType):
            same, format = script.constant(self.call.arguments[name]), format_of(kind, self.call.match.choices)
            found = f"{script.constant(find_format)}({argument})"
            script.miss_if(f"{argument} is not {same} and {found} is not {script.constant(format)}")
        elif isinstance(kind, Seed):
            convert = script.constant(functools.partial(scalars.seed, name))
            quick = f"{argument} if type({argument}) is int and 0 <= {argument} < {2**64} else {convert}({argument})"
            key = script.let(f"{script.constant(packing.fresh_key())} if {argument} is None else {quick}")
            self.variables.fields[name] = ("QQ", f"{key}, {argument} is None")
        else:
            script.miss_if(f"type({argument}) is not int", f"not 0 <= {argument} < {2**63}")
            self.variables.shapes[name] = [argument]

    def scalar(self, name: str, argument: str, kind: Scalar, format: Format) -> None:
        script = self.script
        convert = script.constant(functools.partial(scalars.scalar, name, kind=kind, format=format))
        if format.name not in _STRUCT_CODES:
            self.variables.fields[name] = (
                f"{(kind.count or 1) * format.size}s",
                script.let(f"{convert}({argument}).tobytes()"),
            )
            return
        is_float = format.kind == "float"
        # Well inside the limits, a plain number needs no converting; the conversion judges the rest.
        margin = max(abs(kind.above or 0) * format.eps * 2, format.tiny) if is_float else 1
        lows = (format.min, kind.min, None if kind.above is None else kind.above + margin)
        low = script.constant(max(bound for bound in lows if bound is not None))
        high = script.constant(format.max if kind.max is None else min(kind.max, format.max))

        def plain(item: str) -> str:
            infinite = f" or {item} == {script.constant(float('inf'))}" if is_float and kind.max is None else ""
            return f"type({item}) is {'float' if is_float else 'int'} and ({low} <= {item} <= {high}{infinite})"

        fits = plain(argument)
        if kind.count is not None:
            items = " and ".join(plain(f"{argument}[{index}]") for index in range(kind.count))
            fits = f"type({argument}) is tuple and len({argument}) == {kind.count} and {items}"
        value = script.let(f"{argument} if {fits} else {convert}({argument}).tolist()")
        self.variables.fields[name] = (
            f"{kind.count or 1}{_STRUCT_CODES[format.name]}",
            f"*{value}" if kind.count else value,
        )

    def unfit(self, array: str, name: str, dense: bool) -> list[str]:
        view = self.call.views[name][0]
        owner: Any = view.owner
        dtype = self.script.constant(owner.dtype)
        return [
            f"type({array}) is not {self.script.constant(type(owner))}",
            f"{array}.dtype is not {dtype} and {array}.dtype != {dtype}",
            self.phrases.is_unfit.format(array),
            self.phrases.is_unfit_float.format(array) if view.format.kind == "float" else "",
            f"not {self.phrases.is_dense.format(array)}" if dense else "",
        ]

    def array(self, name: str, array: str, tensor: Tensor) -> None:
        script, variables, view = self.script, self.variables, self.call.views[name][0]
        sizes = [f"{array}n{axis}" for axis in range(len(view.shape))]
        unpack = f"[{', '.join(sizes)}] = "
        variables.arrays[name], variables.shapes[name] = array, sizes
        self.extents[name] = " * ".join([*sizes, str(view.format.size)])
        if self.call.is_list(name):
            script.miss_if(
                f"type({array}) is not list and type({array}) is not tuple", f"not 0 < len({array}) <= {LIST_CAPACITY}"
            )
            unfit = " or ".join(filter(None, [*self.unfit("item", name, True), f"item.shape != {array}[0].shape"]))
            script.add(f"for item in {array}:", f"    if {unfit}:", "        return MISS", f"{unpack}{array}[0].shape")
            variables.shapes[name] = [script.let(f"len({array})"), *sizes]
            variables.addresses[name] = addresses = script.let(
                f"[{self.phrases.address.format('item')} for item in {array}]"
            )
            bits = script.let(f"{script.constant(functools.reduce)}({script.constant(operator.or_)}, {addresses})")
            packed = f"{script.constant(packing.pack_list)}(0, 0, {addresses})"
            variables.fields[name] = (f"{packing.LIST_BYTES}s", packed)
        else:
            variables.addresses[name] = bits = script.let(self.phrases.address.format(array))
            if isinstance(tensor, TensorList):
                item_bytes = script.let(" * ".join([*sizes[1:], str(view.format.size)]))
                packed = f"{script.constant(packing.pack_list)}(0, {item_bytes} or 256, ({bits},))"
                variables.fields[name] = (f"{packing.LIST_BYTES}s", packed)
                script.miss_if(f"{sizes[0]} > {MAX_LIST_LENGTH}")
                bits = script.let(f"{bits} | ({item_bytes} if {sizes[0]} > 1 else 0)")
        script.miss_if(f"{bits} % {view.format.size}" if view.format.size > 1 else "")
        if tensor.strided or tensor.strides:
            bits = self.strides(name, array, tensor, bits)
        variables.symbols[f"{name}.address"] = f"({bits} % 256)"

    def strides(self, name: str, array: str, tensor: Tensor, bits: str) -> str:
        """Check a strided array, name its strides in elements, and return its address with their bits added."""
        script, sizes, itemsize = self.script, self.variables.shapes[name], self.call.views[name][0].format.size
        raw = [f"{array}s{axis}" for axis in range(len(sizes))]
        script.miss_if(*(f"not {size}" for size in sizes))
        if self.phrases.strides_in_bytes:
            script.miss_if(*(f"{stride} < 0 or {stride} % {itemsize}" for stride in raw))
            raw = [f"{stride} // {itemsize}" for stride in raw]
        strides = [script.let(f"{stride} if {size} > 1 else 0") for stride, size in zip(raw, sizes, strict=True)]
        script.miss_if(
            *(f"{size} > 1 and {stride} != 1" for size, stride in zip(sizes[-1:], strides[-1:], strict=True))
        )
        reaches = [f"({size} - 1) * {stride}" for size, stride in zip(sizes, strides, strict=True)]
        self.extents[name] = f"({' + '.join(['1', *reaches])}) * {itemsize}"
        if name in self.call.written:  # each axis must step over all that lies inside it
            for axis in range(len(sizes) - 1):
                script.miss_if(f"{sizes[axis]} > 1 and {strides[axis]} <= {' + '.join(reaches[axis + 1 :])}")
        if len(strides) < len(tensor.shape):
            strides.insert(next(index for index, axis in enumerate(tensor.shape) if isinstance(axis, Maybe)), "0")
        self.variables.symbols |= {f"{name}_stride{axis}": strides[axis] for axis in tensor.strides}
        return f"({bits} | ({' | '.join(strides[:-1]) or 0}) * {itemsize})"

    def bind_dims(self) -> None:
        """Give each Dim the first size that stands for it, as the general path does."""
        found: dict[str, str] = {}
        for name, kind in self.op.inputs.items():
            sizes = self.variables.shapes.get(name)
            if isinstance(kind, Dim) and sizes:
                found.setdefault(kind.name, sizes[0])
            elif isinstance(kind, Tensor) and sizes is not None and not kind.flat:
                pairs = list(zip(expand(kind, len(sizes)) or [], sizes, strict=True))
                for axis, size in pairs:
                    if isinstance(axis, Dim):
                        found.setdefault(axis.name, size)
                for axes in kind.shape:
                    if isinstance(axes, Axes) and axes.name not in found:
                        self.axes[axes.name] = [size for axis, size in pairs if isinstance(axis, tuple)]
                        found[axes.name] = self.script.let(" * ".join(self.axes[axes.name]) or "1")
        for name, dim in self.op.dims.items():
            self.variables.symbols[name] = size = found.get(name, "1")
            if name in found and dim.static:
                self.script.miss_if(f"{size} != {self.call.match.sizes[name]}")
            elif name in found:
                self.script.miss_if(
                    f"{size} < {int(dim.min)}" if dim.min else "",
                    f"{size} > {int(dim.max)}" if dim.max is not None else "",
                    f"{size} % {int(dim.multiple_of)}" if dim.multiple_of > 1 else "",
                )

    def declared_shape(self, sizes: Sequence[Size]) -> list[str]:
        shape: list[str] = []
        for size in sizes:
            if isinstance(size, Axes):
                shape += self.axes.get(size.name, [])
            else:
                shape.append(
                    self.variables.symbols[size.name] if isinstance(size, Dim) else self.variables.python(size)
                )
        return shape

    def check_shapes(self) -> None:
        for name, kind in (*self.op.inputs.items(), *self.op.outputs.items()):
            sizes = self.variables.shapes.get(name)
            if isinstance(kind, Dim) and sizes:
                expected = [self.variables.symbols[kind.name]]
            elif isinstance(kind, Tensor) and sizes is not None:
                expected = self.declared_shape(kind.sizes_at(len(sizes)))
                expected = [" * ".join(expected) or "1"] if len(expected) != len(sizes) else expected  # a flat array
            elif isinstance(kind, Tensor) and name in self.op.outputs:
                self.variables.shapes[name] = shape = [
                    self.script.let(size) for size in self.declared_shape(kind.sizes)
                ]
                self.script.miss_if(*(f"{size} < 0" for size in shape if size[0] == "v"))
                continue
            else:
                continue
            self.script.miss_if(
                *(f"{got} != {wanted}" for got, wanted in zip(sizes, expected, strict=True) if got != wanted)
            )

    def check_overlaps(self) -> None:
        """Ranges that meet may still interleave without overlap: the general path decides."""
        if not self.call.written:
            return
        addresses = self.variables.addresses
        ends = {
            name: self.script.let(f"{addresses[name]} + {extent}")
            for name, extent in self.extents.items()
            if not self.call.is_list(name)
        }
        for index, name in enumerate(self.call.written):
            for other in self.extents:
                if self.call.is_list(other):
                    meets = f"start < {ends[name]} and {addresses[name]} < start + {self.extents[other]}"
                    self.script.add(f"for start in {addresses[other]}:", f"    if {meets}:", "        return MISS")
                elif other not in self.call.written[: index + 1]:
                    self.script.miss_if(f"{addresses[other]} < {ends[name]} and {addresses[name]} < {ends[other]}")

    def check_geometries(self) -> None:
        script, program = self.script, self.job.selection.program
        alone, launched = len(program.plan.kernels) == 1, []
        for index, kernel in enumerate(program.plan.kernels):
            sizes = [script.let(self.variables.python(size)) for size in (*kernel.grid, *kernel.block, kernel.shared)]
            self.variables.geometries.append(sizes)
            lows = [1 if alone else -(2**63)] * 3 + [1, 1, 1, 0]
            highs = [*packing.MAX_GRID, *packing.MAX_BLOCK, packing.dynamic_shared_limit(program, index)]
            script.miss_if(
                *(
                    f"not {low} <= {size} <= {high}"
                    for low, size, high in zip(lows, sizes, highs, strict=True)
                    if not size.isdigit()
                )
            )
            if symbols(*kernel.block):
                script.miss_if(f"{' * '.join(sizes[3:6])} > {MAX_THREADS}")
            launched.append(" and ".join(f"{size} > 0" for size in sizes[:3]))
        if not alone:
            script.miss_if(f"not ({' or '.join(launched)})")
