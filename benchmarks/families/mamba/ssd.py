"""ssd_scan."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Bar, Case, Contest
from opspec.ops import ssd_scan
from tests.ops.mamba.ssd_oracle import TOLERANCE, arguments, errors, exact

MOST_ERROR_OVER_MAMBA = 1.5


def mamba_call(a: dict[str, Any]) -> Callable[[], Any] | None:
    """The same call to mamba_ssm, if it is installed. It returns y first and the final states last."""
    try:
        scan = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    except ImportError:
        return None
    if a["cu_seqlens"] is None:
        return partial(scan, **a, chunk_size=256, return_final_states=True)
    sequence = torch.repeat_interleave(a["cu_seqlens"].diff()).int()[None]
    return partial(scan, **a, chunk_size=256, seq_idx=sequence, return_varlen_states=True)


def replayed(function: Callable[[], Any]) -> Callable[[], None]:
    """As a CUDA graph, since mamba_ssm's host time exceeds its kernels'."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def _contest(*sizes: int, **options: Any) -> Contest:
    a = arguments(*sizes, **options)
    x, facts = a["x"], dict[str, float]()
    peer = mamba_call(a)

    def check() -> None:
        heads = slice(x.shape[2] - 1 >> 3 if x.numel() > 2**28 else 0, None, 9 if x.numel() > 2**28 else 1)
        expected = exact(a, heads)
        ours = errors(ssd_scan(**a), expected, heads)
        facts["error"] = ours[0]
        if not all(error <= TOLERANCE[x.dtype] for error in ours):
            raise AssertionError(f"the errors of y and the states against f64 are {ours}, above {TOLERANCE[x.dtype]}")
        if peer is not None:
            theirs = errors(peer(), expected, heads)
            facts["error over mamba_ssm's"] = ratio = max(ours[0] / theirs[0], ours[1] / theirs[1])
            if ratio > MOST_ERROR_OVER_MAMBA:
                raise AssertionError(f"the errors against f64 are {ours}, and mamba_ssm's only {theirs}")

    results = ssd_scan(**a)
    arrays = (*results, *(array for array in a.values() if isinstance(array, torch.Tensor)))
    return Contest(
        ours=partial(ssd_scan, **a),
        check=check,
        peers={} if peer is None else {"mamba_ssm": replayed(peer)},
        bytes_moved=sum(array.nbytes for array in arrays),
        flops=4 * x.numel() * a["B"].shape[3],
        facts=facts,
    )


PROMPTS = (1, 255, 257, 3001, 17, 1290, 64, 777, 2049, 481)

CASES = [
    Case(
        "ssd_scan",
        "bf16, batch 4, L 4096, H 80, P 64, N 128",
        "headline",
        partial(_contest, 4, 4096),
        Bar("mamba_ssm", 2, 4),
    ),
    Case(
        "ssd_scan", "bf16, batch 1, L 16384, H 80", "headline", partial(_contest, 1, 16384), Bar("mamba_ssm", 1.8, 3.5)
    ),
    Case("ssd_scan", "bf16, batch 1, L 512, H 80", "small", partial(_contest, 1, 512)),
    Case(
        "ssd_scan",
        "bf16, 10 packed prompts of 1 to 3001, H 80",
        "ragged",
        partial(_contest, 1, sum(PROMPTS), lengths=PROMPTS),
    ),
    Case("ssd_scan", "bf16, batch 10, L 16384, H 80", "large", partial(_contest, 10, 16384)),
    Case("ssd_scan", "bf16, batch 5, L 4096, H 80", "extra", partial(_contest, 5, 4096)),
    Case("ssd_scan", "bf16, batch 1, L 16384, H 24", "extra", partial(_contest, 1, 16384, 24)),
    Case("ssd_scan", "bf16, batch 4, L 4096, H 320, P 16, N 16", "extra", partial(_contest, 4, 4096, 320, 16, 16)),
    Case("ssd_scan", "bf16, batch 4, L 4096, H 20, P 256, N 256", "extra", partial(_contest, 4, 4096, 20, 256, 256)),
]
