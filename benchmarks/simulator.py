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
from unittest import mock

import ml_dtypes
import numpy as np

from opspec import ops
from opspec.runtime import sim

FUZZ_SIZED_MS = 20
QUANTISER_RATIO = 5
REPEATS = 9


def milliseconds(function: Callable[[], object]) -> float:
    """The median processor time of a call, after one that compiles and decodes."""
    function()
    samples = []
    for _ in range(REPEATS):
        started = time.process_time()
        function()
        samples.append(1000 * (time.process_time() - started))
    return statistics.median(samples)


def slowest_launch(call: Callable[[], object]) -> float:
    launch, times = sim.launch, []

    def timed(*arguments: object, **attributes: object) -> None:
        started = time.process_time()
        launch(*arguments, **attributes)
        times[-1].append(1000 * (time.process_time() - started))

    with mock.patch.object(sim, "launch", timed):
        for _ in range(REPEATS + 1):
            times.append([])
            call()
    return max(map(statistics.median, zip(*times[1:], strict=True)))


def normal(*shape: int, dtype: type = ml_dtypes.bfloat16) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def fuzz_sized_calls() -> dict[str, Callable[[], object]]:
    """Calls on small, ragged sizes."""
    ids, weights = np.arange(300, dtype=np.int32) % 17, np.abs(normal(17, 3, dtype=np.float32))
    copies, matrices = np.arange(51, dtype=np.int32).reshape(17, 3), normal(2, 129, 136)
    codes, scales = ops.fused_stack_quant.reference(matrices[:1])
    tokens, mass, labels = normal(2, 70, 40), np.abs(normal(2, 70)), np.arange(140, dtype=np.int32).reshape(2, 70) % 9
    similarity = ops.cosine_similarity.reference(tokens[:, :33])
    rates, state = -np.abs(normal(40, dtype=np.float32)), normal(2, 40, 16, dtype=np.float32)
    scan = normal(2, 33, 40), normal(2, 33, 40), rates, normal(2, 33, 16), normal(2, 33, 16), rates, state
    ssd = normal(1, 70, 2, 64), np.abs(normal(1, 70, 2)), rates[:2], normal(1, 70, 1, 64), normal(1, 70, 1, 64)
    return {
        "dispatch_probability, 300 ids": lambda: ops.dispatch_probability(ids, weights, copies, seed=1),
        "fused_stack_quant, 2 x 129 x 136": lambda: ops.fused_stack_quant(matrices),
        "fused_stack_transpose_quant, 2 x 129 x 136": lambda: ops.fused_stack_transpose_quant(matrices),
        "block_dequant, 129 x 136": lambda: ops.block_dequant(codes, scales),
        "attention_entropy, 2 x 70 x 40": lambda: ops.attention_entropy(tokens),
        "cosine_similarity, 2 x 70 x 40": lambda: ops.cosine_similarity(tokens),
        "gumbel_softmax, 2 x 70": lambda: ops.gumbel_softmax(mass, 0.5, seed=1),
        "saliency_merge, 2 x 70 x 40": lambda: ops.saliency_merge(tokens, mass, labels, 9),
        "average_linkage, 2 x 33 x 33": lambda: ops.average_linkage(similarity, 9),
        "selective_scan, 2 x 33 x 40, N = 16": lambda: ops.selective_scan(*scan),
        "ssd_scan, 70 x 2 x 64, N = 64": lambda: ops.ssd_scan(*ssd),
        "attention_logits, 2 x 70 x 40": lambda: ops.attention_logits(tokens[:, 0], tokens),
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
        taken = slowest_launch(call)
        report(label, f"{taken:6.1f} ms for its slowest launch (bar: {FUZZ_SIZED_MS})", taken < FUZZ_SIZED_MS)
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
