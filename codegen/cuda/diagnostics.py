"""Make NVRTC's log of a failed compile useful: errors first, in the user's files, with the way out where we know it."""

import re

from opspec.codegen.cuda import headers
from opspec.codegen.cuda.signature import PLACE
from opspec.codegen.cuda.sources import Sources

_STARTS_MESSAGE = re.compile(r"^(?=\S[^\n]*: (?:catastrophic error|error|warning|remark)\b)", re.MULTILINE)
_IS_ERROR = re.compile(r"[^\n]*: (?:catastrophic )?error\b")
_PLACE = re.compile(r'^/([^\n(]+)\((\d+)\)|(?<=at )line (\d+) of "?/([^\s")]+)"?', re.MULTILINE)
_ERRORS_SHOWN = 10

_MISSING = re.compile(r'open source file "([^"]+)"')
_NVIDIAS = re.compile(r"cuda[_/.]|cooperative_groups|mma\.h|crt/|nv/|cub/|vector_types")
_HOST_LIBRARY = re.compile(r"torch/|ATen/|c10/|tvm/|pybind11/|Python\.h|thrust/|cublas|cudnn|nccl|helper_|sys/|omp\.h")
_HOST_CODE = re.compile(
    r"<<<|\bmain\s*\(|function main|not allowed in JIT mode|\b(?:torch|at|c10)::|\b(?:exit|fprintf|rand)\(|\bthrow\b"
    r"|\bcuda[A-Z]\w+|\bstd::(?:vector|string|cout|cerr|\w*stream|\w+_error)\b"
)
_ENTRY_ADVICE = (
    "entry must name one __global__ function, with its namespaces and all of its template arguments. "
    "A Param that only entry mentions goes in params=."
)
_GUARD = (
    "Put host code, and the headers that only it needs, between `#ifndef __CUDACC_RTC__` and `#endif`, where nvcc "
    "still sees them. Or move the kernel to a header of its own."
)
MISREAD_BY_JINJA = re.compile(r"\{%(?:\d|%|\w+(?:\.\w+)?[,}])|\{\{(?:[^{}()\[\]]*,|\{|\}|-?[\d.]+f?\})|\{#\w")
JINJA_ADVICE = (
    "Jinja takes `{%`, `{{` and `{#` for its own. If this is CUDA, put a space between the two characters, as in "
    "`{ %0, %1 }` and `{ {5, 7} }`, or put the lines between {% raw %} and {% endraw %}. A file that a Kernel names "
    "with `entry`, or that comes in by #include, does not pass through Jinja."
)


def errors_of(log: str) -> list[str]:
    return [message for message in _STARTS_MESSAGE.split(log) if _IS_ERROR.match(message)]


def explain(log: str, sources: Sources) -> str:
    """Warnings are left out: they are seldom the cause, and a header can give hundreds."""
    log = log.replace("__nv_name_map(", f"/{PLACE}entry(")  # where NVRTC itself reads the entry's name
    errors = [re.sub(r"\n\d+ (catastrophic )?errors? detected[\s\S]*", "", error) for error in errors_of(log)]
    if not errors:
        return _with_real_paths(log, sources)
    if errors[0].startswith(f"/{PLACE}"):  # the lines that it quotes are ours, and what follows only repeats it
        advice = _ENTRY_ADVICE if errors[0].startswith(f"/{PLACE}entry") else ""
        return f"{_with_real_paths(errors[0].splitlines()[0], sources)}\n{advice}".rstrip()
    shown = "".join(errors[:_ERRORS_SHOWN]).rstrip()
    more = f"\n... and {len(errors) - _ERRORS_SHOWN} more errors." if len(errors) > _ERRORS_SHOWN else ""
    return f"{_with_real_paths(shown, sources)}{more}\n{_advice(errors, sources)}".rstrip()


def _advice(errors: list[str], sources: Sources) -> str:
    if (place := _PLACE.match(errors[0])) and place[1].endswith(".j2"):
        lines = (sources.text(place[1]) or "").split("\n")
        if any(map(MISREAD_BY_JINJA.search, lines[int(place[2]) - 1 : int(place[2])])):
            return JINJA_ADVICE
    if place and place[1].startswith("lib/") and re.search(r"\{%|\{\{", errors[0]):
        return f'opspec\'s headers are Jinja templates. In place of #include, write {{% include "{place[1]}" %}}.'
    missing = next(filter(None, map(_MISSING.search, errors)), None)
    if missing and _NVIDIAS.match(missing[1]) and not _HOST_LIBRARY.match(missing[1]):
        return f"If that is one of NVIDIA's headers, they come with: pip install {headers.PACKAGES}"
    if missing and not _HOST_LIBRARY.match(missing[1]):
        return f"If a kernel needs that header, name its folder in Kernel(include=...). Otherwise: {_GUARD}"
    if missing or any(map(_HOST_CODE.search, errors)):
        return f"This looks like host code, and NVRTC compiles device code only. {_GUARD}"
    return ""


def _with_real_paths(log: str, sources: Sources) -> str:
    """Turn NVRTC's `/lib/mma.cuh(12)` into a `path:12` that an editor can open."""

    def place(match: re.Match[str]) -> str:
        name = match[1] or match[4]
        if name.startswith(PLACE) and not sources.path(name):
            return name
        path = sources.path(name) or (name if name == sources.template else f"/{name}")
        return f"{path}:{match[2] or match[3]}"

    return _PLACE.sub(place, log)
