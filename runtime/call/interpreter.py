"""Take the steps of a call program, one by one. It explains a refusal, and gives its commands to an executor."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from opspec.codegen.lowering import steps as s
from opspec.codegen.lowering.program import CallProgram
from opspec.errors import ArgumentError
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call import scalars
from opspec.spec.expr import Size, evaluate, show
from opspec.spec.formats import Format, i64

# Takes an address, an element size, a shape, strides in bytes, a box and a swizzle.
MapEncoder = Callable[[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int], bytes]


@dataclass(frozen=True)
class KernelLaunch:
    kernel: int  # its place in the plan
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    cluster: tuple[int, int, int]
    cooperative: bool
    pdl: bool

    @property
    def attributes(self) -> dict[str, Any]:
        return {"cluster": self.cluster, "cooperative": self.cooperative, "pdl": self.pdl}


class Executor(Protocol):
    """Carries out commands: on a GPU, or on host arrays that are staged or simulated."""

    def allocate(self, output: str, shape: tuple[int, ...], format: Format, strides: tuple[int, ...] | None) -> int: ...

    def reserve(self, size: int) -> int: ...

    def fresh_seed(self) -> tuple[int, int]: ...

    def fill(self, address: int, count: int, pattern: bytes) -> None: ...

    def copy(self, source: View, target: View) -> None: ...

    def hand_over(self, name: str, view: View, role: s.Role) -> int: ...

    @property
    def encode_map(self) -> MapEncoder: ...

    def launch(self, step: s.Launch, launch: KernelLaunch, parameters: Sequence[bytes]) -> None: ...


def pack_items(first: int, stride: int, addresses: Sequence[int]) -> bytes:
    return struct.pack(f"=qq{len(addresses)}Q", first, stride, *addresses)


class Interpreter:
    """`arrays` has a list of views for each array argument. For the shapes alone, anything with a shape will do."""

    ask: Callable[..., int]  # these two are set once a plan is chosen
    executor: Executor | None = None  # without one, commands are skipped

    def __init__(self, program: CallProgram, arguments: Mapping[str, Any], arrays: Mapping[str, Sequence[Any]]) -> None:
        self.program, self.arguments, self.arrays = program, arguments, arrays
        self.slots: dict[str, int] = {}
        self.scalars: dict[str, np.ndarray] = {}
        self.launches: list[KernelLaunch] = []
        self.copies: list[str] = []  # why each was made
        self._seeds: dict[str, bytes] = {}
        self._items: list[int] = []

    def fork(self) -> "Interpreter":
        other = Interpreter(self.program, self.arguments, self.arrays)
        other.slots, other.scalars = dict(self.slots), self.scalars
        return other

    def value(self, size: Size) -> int:
        try:
            return evaluate(size, self.slots)
        except ZeroDivisionError:
            origins = self.program.shapes.origins([size], self.slots)
            raise ArgumentError(f"{show(size)} divides by zero for these sizes.{origins}") from None

    def values(self, sizes: Sequence[Size]) -> Any:
        return tuple(map(self.value, sizes))

    def run(self, steps: s.Steps) -> None:
        for step in steps:
            match step:
                case s.Let():
                    self.slots[step.slot] = self.value(step.value)
                case s.Read():
                    self.slots[step.slot] = self._read(step)
                case s.Require():
                    if not self.value(step.condition):
                        raise ArgumentError(step.message(self.slots))
                case s.RequireApart():
                    if self.value(step.when) and self._view(step.first).overlaps(self._view(step.second)):
                        raise ArgumentError(step.message(self.slots))
                case s.ReadScalar():
                    self.scalars[step.slot] = scalars.rounded(step, self.arguments[step.argument])
                case s.Ask():
                    is_asked = self.value(step.when)
                    self.slots[step.slot] = is_asked and self.ask(step.fact, step.kernel, *self.values(step.operands))
                case s.Repeat():
                    for index in range(self.value(step.count)):
                        self.slots[step.slot] = index
                        self.run(step.steps)
                case s.Launch():
                    if self.value(step.when):
                        self._launch(step)
                case _ if self.executor is not None:
                    self._command(step, self.executor)

    def _read(self, step: s.Read) -> int:
        if step.fact == "integer":
            value = self.arguments[step.argument]  # torch's symbolic integers pass as they are
            return value if type(value).__name__ == "SymInt" else scalars.integer(step.argument, value, i64)
        arrays, is_list = self.arrays[step.argument], step.argument == self.program.signature.listed
        array = arrays[0 if step.item is None else self.value(step.item)]
        if step.fact == "pointer":
            return array.address
        if is_list and step.axis == 0:
            return len(arrays)
        return (array.shape if step.fact == "shape" else array.strides)[step.axis - is_list]

    def _view(self, layout: s.Layout) -> View:
        return View(
            self.value(layout.address), self.values(layout.shape), self.values(layout.strides), layout.format, HOST
        )

    def _command(self, step: s.Step, executor: Executor) -> None:
        match step:
            case s.Allocate():
                strides = None if step.strides is None else self.values(step.strides)
                self.slots[step.slot] = executor.allocate(step.output, self.values(step.shape), step.format, strides)
            case s.Reserve():
                self.slots[step.slot] = executor.reserve(size) if (size := self.value(step.size)) else 0
            case s.ReadSeed():
                words = scalars.seed_words(step.slot, self.arguments[step.slot]) or executor.fresh_seed()
                self._seeds[step.slot] = struct.pack("=QQ", *words)
            case s.Fill() if self.value(step.when):
                executor.fill(self.value(step.address), self.value(step.count), step.pattern)
            case s.Copy() if self.value(step.when):
                self.copies += [step.why(self.slots)] if step.why else []
                executor.copy(self._view(step.source), self._view(step.target))
            case s.Pass():
                name = step.name if step.item is None else f"{step.name}[{self.value(step.item)}]"
                address = self.value(step.when) and executor.hand_over(name, self._view(step.layout), step.role)
                self.slots[step.slot] = address
                self._items += [] if step.item is None else [address]

    def _launch(self, step: s.Launch) -> None:
        geometry = self.values(step.grid), self.values(step.block), self.value(step.shared)
        self.launches.append(launch := KernelLaunch(step.kernel, *geometry, *step.attributes))  # type: ignore[arg-type]
        if self.executor is not None:
            self.executor.launch(step, launch, [self._pack(parameter, self.executor) for parameter in step.parameters])

    def _pack(self, parameter: s.Packed, executor: Executor) -> bytes:
        packed = b""
        for offset, field in parameter.fields:
            packed = packed.ljust(offset, b"\0") + self._field(field, executor)
        return packed.ljust(parameter.size, b"\0")

    def _field(self, field: s.Field, executor: Executor) -> bytes:
        if isinstance(field, s.Integer):
            return np.array(self.value(field.value), field.format.numpy).tobytes()
        if isinstance(field, s.Bytes):
            return self._seeds.get(field.slot) or self.scalars[field.slot].tobytes()
        if isinstance(field, s.Items):
            first, count, stride, base = self.values((field.first, field.count, field.stride, field.base))
            return pack_items(first, stride, [base] if stride else self._items[first : first + count])
        if not self.value(field.when):
            return b""
        view = self._view(field.layout)
        return executor.encode_map(view.address, view.format.size, view.shape, view.strides, field.box, field.swizzle)
