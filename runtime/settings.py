"""The environment variables, read when they are needed."""

import functools
import logging
import os
from pathlib import Path

from opspec.codegen.architecture import canonical
from opspec.errors import CompileError, Error


def _one_of(variable: str, *options: str) -> str:
    """The first option is the default."""
    value = os.environ.get(variable, "").strip().lower() or options[0]
    if value not in options:
        raise Error(f"{variable} is {os.environ[variable]!r}, expected one of: {', '.join(filter(None, options))}.")
    return value


def backend() -> str:
    return _one_of("OPSPEC_BACKEND", "auto", "gpu", "sim")


def sim_arch() -> str:
    try:
        return canonical(os.environ.get("OPSPEC_SIM_ARCH", "").strip() or "sm_90a")
    except CompileError as error:
        raise CompileError(f"OPSPEC_SIM_ARCH: {error}") from None


def may_compile() -> bool:
    return _one_of("OPSPEC_JIT", "1", "0") == "1"


def cache_folder() -> Path:
    folder = os.environ.get("OPSPEC_CACHE_DIR") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/opspec"
    return _resolved(folder)


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable, "")
    return _resolved(value) if value.strip() else None


@functools.cache
def _resolved(value: str) -> Path:
    """Once, so that a program which changes its working folder keeps its files."""
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 - Path's raises where there is no home


def bundle_folder() -> Path | None:
    return _path("OPSPEC_BUNDLE")


def record_file() -> Path | None:
    return _path("OPSPEC_RECORD")


def tuning_file() -> Path:
    return _path("OPSPEC_TUNING") or cache_folder() / "tuning.json"


def cache_limit() -> int:
    """In bytes."""
    value = os.environ.get("OPSPEC_CACHE_LIMIT_MB", "").strip() or "1024"
    if not value.isdecimal():
        raise Error(f"OPSPEC_CACHE_LIMIT_MB is {value!r}, expected a whole number of megabytes.")
    return int(value) * 2**20


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("opspec")
    if level := _one_of("OPSPEC_LOG", "", "debug", "info", "warning", "error"):
        log.setLevel(level.upper())
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("opspec: %(message)s"))
            log.addHandler(handler)
    return log
