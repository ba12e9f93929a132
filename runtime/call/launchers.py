"""The hot path: the launchers that have been generated for an op, and the entry point that tries them in turn."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from opspec.codegen.lowering.program import Specialiser
from opspec.codegen.lowering.steps import Launch
from opspec.codegen.python.arguments import Types
from opspec.codegen.python.launcher import define, emit
from opspec.codegen.python.snippets import MISS, Snippets
from opspec.runtime.arrays.view import View
from opspec.runtime.call import scalars
from opspec.runtime.call.interpreter import pack_items
from opspec.runtime.call.planning import Planned, Target
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver, modules, strided_copy
from opspec.runtime.gpu.packet import PerThread
from opspec.runtime.store.compiled import CompiledPlan
from opspec.spec.declaration import Declaration
from opspec.spec.formats import i64

_KEPT = 32
_ENTRY = """
def generated{signature}:
    for launcher in latest[0]:
        result = launcher({passed}out, stream)
        if result is not MISS:
            if launcher is not latest[1]:
                promote(launcher)
            return result
    return general(dict(zip(names, ({passed}))), out, stream)
"""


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
        source = _ENTRY.format(signature=inspect.Signature(plain + extra), passed="".join(f"{n}, " for n in names))
        scope = {"latest": self._latest, "promote": self.promote, "general": general, "names": tuple(self.op.inputs)}
        entry = define(source, scope)
        # The declared names go in as data, after compiling.
        keywords = (self.op.out_keyword, "stream")
        entry.__code__ = entry.__code__.replace(co_varnames=(*self.op.inputs, *keywords, "<launcher>", "<result>"))
        defaults = [p for p in parameters if p.default is not p.empty]
        entry.__defaults__ = tuple(p.default for p in defaults if p.kind != p.KEYWORD_ONLY)
        entry.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY} | dict.fromkeys(
            keywords
        )
        return entry

    def try_all(self, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
        """What the entry point does, for arguments by name. It returns MISS if no launcher takes the call."""
        passed = [arguments[name] for name in self.op.inputs]
        for launcher in self._latest[0]:
            if (result := launcher(*passed, out, stream)) is not MISS:
                return result
        return MISS

    def add(self, planned: Planned, snippets: Snippets, types: Types) -> None:
        """Emit the launcher for the path that this call took, unless there is one."""
        state, (program, guards) = planned.state, planned.selection
        static = [name for name, dim in self.op.dims.items() if dim.static]
        assumed = {slot: state.slots[slot] for slot in (*static, *state.program.layouts.branches)}
        key = (state.program.signature, program, len(guards), planned.target, *assumed.values(), *types.values())
        if self._known.get(key) not in self._latest[0]:
            specialise = Specialiser({"SM_COUNT": planned.target.sm_count}, assumed)
            services = _Services(planned.target, program)
            launcher = emit(state.program, program.launchable, guards, specialise, snippets, services, types)
            self.promote(launcher)
            self._known = {k: kept for k, kept in [*self._known.items(), (key, launcher)] if kept in self._latest[0]}

    def promote(self, first: Callable[..., Any]) -> None:
        """Try this launcher first. It takes every input in order, `out` and `stream`, and returns MISS to pass."""
        others = [launcher for launcher in self._latest[0] if launcher is not first]
        self._latest[:] = (first, *others[: _KEPT - 1]), first

    def forget(self) -> None:
        self._known, self._latest[:] = {}, ((), None)


class _Services:
    scalar = staticmethod(scalars.rounded)
    seed = staticmethod(scalars.seed_words)
    flag = staticmethod(scalars.flag)
    integer = staticmethod(functools.partial(scalars.integer, format=i64))
    pack_items = staticmethod(pack_items)

    def __init__(self, target: Target, program: CompiledPlan) -> None:
        assert target.device is not None
        self.device, self.program = target.device, program
        self.ask = functools.partial(target.ask, program)
        self.copier = functools.partial(strided_copy.copier, self.device)
        self.fill, self.encode_map = self.device.fill, self.device.encode_map
        self.launch = driver.raw("cuLaunchKernelEx")
        self.entering = self._entering if gpu.count() > 1 else None

    def _entering(self) -> Any:
        return None if self.device.is_current() else self.device.current()

    def share_memory(self, first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
        return View(*first).overlaps(View(*second))

    def kernel(self, launch: Launch) -> PerThread:
        kernel = modules.kernel_of(self.device, self.program, launch.kernel)
        return PerThread(kernel, [parameter.size for parameter in launch.parameters])
