"""The executor for arrays on a GPU. It allocates at once, and lists the copies, fills and launches for any stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opspec.codegen.lowering.steps import Launch, Role
from opspec.runtime.arrays.library import fresh_key
from opspec.runtime.arrays.view import View
from opspec.runtime.call.checks import Call
from opspec.runtime.call.interpreter import KernelLaunch
from opspec.runtime.call.planning import Planned, Target
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver, modules, strided_copy
from opspec.runtime.gpu.packet import Packet
from opspec.spec.formats import Format

Command = Callable[[], object]


class CommandList:
    """Making one checks, compiles and allocates, and launches nothing. It keeps its arrays alive.

    A lasting one may be run many times, on any stream.
    """

    def __init__(self, call: Call, selector: Selector, lasting: bool = False) -> None:
        self.call, self.device, self.lasting = call, gpu.get(call.device), lasting
        self.encode_map = self.device.encode_map
        self.outputs: dict[str, Any] = dict(call.out)
        self.workspace: Any = None
        self.commands: list[Callable[[int], Command | Packet]] = []  # each is made ready for one stream
        self.planned = planned = Planned(call.state, selector, Target.of(self.device))
        planned.state.executor = self
        with call.library.on_stream(call.device, call.stream):
            planned.state.run(planned.steps.allocations)
        planned.state.run([*planned.steps.before, *planned.steps.launches, *planned.steps.after])
        planned.state.executor = None  # a cycle would keep the arrays alive until the garbage collector runs
        planned.log_copies()

    def allocate(self, output: str, shape: tuple[int, ...], format: Format, strides: tuple[int, ...] | None) -> int:
        self.outputs[output] = self.call.library.empty(shape, format, self.call.device, strides)
        return self.call.library.address(self.outputs[output])

    def reserve(self, size: int) -> int:
        self.workspace = self.call.library.workspace(size, self.call.device, None if self.lasting else self.call.stream)
        return self.call.library.address(self.workspace)

    def fresh_seed(self) -> tuple[int, int]:
        """A lasting list draws its key once, and has the kernel vary it from launch to launch, as in a graph."""
        return (fresh_key(), 1) if self.lasting else self.call.library.fresh_seed(self.call.device, self.call.stream)

    def fill(self, address: int, count: int, pattern: bytes) -> None:
        self._later(self.device.fill, address, count, pattern)

    def copy(self, source: View, target: View) -> None:
        copier = strided_copy.copier(self.device, source.shape, source.strides, target.strides, source.format.size)
        self._later(copier, source.address, target.address)

    def _later(self, function: Callable[..., object], *arguments: object) -> None:
        self.commands.append(functools.partial(functools.partial, function, *arguments))

    def hand_over(self, name: str, view: View, role: Role) -> int:
        return view.address

    def launch(self, step: Launch, launch: KernelLaunch, parameters: Sequence[bytes]) -> None:
        kernel = modules.kernel_of(self.device, self.planned.program, launch.kernel)
        self.commands.append(
            functools.partial(Packet.filled, kernel, launch.grid, launch.block, launch.shared, parameters)
        )

    def on_stream(self, stream: int, result: object = None, written: Command | None = None) -> Callable[[], Any]:
        """Return a function that queues every command on this stream, calls `written`, and returns `result`."""
        device, ready = self.device, [command(stream) for command in self.commands]

        def run_all(keep_alive: object = self) -> Any:
            with device.current():
                for command in ready:
                    command()
            if written:
                written()
            return result

        # With one GPU the thread's context is on it or there is none, and the driver's status tells which.
        if len(ready) != 1 or not isinstance(packet := ready[0], Packet) or gpu.count() > 1:
            return run_all
        launch = driver.raw("cuLaunchKernelEx")
        _, config, function, pointers = packet.parts

        def run_one(keep_alive: object = self) -> Any:
            if status := launch(config, function, pointers, None):
                packet.recover(status)
            if written:
                written()
            return result

        return run_one
