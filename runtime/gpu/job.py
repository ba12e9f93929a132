"""Everything that one call does on a device, worked out in advance: copies, fills and launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opspec.runtime.arrays.detect import library_of
from opspec.runtime.arrays.view import View
from opspec.runtime.call import packing
from opspec.runtime.call.checks import Call
from opspec.runtime.call.program import Selection, Selector
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver, modules, strided_copy
from opspec.runtime.gpu.packet import Packet
from opspec.spec.formats import Format

ALIGNMENT = 256


def aligned_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Fill:
    address: int
    count: int
    pattern: bytes


@dataclass(frozen=True)
class KernelStep:
    symbol: str
    function: int
    grid: Sequence[int]
    block: Sequence[int]
    shared: int
    parameters: Sequence[bytes]

    def packet(self, stream: int) -> Packet:
        return Packet.filled(self.function, self.grid, self.block, self.shared, stream, self.parameters)


class Job:
    """Making one checks, compiles and allocates, and launches nothing. It keeps its arrays alive.

    A lasting job may be run many times, on any stream.
    """

    def __init__(self, call: Call, selector: Selector, lasting: bool = False) -> None:
        self.call, self.device = call, gpu.get(call.device)
        values = call.values | {"SM_COUNT": self.device.sm_count}
        self.selection: Selection = selector.select(call.match.choices, self.device.arch, values)
        program = self.selection.program
        launches = packing.schedule(program, call, values)
        functions = {launch.kernel: modules.kernel_function(self.device, program, launch.kernel) for launch in launches}
        counts = packing.scratch_counts(program.plan, values)
        views = self._allocate(counts, lasting)

        self.steps: list[Fill | KernelStep] = []
        copies_back: list[KernelStep] = []
        addresses: dict[str, list[int]] = {}
        for name, members in views.items():
            for view in members:
                passed = view
                if call.needs_copy(name, view):
                    passed = View.dense(self._take(view.nbytes), view.shape, view.format, view.device)
                    self.steps += [self._copy(view, passed)] if name in call.op.tensors else []
                    copies_back += [self._copy(passed, view)] if name in call.written else []
                addresses.setdefault(name, []).append(passed.address)
        self.is_direct = not self.steps and not copies_back and bool(launches)  # a generated launcher can do the same
        for name, output in call.match.outputs.items():
            fill = call.op.outputs[name].fill
            self._fill(
                addresses[name][0], math.prod(output.shape), output.format, 0 if fill is None and not launches else fill
            )
        for scratch in program.plan.scratch:
            addresses[scratch.name] = [self._take(counts[scratch.name] * scratch.format.size)]
            self._fill(addresses[scratch.name][0], counts[scratch.name], scratch.format, scratch.fill)
        for launch in launches:
            parameters = packing.pack(program.plan, launch, call, values, addresses, self.device.encode_map)
            symbol = program.plan.kernels[launch.kernel].symbol
            self.steps.append(
                KernelStep(symbol, functions[launch.kernel], launch.grid, launch.block, launch.shared, parameters)
            )
        self.steps += copies_back

    def _allocate(self, counts: dict[str, int], lasting: bool) -> dict[str, list[View]]:
        """Allocate the outputs, and one workspace for the dense copies and the scratch. Return every view."""
        call, library = self.call, self.call.library
        copied = [view.nbytes for name, views in call.views.items() for view in views if call.needs_copy(name, view)]
        scratch = [counts[scratch.name] * scratch.format.size for scratch in self.selection.program.plan.scratch]
        size = sum(map(aligned_size, copied + scratch))
        with library.on_stream(call.device, call.stream):
            self.outputs: dict[str, Any] = dict(call.out) or {
                name: library.empty(output.shape, output.format, call.device)
                for name, output in call.match.outputs.items()
            }
            self._workspace = library.workspace(size, call.device, None if lasting else call.stream) if size else None
        self._free = self._workspace.address if self._workspace else 0
        fresh = {
            name: [library_of(array).view(array, call.stream)] for name, array in self.outputs.items() if not call.out
        }
        return call.views | fresh

    def _take(self, size: int) -> int:
        address, self._free = self._free, self._free + aligned_size(size)
        return address

    def _copy(self, source: View, target: View) -> KernelStep:
        function = modules.load(self.device, strided_copy.ptx(), strided_copy.SYMBOL)
        grid, parameters = strided_copy.arrange(source, target)
        return KernelStep(strided_copy.SYMBOL, function, grid, strided_copy.BLOCK, 0, parameters)

    def _fill(self, address: int, count: int, format: Format, value: float | None) -> None:
        if value is not None:
            self.steps.append(Fill(address, count, format.round(value).tobytes()))

    def on_stream(self, stream: int, result: object = None) -> Callable[[], Any]:
        """Return a function that queues the whole job on this stream, and returns `result`."""
        device, launch = self.device, driver.raw("cuLaunchKernelEx")
        steps = [(step, None if isinstance(step, Fill) else step.packet(stream)) for step in self.steps]

        def run_all(job: Job = self) -> Any:  # the default keeps the arrays alive
            with device.current():
                for step, packet in steps:
                    if isinstance(step, Fill):
                        device.fill(step.address, step.count, step.pattern, stream)
                    elif packet is not None:
                        driver.check(launch(*packet.arguments), f"Launching {step.symbol}")
            return result

        # With one GPU the thread's context is ours or none, and the driver's status tells which.
        if len(steps) != 1 or gpu.count() > 1:
            return run_all
        ((only, packet),) = steps
        if packet is None or isinstance(only, Fill):
            return run_all
        config, function, pointers, _ = packet.arguments

        def run_one(job: Job = self) -> Any:
            if status := launch(config, function, pointers, None):
                packet.recover(status, device, only.symbol)
            return result

        return run_one
