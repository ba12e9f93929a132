"""Compiles a few lines of CUDA and runs them on the simulator."""

from functools import cache

import numpy as np
import pytest

from opspec.codegen.cuda.nvrtc import compile_cuda
from opspec.runtime import sim

C_TYPES = {
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}
ROLES = {"out": "output", "tmp": "scratch", "io": "inout"}


@cache
def compile_ptx(source, arch="sm_90a"):
    return compile_cuda(source, arch).ptx


def kernel_source(body, prelude="", **arguments):
    """Wrap a body, whose first line is k.cu:1, in the kernel `k`. In it `t` is the thread and `i` its global index."""
    params = ", ".join(
        f"{C_TYPES[value.dtype.name]}{'*' * bool(value.ndim)} {name}" for name, value in arguments.items()
    )
    return (
        f'#line 1 "/prelude.cuh"\n{prelude.strip()}\n#line 1000 "/k.cu"\nextern "C" __global__ void k({params}) {{\n'
        f'const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n#line 1 "/k.cu"\n{body.strip()}\n}}\n'
    )


def extents(size):
    return (*size, 1, 1)[:3] if isinstance(size, tuple) else (size, 1, 1)


def launch(module, *, grid=1, block=32, shared=0, schedule=None, attributes=None, **arguments):
    """Run `k`. An array's role comes from the start of its name: out, tmp or io; any other is an input."""
    memory, params = sim.Memory(), []
    for name, value in arguments.items():
        role = next((role for prefix, role in ROLES.items() if name.startswith(prefix)), "input")
        params.append(np.uint64(memory.map(name, value, role)).tobytes() if value.ndim else value.tobytes())
    sim.launch(
        module,
        "k",
        extents(grid),
        extents(block),
        shared,
        params,
        memory,
        schedule or sim.Schedule(),
        **attributes or {},
    )
    memory.finish()
    return arguments.get("out")


def run(body, *, prelude="", arch="sm_90a", **options):
    """Compile and run a kernel's body, and return its argument `out`. The options are those of `launch`."""
    arguments = {name: value for name, value in options.items() if isinstance(value, np.ndarray | np.generic)}
    return launch(sim.load(compile_ptx(kernel_source(body, prelude, **arguments), arch)), **options)


def notes(body, *, resident=None, **options):
    """Run a kernel that has no fault, and return its notes as text."""
    found = []
    run(body, schedule=sim.Schedule(resident, notes=found), **options)
    return [str(note) for note in found]


def fault(body, **options):
    with pytest.raises(sim.Fault) as caught:
        run(body, **options)
    return str(caught.value)


def ints(*shape):
    return np.zeros(shape, np.int32)


def floats(*shape):
    return np.zeros(shape, np.float32)
