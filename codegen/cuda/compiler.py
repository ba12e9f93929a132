"""From a kernel's plan to its binary, and the key that says when two such builds are the same."""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from opspec.codegen.cuda import diagnostics, nvrtc, signature
from opspec.codegen.cuda.includes import Includes
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import CompiledSignature, KernelPlan
from opspec.errors import CompileError

# nvcc takes `[&] __device__ (int i)` and NVRTC does not, although to NVRTC every lambda is a device function.
_DEVICE_LAMBDA = re.compile(r"(\]\s*)(?:__host__ +)?__device__(?: +__host__)?(?=\s*[({])")
# Under nvcc these come with CUDA's own headers, so files use them without saying so. They add most of a second.
_IMPLICIT = "#include <algorithm>\n#include <limits>\n#include <type_traits>\n"


@dataclass(frozen=True)
class Build:
    binary: nvrtc.Binary
    files: dict[str, str | None]  # a digest of each template that went into it

    def is_current(self, sources: Sources) -> bool:
        return all(sources.digest(name) == digest for name, digest in self.files.items())


def build_key(kernel: KernelPlan, arch: str, sources: Sources) -> str:
    """Hash all that decides the binary, except the included files: finding those would take a render."""
    parameters = [(parameter.name, parameter.c_type) for parameter in kernel.parameters]
    names: list[object] = [kernel.symbol, parameters, kernel.launch_bounds]
    names += [kernel.types, kernel.constants, kernel.switches, kernel.texts]
    if kernel.entry is not None:
        names = [] if kernel.is_plain else names
        names += [kernel.entry.name, kernel.entry.count, [leaf[:2] for leaf in kernel.entry.leaves]]
    names += [kernel.shared_type, kernel.options, kernel.relative_include]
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

    return render(kernel, Sources.of(kernel, folder)).text


def build(kernel: KernelPlan, arch: str, sources: Sources, edit: Callable[[str], str] = str) -> Build:
    """`edit` can change the text of the source and of each header just before NVRTC reads them."""
    from opspec.codegen.cuda import render  # Jinja is not loaded until something has to be compiled

    yielded: set[str] = set()  # names of the prelude's that the user's code has taken
    while True:
        source = render.render(kernel, sources, yielded)
        try:
            return Build(_compile(kernel, source.located, arch, sources, edit), sources.digests())
        except CompileError as error:
            clashes = render.clashing_names(diagnostics.errors_of(str(error)))
            clashes = {name for name in clashes if name.endswith("_t") or not kernel.is_plain}
            if clashes <= yielded:
                raise CompileError(diagnostics.explain(str(error), sources)) from None
            yielded |= clashes


def _compile(kernel: KernelPlan, text: str, arch: str, sources: Sources, edit: Callable[[str], str]) -> nvrtc.Binary:
    entry = kernel.entry
    question = "" if entry is None else signature.question(entry)
    question += signature.size_question(kernel.shared_type) if kernel.shared_type else ""
    unit = Includes(text + question, sources)
    unit.follow_macros(lambda source, headers: nvrtc.compile_cuda(source, arch, headers, kernel.options))
    source, *texts = (edit(_DEVICE_LAMBDA.sub(r"\1", text)) for text in (unit.source, *unit.headers.values()))
    if kernel.is_plain and any(re.search(r"(?<![\w:])std::", text) for text in (source, *texts)):
        source = _IMPLICIT + source
    headers = dict(zip(unit.headers, texts, strict=True))
    binary = nvrtc.compile_cuda(source, arch, headers, kernel.options, entry.name if entry else None)
    found = None
    if entry is not None:
        if f".entry {binary.symbol}(" not in binary.ptx:
            raise CompileError(f"entry names {entry.name}, which is not a __global__ function that has a body.")
        binary = _without_other_kernels(binary)
        found = signature.answer(entry, binary.symbol, binary.ptx, [text, *texts])
    if kernel.shared_type:
        found = (found or CompiledSignature(kernel.symbol, [], [], []))._replace(
            shared=signature.size_answer(binary.ptx)
        )
    return replace(binary, signature=found)


def _without_other_kernels(binary: nvrtc.Binary) -> nvrtc.Binary:
    """A user's file may hold more kernels. Their registers, shared memory and lines are not to count as this one's."""
    first, *reports = re.split(r"(?=ptxas info\s*: Compiling entry function)", binary.log)
    kept, depth, is_other = [], 0, False
    for line in binary.ptx.splitlines(keepends=True):
        is_other = is_other or (depth == 0 and ".entry " in line and f".entry {binary.symbol}(" not in line)
        kept += [] if is_other else [line]
        code = line.partition("//")[0]
        depth += code.count("{") - code.count("}")
        is_other = is_other and not (depth == 0 and "}" in code)
    return replace(binary, ptx="".join(kept), log=first + "".join(r for r in reports if f"'{binary.symbol}'" in r))
