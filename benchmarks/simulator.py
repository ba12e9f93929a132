"""The simulator's speed, against its two bars. Exits with status 1 if one is missed.

python -m benchmarks.simulator
"""

import os
import platform
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable

import ml_dtypes
import numpy as np

from opspec import ops

FUZZ_SIZED_MS = 20
QUANTISER_RATIO = 5


def milliseconds(function: Callable[[], object], repeats: int = 9) -> float:
    """The median processor time of a call, after one that compiles and decodes."""
    function()
    samples = []
    for _ in range(repeats):
        started = time.process_time()
        function()
        samples.append(1000 * (time.process_time() - started))
    return statistics.median(samples)


def normal(*shape: int, dtype: type = ml_dtypes.bfloat16) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def fuzz_sized_calls() -> dict[str, Callable[[], object]]:
    """Whole calls, with their argument checks, on ragged sizes of a few tiles."""
    ids, weights = np.arange(300, dtype=np.int32) % 17, np.abs(normal(17, 3, dtype=np.float32))
    copies, matrices = np.arange(51, dtype=np.int32).reshape(17, 3), normal(2, 129, 136)
    codes, scales = ops.fused_stack_quant.reference(matrices[:1])
    return {
        "dispatch_probability, 300 ids": lambda: ops.dispatch_probability(ids, weights, copies, seed=1),
        "fused_stack_quant, 2 x 129 x 136": lambda: ops.fused_stack_quant(matrices),
        "fused_stack_transpose_quant, 2 x 129 x 136": lambda: ops.fused_stack_transpose_quant(matrices),
        "block_dequant, 129 x 136": lambda: ops.block_dequant(codes, scales),
    }


def peak_megabytes(rows: int) -> tuple[float, float]:
    """The peak allocation of one quantiser call, and the size of its output, of which the sanitizer keeps a shadow."""
    x = normal(1, rows, 3072)
    tracemalloc.start()
    codes, _ = ops.fused_stack_quant(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20, codes.nbytes / 2**20


def main() -> int:
    os.environ["OPSPEC_BACKEND"] = "sim"
    print(f"{platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}; processor time\n")
    met = []

    def report(label: str, figure: str, within: bool) -> None:
        met.append(within)
        print(f"{label:<48}{figure:<52}{'met' if within else 'MISSED'}")

    for label, call in fuzz_sized_calls().items():
        taken = milliseconds(call)
        report(label, f"{taken:6.1f} ms (bar: {FUZZ_SIZED_MS})", taken < FUZZ_SIZED_MS)
    x = normal(1, 768, 3072)
    for op in (ops.fused_stack_quant, ops.fused_stack_transpose_quant):
        taken, reference = milliseconds(lambda op=op: op(x)), milliseconds(lambda op=op: op.reference(x))
        figure = f"{taken:6.1f} ms, {taken / reference:.1f} times its reference (bar: {QUANTISER_RATIO})"
        report(f"{op.__name__}, 768 x 3072", figure, taken < QUANTISER_RATIO * reference)
    print()
    for rows in (768, 7680):
        peak, output = peak_megabytes(rows)
        print(f"Peak memory for {rows} x 3072: {peak:.0f} MiB, with an output of {output:.0f} MiB")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
