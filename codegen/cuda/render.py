"""From a kernel's plan to CUDA source."""

import functools
import re
import traceback
from collections.abc import Callable, Collection, Iterable, MutableMapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from opspec.codegen.cuda.diagnostics import JINJA_ADVICE, MISREAD_BY_JINJA
from opspec.codegen.cuda.linemap import LineMarkers, split_lines, with_directives
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import KernelPlan
from opspec.errors import CompileError
from opspec.spec.formats import FORMATS
from opspec.templates import ROOT

PRELUDE = "lib/prelude.cuh"
_PRELUDE_NAME = re.compile(
    r"\b(?:u?int(?:8|16|32|64|ptr)_t|f64|f32|b?f16|e4m3|e5m2|e2m1x2|e8m0|NarrowFloat|(?:B?F16|FP8|E8M0)Format|is_same"
    r"|(?:un)?pack2|Tuple|ArrayList|Seed|TensorMap|dynamic_shared|shared_address|opspec|__half|__nv_bfloat16"
    r"|__nv_fp8_e\dm\d|__nv_fp4x2_e2m1)\b"
)
_CLASH = re.compile(
    r"error: .*(?:already been|redeclar|redefin|ambiguous|more than one instance|incompatible with|cannot overload).*"
    r"|\b(?:struct|class|union|enum|namespace)\s+\w+"
)
_BRACKETS = {"lparen": 1, "lbracket": 1, "lbrace": 1, "rparen": -1, "rbracket": -1, "rbrace": -1}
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


class _NoBareTuples(Extension):
    """`{{5, 7}}` is a C++ initialiser, of which Jinja would make `(5, 7)`. That can even compile, as 7."""

    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        depth: int | None = None
        for token in stream:
            if token.type in ("variable_begin", "variable_end"):
                depth = 0 if token.type == "variable_begin" else None
            elif depth == 0 and token.type == "comma":
                raise jinja2.TemplateSyntaxError("there is a comma between {{ and }}", token.lineno, stream.name)
            elif depth is not None:
                depth += _BRACKETS.get(token.type, 0)
            yield token


def _environment(loader: jinja2.BaseLoader | None = None) -> jinja2.Environment:
    return jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        extensions=[LineMarkers, _NoBareTuples, "jinja2.ext.do", "jinja2.ext.loopcontrols"],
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


def render(kernel: KernelPlan, sources: Sources, yielded: Collection[str] = ()) -> Source:
    """The prelude's names in `yielded` are left to the user's code: ours get the prefix `opspec_`."""
    if kernel.is_plain:  # it gets only the integers and constants that nvcc also gives every file
        text = sources.text(sources.template) or ""
        origins = frozenset((sources.template, number + 1) for number in range(text.count("\n") + 1))
        return Source(text, f'{"" if yielded else "#include <cmath>"}\n#include "{sources.template}"\n', origins)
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
    if calls != (kernel.entry is None):
        path, wanted = sources.path(sources.template) or sources.template, "no" if kernel.entry else "one"
        advice = " To launch a __global__ function of the file's own, give the Kernel entry= and args=." * (not calls)
        raise CompileError(f"{path} must have {wanted} {{% call kernel() %}} block, but has {calls}.{advice}")
    lines = list(split_lines(f"{prelude}\n{_file_scope(kernel)}\n{body}"))
    if yielded:
        names = re.compile(rf"\b(?:{'|'.join(yielded)})\b")
        is_ours = {None, *(line.file for line in lines if line.file and sources.path(line.file) == ROOT / line.file)}
        lines = [replace(at, text=names.sub(r"opspec_\g<0>", at.text)) if at.file in is_ours else at for at in lines]
    text = "\n".join(line.text for line in lines).rstrip() + "\n"
    origins = frozenset(origin for line in lines for origin in line.origins)
    return Source(text, with_directives(lines), origins)


def clashing_names(errors: Iterable[str]) -> set[str]:
    """The prelude's names that these compiler errors show the user's code to declare too."""
    return {name for error in errors for clash in _CLASH.findall(error) for name in _PRELUDE_NAME.findall(clash)}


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
    advice = f"\n{JINJA_ADVICE}" if MISREAD_BY_JINJA.search(line) else ""
    trail = "".join(f"\n  reached from {sources.path(caller) or caller}:{at}" for caller, at in callers)
    return f"{sources.path(name) or name}:{number}: error: {message}\n  {line.strip()}{trail}{advice}"
