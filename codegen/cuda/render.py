"""From a kernel's plan to CUDA source."""

import functools
import traceback
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import jinja2

from opspec.codegen.cuda.linemap import LineMarkers, split_lines, with_directives
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import KernelPlan
from opspec.errors import CompileError
from opspec.spec.formats import FORMATS

PRELUDE = "lib/prelude.cuh"
_FILE_PREFIX = "template:"  # tells Jinja's frames in a traceback from Python's


@dataclass(frozen=True)
class Source:
    text: str  # for people
    located: str  # for NVRTC: the same, with #line directives
    origins: frozenset[tuple[str, int]]  # each template file and line that went into it


class _TypeName(str):
    """A DType as Jinja sees it: `T == "bf16"`, `T.size`, and `{{ T }}` for the C++ type."""

    @property
    def size(self) -> int:
        return FORMATS[self].size

    def __str__(self) -> str:
        return FORMATS[self].c_type


def _environment(loader: jinja2.BaseLoader | None = None) -> jinja2.Environment:
    return jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        extensions=[LineMarkers, "jinja2.ext.do", "jinja2.ext.loopcontrols"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: str(value).lower() if isinstance(value, bool) else value,
        auto_reload=False,
    )


@functools.lru_cache(maxsize=256)
def _compiled(name: str, text: str) -> CodeType:
    return _environment().compile(text if text.endswith("\n") else text + "\n", name, _FILE_PREFIX + name)


class _Loader(jinja2.BaseLoader):
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def load(
        self, environment: jinja2.Environment, name: str, globals: MutableMapping[str, Any] | None = None
    ) -> jinja2.Template:
        text = self.sources.text(name)
        if text is None:
            folders = ", ".join(map(str, self.sources.folders))
            raise jinja2.TemplateNotFound(name, f"there is no template {name} in {folders}")
        return environment.template_class.from_code(environment, _compiled(name, text), globals or {})


def render(kernel: KernelPlan, sources: Sources) -> Source:
    calls = 0

    def kernel_block(caller: Callable[[], str]) -> str:
        nonlocal calls
        calls += 1
        return f"{_opening(kernel)}{caller()}}}\n"

    def fail(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = _environment(_Loader(sources))
    types = {alias: _TypeName(name) for alias, name in kernel.types.items()}
    environment.globals.update({"fail": fail, **types, **kernel.constants, **kernel.switches, **kernel.texts})
    environment.globals["kernel"] = kernel_block
    try:
        prelude, body = (environment.get_template(name).render() for name in (PRELUDE, sources.template))
    except CompileError:
        raise
    except Exception as error:  # a template can raise anything that a Python expression can
        raise CompileError(_explain(error, sources)) from None
    if calls != 1:
        path = sources.path(sources.template)
        raise CompileError(f"{path} must have one {{% call kernel() %}} block, but has {calls}.")
    lines = list(split_lines(f"{prelude}\n{_file_scope(kernel)}\n{body}"))
    text = "\n".join(line.text for line in lines).rstrip() + "\n"
    origins = frozenset((line.file, line.number) for line in lines if line.file)
    return Source(text, with_directives(lines), origins)


def _file_scope(kernel: KernelPlan) -> str:
    lines = [f"using {alias} = {FORMATS[name].c_type};" for alias, name in kernel.types.items()]
    lines += [_constant(name, value) for name, value in kernel.constants.items()]
    return "\n".join(lines) + "\n"


def _constant(name: str, value: int) -> str:
    c_type = "bool" if isinstance(value, bool) else "int" if abs(value) < 2**31 else "int64_t"
    return f"constexpr {c_type} {name} = {str(value).lower()};"


def _opening(kernel: KernelPlan) -> str:
    bounds = f"__launch_bounds__({', '.join(map(str, kernel.launch_bounds))}) " if kernel.launch_bounds else ""
    parameters = ",\n".join(f"    {parameter.c_type} {parameter.name}" for parameter in kernel.parameters)
    switches = "".join(f"  {_constant(name, value)}\n" for name, value in kernel.switches.items())
    return f'extern "C" __global__ void {bounds}{kernel.symbol}(\n{parameters}) {{\n{switches}'


def _explain(error: Exception, sources: Sources) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    places = [(f.filename.removeprefix(_FILE_PREFIX), f.lineno) for f in frames if f.filename.startswith(_FILE_PREFIX)]
    if isinstance(error, jinja2.TemplateSyntaxError) and error.name:
        places = [place for place in places if place[0] != error.name] + [(error.name, error.lineno)]
    message = error.message if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: {error}"
    if not places:
        return f"{sources.template}: {message}"
    (name, number), *callers = reversed(list(dict.fromkeys(places)))
    line = ((sources.text(name) or "").split("\n") + [""] * (number or 1))[(number or 1) - 1]
    trail = "".join(f"\n  reached from {sources.path(caller)}:{at}" for caller, at in callers)
    return f"{sources.path(name)}:{number}: error: {message}\n  {line.strip()}{trail}"
