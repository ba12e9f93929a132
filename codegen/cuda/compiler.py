"""From a kernel's plan to its binary, and the key that says when two such builds are the same."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opspec.codegen.cuda import diagnostics, nvrtc
from opspec.codegen.cuda.includes import Includes
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import KernelPlan
from opspec.errors import CompileError


@dataclass(frozen=True)
class Build:
    binary: nvrtc.Binary
    files: dict[str, str | None]  # a digest of each template that went into it

    def is_current(self, sources: Sources) -> bool:
        return all(sources.digest(name) == digest for name, digest in self.files.items())


def build_key(kernel: KernelPlan, arch: str, sources: Sources) -> str:
    """Hash all that decides the binary, except the included files: finding those would take a render."""
    signature = [(parameter.name, parameter.c_type) for parameter in kernel.parameters]
    names = [
        kernel.symbol,
        signature,
        kernel.launch_bounds,
        kernel.types,
        kernel.constants,
        kernel.switches,
        kernel.texts,
    ]
    tools = [nvrtc.identity(), nvrtc.OPTIONS, arch, _generator_digest()]
    return hashlib.sha256(
        json.dumps([names, tools, sources.template, sources.digest(sources.template)]).encode()
    ).hexdigest()


@functools.cache
def _generator_digest() -> str:
    """Our own code also decides the binary, and a checkout changes it without changing the version."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def source_text(kernel: KernelPlan, folder: Path) -> str:
    from opspec.codegen.cuda.render import render

    return render(kernel, Sources.of(kernel.template, folder)).text


def build(kernel: KernelPlan, arch: str, sources: Sources, edit: Callable[[str], str] = str) -> Build:
    """`edit` can change the text of the source and of each header just before NVRTC reads them."""
    from opspec.codegen.cuda import render  # Jinja is not loaded until something has to be compiled

    yielded: set[str] = set()  # names of the prelude's that the user's code has taken
    while True:
        unit = Includes(render.render(kernel, sources, yielded).located, sources)
        try:
            unit.follow_macros(lambda source, headers: nvrtc.compile_cuda(source, arch, headers))
            headers = {name: edit(text) for name, text in unit.headers.items()}
            return Build(nvrtc.compile_cuda(edit(unit.source), arch, headers), sources.digests())
        except CompileError as error:
            clashes = render.clashing_names(diagnostics.errors_of(str(error)))
            if clashes <= yielded:
                raise CompileError(diagnostics.explain(str(error), sources)) from None
            yielded |= clashes
