"""Give one call to all three consumers of its call program: the interpreter, a launcher and the exported C."""

import collections
import ctypes
import dataclasses
import shutil
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from opspec import ArgumentError
from opspec.codegen.c import export
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.python.snippets import MISS
from opspec.runtime.arrays.foreign_arrays import Lent
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.through_views import Place
from opspec.runtime.arrays.view import View
from opspec.runtime.call.checks import check_call
from opspec.runtime.call.launchers import Launchers
from opspec.runtime.call.runner import Runner
from opspec.runtime.call.selection import Selector
from opspec.spec.formats import u8
from tests.codegen.c import calling
from tests.runtime.gpu.fake_driver import ENCODE_MAP, PRIMARY, FakeDriver, Launched

SM_COUNT, STREAM = 132, 0x5000
STAND_IN = Binary(b"not a cubin", "", "")
WORKSPACE = View.dense(2**50, (2**45,), u8, 0)


def on_device(value):
    """Host arrays as views that pass for a GPU's. No memory is ever touched."""
    if isinstance(value, list | tuple) and any(isinstance(item, np.ndarray | View) for item in value):
        return [on_device(item) for item in value]
    return dataclasses.replace(NUMPY.view(value), device=0) if isinstance(value, np.ndarray) else value


class Consumers:
    """No time is spent on compiling kernels."""

    def __init__(self, folder, contents, patch, major=9):
        builds = collections.defaultdict(lambda: Build(STAND_IN, {}))
        for name, data in export.files("opspec", contents, builds).items():
            (folder / name).write_bytes(data)
        path = Path(shutil.copy(Path(__file__).with_name("fake_driver.c"), folder))
        c_driver, self.fake, self.contents = calling.load(path), FakeDriver(major=major).install(patch), contents
        self.library = calling.load(
            folder / "opspec.c", *calling.STRICT, "-O2", f'-DOPSPEC_DRIVER="{path.with_suffix(".so")}"'
        )
        self._hooks = {
            "on_launch": CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p)(self._launch),
            "on_fill": CFUNCTYPE(c_int, c_char_p, c_uint64, c_size_t, c_uint64, c_size_t, c_void_p)(self._fill),
            "on_map": ENCODE_MAP,
        }
        for name, hook in self._hooks.items():
            c_void_p.in_dll(c_driver, name).value = ctypes.cast(hook, c_void_p).value
        c_int.in_dll(c_driver, "major").value = major
        patch.setattr(Selector, "_fetch", lambda _, bundle, plan: (STAND_IN,) * len(plan.kernels))
        self.fake.cuCtxSetCurrent(PRIMARY)
        self._runners, self._sizes = {}, iter(())

    def _launch(self, config, symbol, pointers):
        return self.fake.note_launch(config, symbol.decode(), pointers, next(self._sizes, ()))

    def _fill(self, function, address, pitch, value, count, stream):
        self.fake.events.append(
            (function.decode(), address, *((pitch, value, 1) if pitch else (value,)), count, stream)
        )
        return 0

    def _commands(self):
        commands, self.fake.events = self.fake.events, []
        return commands

    def in_python(self, op, arguments, out):
        """Return the interpreter's commands, or None if it refuses. Launchers must miss, or give the same."""
        runner = self._runners.setdefault(op, Runner(op, calling.UNTUNED, Runner.run))
        arguments, out = {name: on_device(value) for name, value in arguments.items()}, on_device(out)
        launchers, place = runner.view_launchers[None], Place(Lent(WORKSPACE), 0, STREAM)
        by_earlier = None if launchers.try_all(arguments, out, place) is MISS else self._commands()
        assert not self.fake.events
        runner.view_launchers[None] = fresh = Launchers(op)
        try:
            runner.run_views(arguments, out, STREAM, WORKSPACE)
        except ArgumentError:
            assert by_earlier is None and not self.fake.events
            return None
        finally:
            runner.view_launchers[None] = launchers
        interpreted = self._commands()
        assert by_earlier in (None, interpreted)
        if any(isinstance(command, Launched) for command in interpreted):
            assert fresh.try_all(arguments, out, place) is not MISS and self._commands() == interpreted
            launchers.promote(fresh._latest[1])
        return interpreted

    def in_c(self, op, c_arguments, expected=(), scratch=(WORKSPACE.address, WORKSPACE.nbytes)):
        """Return the name of the status, and the commands. `expected` says how long the parameters are."""
        self._sizes = ([*map(len, one.parameters)] for one in expected or () if isinstance(one, Launched))
        status = calling.run(self.library, op, c_arguments, *scratch, STREAM)
        return next(name for name, (code, _) in export.STATUSES.items() if code == status), self._commands()

    def agree(self, op, arguments, out, like=None):
        """Return the commands that all three give, or None. `like` is a valid call with the same shapes."""
        expected = self.in_python(op, arguments, out)
        call = like or check_call(op, arguments, out)
        views = calling.views_of(op, arguments, out)
        status, commands = self.in_c(op, calling.c_arguments(call, views, arguments), expected)
        if expected is None or any(isinstance(one, Launched) and one.symbol.startswith("opspec_") for one in expected):
            assert status != "OK" and not commands  # C makes no dense copies
        else:
            assert (status, commands) == ("OK", expected), (status, commands, expected)
        return expected
