"""The hot path: a Python function generated for each kind of call, and the entry point that tries them in turn."""

import inspect
import struct
import threading
from collections.abc import Callable
from typing import Any

from opspec.runtime.arrays.detect import stream_handle
from opspec.runtime.call import packing
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver, modules
from opspec.runtime.gpu.job import Job, aligned_size
from opspec.runtime.gpu.launcher_checks import MISS, Script, Variables, write_checks
from opspec.runtime.gpu.packet import CONFIG, Packet, padded
from opspec.spec.declaration import Declaration
from opspec.spec.formats import Format, u8

_KEPT = 32


class Launchers:
    def __init__(self, op: Declaration) -> None:
        self.op = op
        self._known: dict[object, Callable[..., Any]] = {}
        # The launchers, most recently used first, and the first of them. Replaced whole, so readers need no lock.
        self._latest: list[Any] = [(), None]

    def entry(self, general: Callable[..., Any]) -> Callable[..., Any]:
        """A function with the op's signature, `out` and `stream`. It calls `general(arguments, out, stream)` last."""
        parameters = list(self.op.signature.parameters.values())
        names = [f"a{index}" for index in range(len(parameters))]
        plain = [inspect.Parameter(name, p.kind) for name, p in zip(names, parameters, strict=True)]
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("out", "stream")]
        passed = "".join(f"{name}, " for name in names)
        script = Script(
            MISS=MISS, latest=self._latest, promote=self._promote, general=general, names=tuple(self.op.inputs)
        )
        script.add("for launcher in latest[0]:", f"    result = launcher({passed}out, stream)")
        script.add(
            "    if result is not MISS:", "        if launcher is not latest[1]:", "            promote(launcher)"
        )
        script.add("        return result")
        script.add(f"return general(dict(zip(names, ({passed}))), out, stream)")
        entry: Any = script.define(str(inspect.Signature(plain + extra)))
        # The declared names go in as data, after compiling.
        entry.__code__ = entry.__code__.replace(
            co_varnames=(*self.op.inputs, self.op.out_keyword, "stream", "<launcher>", "<result>")
        )
        defaults = [p for p in parameters if p.default is not p.empty]
        entry.__defaults__ = tuple(p.default for p in defaults if p.kind != p.KEYWORD_ONLY)
        entry.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY} | {
            self.op.out_keyword: None,
            "stream": None,
        }
        return entry

    def learn(self, job: Job) -> None:
        """Make a launcher for calls like this one, if it can have one."""
        call = job.call
        phrases = call.library.phrases(call.device) if job.is_direct else None
        if phrases is None:
            return
        arrays = {**call.arguments, **call.out}
        kinds = [(type(arrays[name]), type(views[0].owner), len(views[0].shape)) for name, views in call.views.items()]
        key = (job.selection.program, len(job.selection.guards), call.device, *kinds)
        if self._known.get(key) in self._latest[0]:
            return
        script = Script(MISS=MISS, device=call.device, **phrases.names)
        variables = write_checks(script, job, phrases)
        if variables is not None:
            _Launch(script, job, variables).write()
            launcher = script.define(f"({', '.join(f'a{index}' for index in range(len(call.op.inputs)))}, out, stream)")
            self._promote(launcher)
            self._known = {k: kept for k, kept in [*self._known.items(), (key, launcher)] if kept in self._latest[0]}

    def _promote(self, first: Callable[..., Any]) -> None:
        self._latest[:] = (
            (first, *[launcher for launcher in self._latest[0] if launcher is not first][: _KEPT - 1]),
            first,
        )

    def forget(self) -> None:
        self._known, self._latest[:] = {}, ((), None)


class _Launch:
    """Writes the second half of a launcher: allocate, pack and launch."""

    def __init__(self, script: Script, job: Job, variables: Variables) -> None:
        self.script, self.job, self.variables = script, job, variables
        self.call, self.plan, self.phrases = job.call, job.selection.program.plan, variables.phrases
        self.fills: list[str] = []

    def write(self) -> None:
        script, call = self.script, self.call
        if gpu.count() > 1:
            context = script.constant(int(self.job.device.context))
            script.miss_if(f"int({script.constant(driver.bindings().cuCtxGetCurrent)}()[1]) != {context}")
        script.add(
            f"handle = {self.phrases.current_stream} if stream is None else {script.constant(stream_handle)}(stream)"
        )
        if self.plan.scratch or (call.op.outputs and not call.out):
            passed = "".join(f"a{index}, " for index in range(len(call.op.inputs)))
            script.add(f"if stream is not None and handle != {self.phrases.current_stream}:")
            script.add(f"    with {script.constant(call.library.on_stream)}(device, handle):")
            script.add(f"        if handle != {self.phrases.current_stream}:", "            return MISS")
            script.add(f"        return generated({passed}out, None)")
        self.allocate_outputs()
        self.allocate_scratch()
        launches = [self.kernel(index) for index in range(len(self.plan.kernels))]
        script.add(*self.fills, *(line for lines in launches for line in lines))
        if call.written and self.phrases.after_write:
            written = "".join(f"{self.variables.arrays[name]}, " for name in call.written)
            script.add(self.phrases.after_write.format(f"({written})"))
        script.add(f"return {', '.join(self.variables.arrays[name] for name in call.op.outputs) or None}")

    def allocate(self, shape: list[str], format: Format) -> str:
        strides = [" * ".join(shape[axis + 1 :]) or "1" for axis in range(len(shape))]
        dtype = self.script.constant(self.call.library.native_dtype(format))
        return self.script.let(self.phrases.allocate.format(shape=_tuple(shape), strides=_tuple(strides), dtype=dtype))

    def fill(self, address: str, count: str, format: Format, value: float | None) -> None:
        if value is not None:
            fill, pattern = (
                self.script.constant(self.job.device.fill),
                self.script.constant(format.round(value).tobytes()),
            )
            self.fills.append(f"{fill}({address}, {count}, {pattern}, handle)")

    def allocate_outputs(self) -> None:
        for name, tensor in self.call.op.outputs.items():
            shape, format = self.variables.shapes[name], self.call.match.outputs[name].format
            if not self.call.out:
                self.variables.arrays[name] = array = self.allocate(shape, format)
                self.variables.addresses[name] = self.script.let(self.phrases.address.format(array))
            self.fill(self.variables.addresses[name], " * ".join(shape) or "1", format, tensor.fill)

    def allocate_scratch(self) -> None:
        if not self.plan.scratch:
            return
        counts = [self.script.let(f"max(0, {self.variables.python(scratch.count)})") for scratch in self.plan.scratch]
        round_up = self.script.constant(aligned_size)
        sizes = [
            self.script.let(f"{round_up}({n} * {s.format.size})")
            for n, s in zip(counts, self.plan.scratch, strict=True)
        ]
        address = self.script.let(self.phrases.address.format(self.allocate([" + ".join(sizes)], u8)))
        for scratch, count, size in zip(self.plan.scratch, counts, sizes, strict=True):
            self.variables.addresses[scratch.name] = address
            self.fill(address, count, scratch.format, scratch.fill)
            address = self.script.let(f"{address} + {size}")

    def kernel(self, index: int) -> list[str]:
        """Return the lines that launch it. Whatever can still fail is written first, ahead of every launch."""
        script, variables, device, kernel = self.script, self.variables, self.job.device, self.plan.kernels[index]
        fields: list[tuple[str, str]] = []
        for parameter in kernel.parameters:
            if parameter.kind == "pointer":
                fields.append(("Q", variables.addresses.get(parameter.name, "0")))
            elif parameter.kind == "size":
                fields.append(("q", variables.python(parameter.size)))
            elif (map := parameter.map) is not None:
                shape, strides = (
                    _tuple([variables.python(size) for size in sizes]) for sizes in (map.shape, map.strides)
                )
                pack_map, encode, layout = (
                    script.constant(value) for value in (packing.pack_map, device.encode_map, map)
                )
                address = variables.addresses.get(map.array, "0")
                fields.append(
                    (
                        f"{packing.MAP_BYTES}s",
                        script.let(f"{pack_map}({encode}, {layout}, {address}, {shape}, {strides})"),
                    )
                )
            else:
                fields.append(variables.fields[parameter.name])
        sizes = [struct.calcsize(f"={code}") for code, _ in fields]
        layout = CONFIG + "".join(
            f"{code}{padded(size) - size}x" for (code, _), size in zip(fields, sizes, strict=True)
        )
        function = modules.kernel_function(device, self.job.selection.program, index)
        local, pack = script.constant(_PerThread(function, sizes)), script.constant(struct.Struct(layout).pack_into)
        geometry, launch = variables.geometries[index], script.constant(driver.raw("cuLaunchKernelEx"))
        lines = [
            f"buffer, config, function, pointers = {local}.parts",
            f"{pack}(buffer, 0, {', '.join(geometry)}, handle, {', '.join(value for _, value in fields)})",
            f"if status := {launch}(config, function, pointers, None):",
            f"    {local}.packet.recover(status, {script.constant(device)}, {script.constant(kernel.symbol)})",
        ]
        if len(self.plan.kernels) == 1:
            return lines
        return [f"if {' and '.join(f'{size} > 0' for size in geometry[:3])}:", *(f"    {line}" for line in lines)]


class _PerThread(threading.local):
    def __init__(self, function: int, sizes: list[int]) -> None:
        self.packet = Packet(function, sizes)
        self.parts = (memoryview(self.packet.buffer).cast("B"), *self.packet.arguments[:3])


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
