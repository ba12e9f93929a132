"""Check the bounds of the arrays that a kernel keeps in registers.

Once a loop is unrolled, the compiler drops an access past the end of such an array, or gives it any value, and the PTX
shows nothing. With the loops left rolled the array is in local memory, where the simulator sees every index.
"""

import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opspec.codegen.cuda.compiler import build
from opspec.codegen.cuda.sources import Sources
from opspec.errors import CompileError, KernelFault
from opspec.runtime import sim
from opspec.runtime.call.interpreter import KernelLaunch, MapEncoder
from opspec.runtime.store.compiled import CompiledPlan

_UNROLL = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+unroll\b.*", re.MULTILINE)
_KEEP_ROLLED = '#define for _Pragma("unroll 1") for\n'

_modules: "weakref.WeakKeyDictionary[CompiledPlan, dict[int, sim.Module]]" = weakref.WeakKeyDictionary()


def _module(program: CompiledPlan, index: int, folder: Path) -> sim.Module:
    loaded = _modules.setdefault(program, {})
    if index not in loaded:
        kernel = program.plan.kernels[index]
        sources = Sources.of(kernel, folder)
        binary = build(kernel, program.plan.arch, sources, lambda text: _KEEP_ROLLED + _UNROLL.sub("", text)).binary
        loaded[index] = sim.load(binary.ptx, locals_are_registers=True)
    return loaded[index]


@dataclass(frozen=True)
class RolledSimulator:
    """A backend that reports only accesses out of bounds: for all else, the kernel as it ships is the judge."""

    arch: str
    sm_count: int
    folder: Path

    @contextmanager
    def session(self) -> Iterator["_Session"]:
        try:
            yield _Session(self, sim.Memory())
        except (CompileError, KernelFault) as error:
            if isinstance(error, KernelFault) and ": out of bounds: " in str(error):
                raise KernelFault(f"{error}\n  This was found with the kernel's loops left rolled.") from None


@dataclass(frozen=True)
class _Session:
    backend: RolledSimulator
    memory: sim.Memory

    def map(self, name: str, array: np.ndarray, role: str) -> int:
        return self.memory.map(name, array, role)

    @property
    def encode_map(self) -> MapEncoder:
        return sim.encode_tensor_map

    def launch(self, program: CompiledPlan, launch: KernelLaunch, parameters: Sequence[bytes]) -> None:
        module = _module(program, launch.kernel, self.backend.folder)
        symbol = program.launchable.kernels[launch.kernel].symbol
        sim.launch(
            module, symbol, launch.grid, launch.block, launch.shared, parameters, self.memory, **launch.attributes
        )
