"""A private copy of one call on the GPU, to run and time as often as needed."""

import dataclasses

import numpy as np

from opspec.codegen.lowering.layouts import ALIGNMENT
from opspec.runtime.arrays.transfer import download
from opspec.runtime.arrays.view import HOST, Shaped, View
from opspec.runtime.call.checks import Call, check_call
from opspec.runtime.call.device_calls import CommandList
from opspec.runtime.call.selection import Selector
from opspec.runtime.call.staging import POISON
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver
from opspec.runtime.tuner.clock import Clock
from opspec.spec.arguments import Seed


class Workbench:
    """The caller's arrays are only read. The copies have their strides and alignment."""

    def __init__(self, original: Call) -> None:
        self.device = gpu.get(gpu.current_ordinal() if original.device == HOST else original.device)
        self.card, self.arch, self.sm_count = self.device.name, self.device.arch, self.device.sm_count
        self.device.synchronize(original.stream)
        op, arguments = original.op, dict(original.arguments)
        for name in op.tensors.keys() & original.views.keys():
            copies = [self._copy_of(view) for view in original.views[name]]
            arguments[name] = copies if original.is_list(name) else copies[0]
        for name, kind in op.inputs.items():
            if isinstance(kind, Seed) and arguments[name] is None:
                arguments[name] = 0  # fresh draws could not be compared with the reference's
        given = [self._copy_of(original.views[name][0]) for name in original.out]
        out = given or [self._empty(output) for output in original.match.outputs.values()]
        self.call = check_call(op, arguments, out)
        self._before = {
            name: self._copy_of(self.call.views[name][0]) for name in self.call.written if name in op.tensors
        }
        self._clock = Clock(self.device)

    def _empty(self, output: Shaped) -> View:
        layout = View.laid_out(output.shape, output.format, self.device.ordinal, output.strides)
        memory = self.device.allocate(layout.span[1])
        return layout.at(memory.address, memory)

    def _copy_of(self, view: View) -> View:
        low, high = view.span
        memory = self.device.allocate(high - low + ALIGNMENT)
        address = memory.address + low % ALIGNMENT + view.address - low
        copy = dataclasses.replace(view, address=address, device=self.device.ordinal, owner=memory)
        self._copy(view, copy)
        return copy

    def _copy(self, source: View, target: View) -> None:
        low, high = source.span
        if high > low:
            with self.device.current():
                function = "cuMemcpyHtoDAsync" if source.device == HOST else "cuMemcpyDtoDAsync"
                driver.call(function, target.span[0], low, high - low, 0)

    def _restore(self) -> None:
        for name, before in self._before.items():
            self._copy(before, self.call.views[name][0])

    def run(self, selector: Selector) -> dict[str, np.ndarray]:
        """Return all that the call writes. What it leaves unwritten is poison, not an earlier result."""
        listed, written = (
            CommandList(self.call, selector, lasting=True),
            {n: self.call.views[n][0] for n in self.call.written},
        )
        for name in self.call.out:
            low, high = written[name].span
            self.device.fill(low, high - low, bytes([POISON]), 0)
        self._restore()
        listed.on_stream(0)()
        results = {name: download(self.device, view, 0) for name, view in written.items()}
        self._restore()
        return results

    def time(self, selector: Selector) -> float:
        """In microseconds."""
        listed = CommandList(self.call, selector, lasting=True)
        return self._clock.time(listed.on_stream(0), self._restore)

    def check_health(self) -> None:
        """Raise if a fault has spoiled the context."""
        self.device.synchronize(0)
