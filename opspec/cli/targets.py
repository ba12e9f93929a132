"""Find a command's ops, and report a mistake in the user's file without the frames that loaded it."""

import sys
import traceback
from collections.abc import Sequence
from types import TracebackType

import typer

from opspec.errors import ArgumentError, Error
from opspec.operation import Operation
from opspec.testing.targets import find as find_ops

_CUDA_SUFFIXES = (".cu", ".cuh", ".j2")


def find(targets: Sequence[str] | None) -> list[Operation]:
    try:
        return find_ops(targets)
    except Exception as error:
        inside = _from_first_module(error.__traceback__)
        if inside is None and not isinstance(error, SyntaxError):
            _refuse_cuda_file(targets, error)
            raise
        if inside is not None and isinstance(error, Error):
            file = inside.tb_frame.f_code.co_filename
            error.args = (f"{file}:{inside.tb_lineno}: {str(error).removeprefix(f'{file}: ')}",)
            raise
        traceback.print_exception(type(error), error, inside, file=sys.stderr)
        raise typer.Exit(1) from None


def _from_first_module(frames: TracebackType | None) -> TracebackType | None:
    """The part of a traceback that starts in a module which was being imported."""
    while frames is not None and frames.tb_frame.f_code.co_name != "<module>":
        frames = frames.tb_next
    return frames


def _refuse_cuda_file(targets: Sequence[str] | None, error: Exception) -> None:
    for target in targets or ():
        if isinstance(error, ArgumentError) and target.partition(":")[0].endswith(_CUDA_SUFFIXES):
            raise ArgumentError(
                f"{target} is a kernel's source, but a target is the Python file that declares its op. To declare an "
                'existing kernel, give @op a Kernel("file.cu", entry=..., args=...): see docs/existing-cuda.md.'
            ) from None
