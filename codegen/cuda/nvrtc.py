"""From CUDA source to a cubin and PTX. Needs no GPU, driver or toolkit."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opspec.codegen.cuda import headers
from opspec.codegen.cuda.waivers import with_waivers
from opspec.codegen.lowering.plan import CompiledSignature
from opspec.errors import CompileError

# Warnings 177 and 550 are about unused names: a template need not use every constant that it is given.
# Warning 47 is about a macro that is defined again, as libcu++ does with those of the prelude.
OPTIONS = ("-std=c++17", "-default-device", "-lineinfo", "--ptxas-options=-v", "--diag-suppress=47,177,550")
OLDEST = (12, 8)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]?([^>"\n]+)', re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    log: str
    symbol: str = ""  # the mangled name of the entry, if one was asked for
    signature: CompiledSignature | None = None

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def registers(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        return self._figure(r"(\d+) bytes stack frame")

    @property
    def static_shared_bytes(self) -> int:
        return self._figure(r"(\d+) bytes smem")


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # each version of the bindings has its own way to say so
        raise CompileError(
            f"NVRTC could not be loaded: {error}\nInstall it with: pip install cuda-python nvidia-cuda-nvrtc-cu12"
        ) from error
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


@functools.cache
def _loaded_file() -> Path | None:
    _library()
    try:
        mapped = re.search(r"/.*libnvrtc\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    except (OSError, ValueError):
        return None
    return Path(mapped[0]) if mapped else None


@functools.cache
def identity() -> str:
    """Tell builds of NVRTC and its headers apart. It reports no patch version, so its file's size stands in."""
    (major, minor), file = version(), _loaded_file()
    return f"{major}.{minor}+{file.stat().st_size if file else 0}+{headers.identity(header_folders())}"


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _library().nvrtcGetSupportedArchs()[1]]


def lacks(arch: str) -> str | None:
    """Why this NVRTC cannot compile for `arch` and what to install, or None if it can."""
    major, minor = version()
    if arch.rstrip("af") in architectures() and (not arch.endswith("f") or version() >= (12, 9)):
        return None
    if major == 12 and (arch.endswith("f") or arch.rstrip("a") in ("sm_103", "sm_121")):
        advice = 'Run: pip install "nvidia-cuda-nvrtc-cu12>=12.9"'
    else:
        advice = 'For a newer GPU, run: pip install --upgrade "nvidia-cuda-nvrtc>=13" "cuda-python>=13"'
    return f"NVRTC {major}.{minor} cannot compile for {arch}. It has: {', '.join(architectures())}. {advice}"


def advice_for_driver(supported: tuple[int, int]) -> str:
    """What to do about a driver that supports an older CUDA than this NVRTC's."""
    major, minor = supported
    if major == 12 and version()[0] > 12:  # wherever NVRTC 13 is installed, it is the one that loads
        steps = 'pip uninstall -y nvidia-cuda-nvrtc && pip install "cuda-python==12.*" nvidia-cuda-nvrtc-cu12'
    elif supported >= OLDEST:
        steps = f'pip install "nvidia-cuda-nvrtc{"-cu12" * (major == 12)}=={major}.{minor}.*"'
    else:
        return f"Update the driver to one for CUDA {OLDEST[0]}.{OLDEST[1]} or later."
    return f"Update the driver, or run: {steps}"


def header_folders() -> tuple[Path, ...]:
    return headers.folders(version()[0], _loaded_file())


def compile_cuda(
    source: str, arch: str, files: Mapping[str, str] | None = None, more: Sequence[str] = (), entry: str | None = None
) -> Binary:
    """`files` holds the text of the headers that `source` includes, apart from NVIDIA's and the C++ library's.

    `more` options come after ours. `entry` is a function to instantiate, as a C++ expression.
    """
    nvrtc, files = _library(), files or {}
    if complaint := lacks(arch):
        raise CompileError(complaint)
    options = [f"-arch={arch}", *OPTIONS, *more]
    if any(re.match("--?std=", option) for option in more):
        options.remove("-std=c++17")
    included = {name for text in (source, *files.values()) for name in _INCLUDE.findall(text)}
    if any(name.startswith("cub/") for name in included):
        options.append("--pre-include=type_traits")  # parts of CUB use std:: without including it under NVRTC
    if included - files.keys():
        files = {**headers.stand_ins(), **files}
        options += [f"-I{folder}" for folder in header_folders()]
        options.append("--diag-suppress=1444")  # CUDA 12's headers use types that NVRTC 13 calls deprecated
    if version() >= (12, 9):
        options.append("--no-cache")  # a hit in the driver's own cache would come without the register report
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"/kernel.cu", len(files), texts, names)
    if status:
        raise CompileError(f"NVRTC refused the source: {status.name}.")

    def fetch(what: str) -> bytes:
        data = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    try:
        if entry is not None:
            nvrtc.nvrtcAddNameExpression(program, f"&{entry}".encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        if status:
            raise CompileError(_locate_assembler_errors(log, fetch) or status.name)
        ptx = with_waivers(fetch("PTX").rstrip(b"\0").decode(errors="replace"), [("kernel.cu", source), *files.items()])
        symbol = "" if entry is None else nvrtc.nvrtcGetLoweredName(program, f"&{entry}".encode())[1].decode()
        return Binary(fetch("CUBIN"), ptx, log, symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _locate_assembler_errors(log: str, fetch: Any) -> str:
    """ptxas counts lines of PTX. Follow the PTX's `.loc` lines back to the template."""
    pattern = re.compile(r"ptxas application ptx input, line (\d+); ")
    if not pattern.search(log):
        return log
    ptx = fetch("PTX").decode(errors="replace")
    files, lines = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx)), ptx.split("\n")

    def locate(match: re.Match[str]) -> str:
        places = re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines[: int(match[1])]))
        return f"{files[places[-1][0]]}({places[-1][1]}): " if places and places[-1][0] in files else match[0]

    return pattern.sub(locate, log)
