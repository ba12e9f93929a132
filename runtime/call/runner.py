"""Run an op: by a generated launcher if one fits the call, and otherwise by the general path, which makes one."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from opspec.codegen.architecture import canonical
from opspec.codegen.cuda import compiler
from opspec.codegen.lowering.choices import Choices
from opspec.errors import ArgumentError, KernelFault
from opspec.runtime.arrays.view import HOST
from opspec.runtime.call import host_calls
from opspec.runtime.call.checks import Call, check_call
from opspec.runtime.call.host_calls import Backend
from opspec.runtime.call.program import Selector
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu.job import Job
from opspec.runtime.gpu.launcher import Launchers
from opspec.runtime.reference import run_reference
from opspec.spec.declaration import Declaration

_STREAMS_KEPT = 16


def as_result(outputs: Mapping[Any, Any]) -> Any:
    """One output is returned bare, several as a tuple, and none as None."""
    arrays = tuple(outputs.values())
    return arrays if len(arrays) > 1 else arrays[0] if arrays else None


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else () if result is None else (result,)


@contextmanager
def naming(op: str) -> Iterator[None]:
    """Put the op's name in front of a complaint about a call."""
    try:
        yield
    except (ArgumentError, KernelFault) as error:
        if not str(error).startswith(f"{op}: "):
            error.args = (f"{op}: {error}",)
        raise


class Runner:
    """`call` has the op's signature. What no launcher takes goes to `general(runner, arguments, out, stream)`."""

    living: ClassVar[weakref.WeakSet["Runner"]] = weakref.WeakSet()  # so that a tuner can have them choose again

    def __init__(self, op: Declaration, pins: Choices, general: Callable[..., Any]) -> None:
        self.living.add(self)
        self.op = op
        self.selector = Selector(op, pins)
        self.launchers = Launchers(op)
        self.call = self.launchers.entry(functools.partial(general, self))

    def run(
        self, arguments: Mapping[str, Any], out: Any = None, stream: Any = None, backend: Backend | None = None
    ) -> Any:
        """The general path. `arguments` has every input by name; `backend` is for host arrays."""
        with naming(self.op.name):
            call = check_call(self.op, arguments, out, stream)
            if call.device == HOST:
                outputs = host_calls.run(call, self.selector, backend or host_calls.default_backend())
            else:
                job = Job(call, self.selector)
                outputs = job.on_stream(call.stream, job.outputs)()
                self.launchers.learn(job)
        if call.written:
            call.library.after_write(call.written_arrays)
        return as_result(outputs)

    def reference(self, arguments: Mapping[str, Any]) -> Any:
        with naming(self.op.name):
            return as_result(run_reference(check_call(self.op, arguments)))

    def source(self, arguments: Mapping[str, Any], out: Any, stream: Any, arch: str | None) -> str:
        with naming(self.op.name):
            call = check_call(self.op, arguments, out, stream)
            target = host_calls.default_backend(announce=False) if call.device == HOST else gpu.get(call.device)
            values = call.values | {"SM_COUNT": target.sm_count}
            selector = Selector(self.op, self.selector.pins, serving=False)
            plan = selector.select(call.match.choices, canonical(arch or target.arch), values).program.plan
        return "\n".join(compiler.source_text(kernel, self.op.folder) for kernel in plan.kernels)

    def bind(self, arguments: Mapping[str, Any], out: Any = None, stream: Any = None) -> Callable[[], Any]:
        with naming(self.op.name):
            call = check_call(self.op, arguments, out, stream)
            if call.device == HOST:
                return self._bind_on_host(call)
            job = Job(call, self.selector, lasting=True)
        result = as_result(job.outputs)
        if stream is not None:
            return job.on_stream(call.stream, result)
        by_stream: dict[int, Callable[[], Any]] = {}
        current_stream, device = call.library.current_stream, call.device

        def step() -> Any:
            handle = current_stream(device)
            run = by_stream.get(handle)
            if run is None:
                if len(by_stream) >= _STREAMS_KEPT:
                    by_stream.clear()
                run = by_stream[handle] = job.on_stream(handle, result)
            return run()

        return step

    def _bind_on_host(self, call: Call) -> Callable[[], Any]:
        backend = host_calls.default_backend()
        if not call.out and self.op.outputs:
            out = [call.library.empty(output.shape, output.format, HOST) for output in call.match.outputs.values()]
            call = check_call(self.op, call.arguments, out)
        host_calls.prepare(call, self.selector, backend)

        def step() -> Any:
            with naming(self.op.name):
                return as_result(host_calls.run(call, self.selector, backend))

        return step
