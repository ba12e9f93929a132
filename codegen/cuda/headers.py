"""The headers that are not the user's: NVIDIA's, and stand-ins for the C++ library, which NVRTC does not have."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from opspec.templates import ROOT

PACKAGES = "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12"
_PARTS = ("cuda_fp16.h", "crt/mma.h", "cuda/std/__cccl/version.h")  # one from each of those packages

_IN_LIBCUXX = "array atomic bit complex concepts cstddef functional iterator limits numeric optional span tuple"
_IN_LIBCUXX += " type_traits utility variant"
_OURS = {
    "constants.cuh": "opspec/constants.cuh",
    "std/algorithm.cuh": "algorithm",
    "std/climits.cuh": "climits cfloat limits.h float.h",
    "std/cmath.cuh": "cmath cstdlib cstring cstdio math.h stdlib.h string.h stdio.h",
    "std/cstdint.cuh": "cstdint cinttypes stdint.h inttypes.h stddef.h sys/types.h",
    "std/cub.cuh": "cub/cub.cuh",
}
# What is built into NVRTC, or only host code uses. Including one of these does no harm, and declares nothing.
_EMPTY = "assert.h cassert initializer_list new stdbool.h device_launch_parameters.h chrono cstdarg ctime exception"
_EMPTY += " fstream iomanip iostream map memory mutex random set sstream stdarg.h stdexcept string string_view thread"
_EMPTY += " time.h unistd.h unordered_map unordered_set vector istream ostream ranges source_location version"


@functools.cache
def stand_ins() -> dict[str, str]:
    """The text of each, by the name that it is included by."""
    texts = dict.fromkeys(_EMPTY.split(), "namespace std {}\n")
    for name in _IN_LIBCUXX.split():
        texts[name] = f"#include <cuda/std/{name}>\n#include <cmath>\nnamespace std {{ using namespace cuda::std; }}\n"
    for file, names in _OURS.items():
        first, *others = names.split()
        texts[first] = f'#pragma once\n#line 1 "/lib/{file}"\n{(ROOT / "lib" / file).read_text()}'
        texts |= dict.fromkeys(others, f"#include <{first}>\n")
    return texts


def _installations(major: int, library: Path | None) -> Iterator[list[Path]]:
    roots = [Path(entry, "nvidia").absolute() for entry in sys.path]
    if major > 12:
        yield [root / f"cu{major}" for root in roots]
    yield [root / part for root in roots for part in ("cuda_runtime", "cuda_nvcc", "cuda_cccl")]
    toolkits = (library and library.parents[1], *map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")), "/usr/local/cuda")
    yield from ([Path(toolkit)] for toolkit in toolkits if toolkit)


@functools.cache
def folders(major: int, library: Path | None) -> tuple[Path, ...]:
    """NVIDIA's headers for NVRTC `major`, whose file is `library`. They all come from one whole installation.

    NVRTC 13 takes CUDA 13's wheels if all are there. torch brings it with only some, and then CUDA 12's serve, which
    opspec depends on. A toolkit is the last resort.
    """
    for homes in _installations(major, library):
        found = [folder for home in homes for folder in (home / "include", home / "include/cccl") if folder.is_dir()]
        if all(any((folder / part).is_file() for folder in found) for part in _PARTS):
            return tuple(found)
    return ()


@functools.cache
def identity(found: tuple[Path, ...]) -> str:
    """Tell releases of these headers apart, and of our stand-ins."""
    files = (folder / part for part in ("cuda_runtime_api.h", *_PARTS) for folder in found)
    return hashlib.sha256(repr([[f.stat().st_size for f in files if f.is_file()], stand_ins()]).encode()).hexdigest()
