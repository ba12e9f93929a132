"""A sample of a huge grid finds 32-bit indices that wrap, and lets be what wraps on purpose."""

import numpy as np
import pytest

from opspec.runtime import sim
from tests.runtime.sim.kernels import compile_ptx, fault, ints, kernel_source, launch, run

SAMPLE = sim.Schedule(sample=True)
WIDE = "long long j = blockIdx.x * 256ll + t;"


def huge(size, grid=None):
    arrays = {name: sim.sparse_array((size,), np.float32) for name in ("x", "out")}
    return {"schedule": SAMPLE, "grid": grid or -(-size // 256), "block": 256, "n": np.int64(size), **arrays}


@pytest.mark.parametrize(
    ("body", "size", "grid"),
    [
        ("int j = blockIdx.x * 256 + t;\nif (j < n) out[j] = x[j];", 2**31 + 999, None),
        ("unsigned j = blockIdx.x * 256 + t;\nif (j < n) out[j] = x[j];", 2**32 + 999, None),
        ("long long j = blockIdx.x * blockDim.x + t;\nif (j < n) out[j] = x[j];", 2**32 + 999, None),
        (WIDE + "int count = n;\nif (j < count) out[j] = x[j];", 2**31 + 999, None),
        (WIDE + "if (j < n) out[(int)j] = 1;", 2**31 + 999, None),
        ("int row = blockIdx.x, width = n >> 20; float* p = out + row * width;\np[t] = 1;", 2**32, 2**20),
        ("for (int j = i; j < n; j += gridDim.x * 256)\nout[j] = x[j];", 2**31 + 2**20, 32),
        ("for (unsigned j = i; j < n; j += gridDim.x * 256)\nout[j] = x[j];", 2**32 + 2**20, 32),
        ("for (long long j = i; j < n; j += gridDim.x * 256) out[(unsigned)j] = 1;", 2**32 + 2**20, 32),
    ],
)
def test_an_index_that_wraps_is_reported_with_its_line_and_the_fix(body, size, grid):
    message = fault(body, **huge(size, grid))
    assert message.startswith("k.cu:1: 32-bit overflow")
    assert "int64_t" in message and "`max`" in message


@pytest.mark.parametrize(
    ("body", "size", "grid"),
    [
        (WIDE + "if (j < n) out[j] = 1 + x[j];", 2**32 + 999, None),
        ("unsigned j = blockIdx.x * 256 + t; if (j < n) out[j] = 1;", 2**31 + 999, None),
        (WIDE + "if (j < n) out[j] = 1 + x[(unsigned)j & 1023];", 2**32 + 999, None),
        (WIDE + "unsigned h = j * 2654435761u; if (j < n) out[j] = 1 + x[h % 1000] + x[h >> 20];", 2**32 + 999, None),
        (WIDE + "if (j < n) out[j] = expf(x[j] * j) + logf(1 + x[j]) / (j + 1);", 2**32 + 999, None),
        (WIDE + "long long left = n - (j - t); if ((left >= 256) | (t < (int)left)) out[j] = 1;", 2**31 + 999, None),
        ("for (long long j = i; j < n; j += gridDim.x * 256) out[j] = 1;", 2**32 + 2**20, 32),
        (WIDE + "long long k = (-j % 3 + 3) % 3; if (j < n) out[j] = 1 + x[9 + -j % 3] + x[k];", 2**32 + 999, None),
        (WIDE + "long long k = x[0] - j; if (j < n) out[j] = 1 + x[n / 2 + k / 3];", 2**32 + 999, None),
    ],
)
def test_a_correct_kernel_runs_to_the_far_end(body, size, grid):
    assert run(body, **huge(size, grid))[-1] == 1


def test_a_loop_whose_trips_send_different_threads_down_a_branch_runs_every_trip():
    inner = "if (t >= k) { __nanosleep(1); if (t * k < n) out[32 + t] = x[t]; }"
    body = f"\n#pragma unroll 1\nfor (int k = 0; k < n >> 27; ++k) {{ {inner} __syncthreads(); out[k] = 1; }}"
    assert run(body, **huge(2**32, 1))[:32].all()


def test_a_sample_leaves_the_modules_variables_as_they_were():
    body = "if (t == 0) *out = atomicInc(&done, gridDim.x - 1);"
    module = sim.load(compile_ptx(kernel_source(body, "__device__ unsigned done;", out=ints(1))))
    launch(module, grid=2**20, schedule=SAMPLE, out=ints(1))
    assert launch(module, out=ints(1)) == 0
