"""Run an op: by a generated launcher if one fits the call, and otherwise by the interpreter, and then emit one."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from opspec.codegen.architecture import canonical
from opspec.codegen.cuda import compiler
from opspec.codegen.lowering.choices import Choices
from opspec.codegen.python.snippets import MISS
from opspec.errors import ArgumentError, KernelFault
from opspec.runtime.arrays import through_views
from opspec.runtime.arrays.detect import library_of
from opspec.runtime.arrays.foreign_arrays import Lent
from opspec.runtime.arrays.library import Library
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call import host_calls
from opspec.runtime.call.arguments import Arrays, is_list, labelled, named_outputs, read_arrays, read_shapes
from opspec.runtime.call.checks import Call, check_call, check_shapes, match_shapes
from opspec.runtime.call.device_calls import CommandList
from opspec.runtime.call.host_calls import Backend
from opspec.runtime.call.launchers import Launchers
from opspec.runtime.call.planning import Planned, Target
from opspec.runtime.call.reference import run_reference
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import device as gpu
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


def _note_writes(written: Sequence[Any]) -> None:
    """On the host, a written array may be of another library than the results are."""
    for library in set(map(library_of, written)):
        library.after_write(written)


class Runner:
    """`call` has the op's signature. What no launcher takes goes to `general(runner, arguments, out, stream)`."""

    living: ClassVar[weakref.WeakSet["Runner"]] = weakref.WeakSet()  # so that a tuner can have them choose again

    def __init__(self, op: Declaration, pins: Choices, general: Callable[..., Any]) -> None:
        self.living.add(self)
        self.op = op
        self.selector = Selector(op, pins)
        # One kind of launcher asks torch's or CuPy's own arrays. The other takes views, and so serves any array.
        self.launchers, self.general = Launchers(op), general
        self.call = self.launchers.entry(functools.partial(general, self))
        # Calls that can have the first kind keep apart from the others, or they might never come to get theirs.
        self.view_launchers: dict[Library | None, Launchers] = defaultdict(functools.partial(Launchers, op))

    def forget(self) -> None:
        """Choose every call's plan again."""
        self.selector.forget()
        self.launchers.forget()
        self.view_launchers.clear()

    def run(
        self, arguments: Mapping[str, Any], out: Any = None, stream: Any = None, backend: Backend | None = None
    ) -> Any:
        """For what `call` has no launcher for. `arguments` has every input by name; `backend` is for host arrays."""
        with naming(self.op.name):
            arrays = read_arrays(self.op, arguments, out, stream)
            if arrays.device == HOST:
                call = check_call(self.op, arguments, out, arrays=arrays)
                result = as_result(host_calls.run(call, self.selector, backend or host_calls.default_backend()))
            else:
                context = arrays.library.context(arrays.views)
                result = gpu.run_inside(context, self._run_on_device, arguments, out, arrays)
        _note_writes([*(arguments[name] for name in self.op.updated(arguments)), *as_tuple(out)])
        return result

    def run_views(self, arguments: Mapping[str, Any], out: Sequence[View] | None, stream: int, workspace: View) -> None:
        """For a caller with its own memory, such as XLA. Every array is a view on the workspace's GPU."""
        place = through_views.Place(Lent(workspace), workspace.device, stream)
        if self.view_launchers[None].try_all(arguments, out, place) is MISS:
            with naming(self.op.name):
                views = read_arrays(self.op, arguments, out, stream).views
                self._run_on_device(arguments, out, Arrays(views, place.library, place.device, stream, None))

    def workspace_bytes(self, arguments: Mapping[str, Any], device: int) -> int:
        """What `run_views` needs for dense, aligned arrays of these shapes and dtypes. It compiles their kernels."""
        with naming(self.op.name):
            shapes = read_shapes(self.op, arguments, None)
            shapes |= {name: [shaped] for name, shaped in match_shapes(self.op, arguments).outputs.items()}
            views = {name: [View.dense(0, s.shape, s.format, device) for s in group] for name, group in shapes.items()}
            state = check_shapes(self.op, arguments, views)
            state.run(state.program.layouts.steps)
            return Planned(state, self.selector, Target.of(gpu.get(device))).workspace_bytes

    def _run_on_device(self, arguments: Mapping[str, Any], out: Any, arrays: Arrays) -> Any:
        op, library, views = self.op, arrays.library, arrays.views
        viewed = {name: group if is_list(op, name, arguments) else group[0] for name, group in views.items()}
        given = [viewed.pop(name) for name in named_outputs(op, out)] or None
        place = through_views.Place(library, arrays.device, arrays.stream)
        with library.on_stream(arrays.device, arrays.stream):
            result = self.view_launchers[arrays.native_library].try_all({**arguments, **viewed}, given, place)
        if result is not MISS:
            return as_result(named_outputs(op, out)) if given else result
        call = check_call(op, arguments, out, arrays=arrays)
        commands = CommandList(call, self.selector)
        result = commands.on_stream(call.stream, as_result(commands.outputs))()
        self._add_launcher(commands, arrays, out)
        return result

    def _add_launcher(self, commands: CommandList, arrays: Arrays, out: Any) -> None:
        call, planned = commands.call, commands.planned
        if not planned.program.is_compiled:  # an empty call is no reason to compile
            return
        is_native = arrays.native_library and all(library_of(a) is call.library for a in commands.outputs.values())
        if is_native and (snippets := call.library.snippets(call.device)):
            groups = labelled(self.op, call.arguments, out)
            self.launchers.add(
                planned, snippets, {name: frozenset(map(type, g.values())) for name, g in groups.items()}
            )
        else:
            types = dict.fromkeys(call.views, frozenset([View]))
            self.view_launchers[arrays.native_library].add(planned, through_views.snippets(call.device), types)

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
            call = check_call(self.op, arguments, out, arrays=read_arrays(self.op, arguments, out, stream, True))
            if call.device == HOST:
                return self._bind_on_host(call)
            context = call.library.context(call.views)
            step = gpu.run_inside(context, self._bind_on_device, call, stream)
        return step if context is None else functools.partial(gpu.run_inside, context, step)

    def _bind_on_device(self, call: Call, stream: Any) -> Callable[[], Any]:
        commands = CommandList(call, self.selector, lasting=True)
        library, device, result = call.library, call.device, as_result(commands.outputs)
        written = library.write_noter([*call.written_arrays, *(() if call.out else commands.outputs.values())])
        held = [*(view.owner for views in call.views.values() for view in views), *commands.outputs.values()]

        def on_stream(handle: int) -> Callable[[], Any]:
            if stream is None or hasattr(stream, "wait_stream") or hasattr(stream, "ptr"):  # a bare handle may not last
                library.lend(commands, [*held, commands.workspace], device, handle)
            return commands.on_stream(handle, result, written)

        if stream is not None:
            return on_stream(call.stream)
        by_stream: dict[int, Callable[[], Any]] = {}
        current_stream = library.current_stream

        def step() -> Any:
            handle = current_stream(device)
            run = by_stream.get(handle)
            if run is None:
                if len(by_stream) >= _STREAMS_KEPT:
                    by_stream.clear()
                run = by_stream[handle] = on_stream(handle)
            return run()

        return step

    def _bind_on_host(self, call: Call) -> Callable[[], Any]:
        backend = host_calls.default_backend()
        if not call.out and self.op.outputs:
            out = [call.library.empty(o.shape, o.format, HOST, o.strides) for o in call.match.outputs.values()]
            call = check_call(self.op, call.arguments, out)
        host_calls.prepare(call, self.selector, backend)

        def step() -> Any:
            with naming(self.op.name):
                result = as_result(host_calls.run(call, self.selector, backend))
            _note_writes(call.written_arrays)
            return result

        return step
