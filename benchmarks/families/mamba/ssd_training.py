"""ssd_scan's forward and backward together, through torch's autograd."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Bar, Case, Contest
from benchmarks.families.mamba.ssd import MOST_ERROR_OVER_MAMBA, PROMPTS, replayed
from benchmarks.timing import peak_memory
from opspec.ops import ssd_scan
from tests.ops.mamba.ssd_oracle import GRADIENT_TOLERANCE, arguments, exact_gradients, gradient_errors, gradients


def _mamba_scan(a: dict[str, Any]) -> Callable[..., Any] | None:
    """mamba_ssm's scan, if it is installed. Its backward knows packed sequences only by seq_idx."""
    try:
        scan = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    except ImportError:
        return None
    marks = None if a["cu_seqlens"] is None else torch.repeat_interleave(a["cu_seqlens"].diff()).int()[None]
    return lambda cu_seqlens, **others: scan(**others, chunk_size=256, seq_idx=marks, return_final_states=True)


def _contest(*sizes: int, **options: Any) -> Contest:
    a = arguments(*sizes, **options)
    x, peer, facts = a["x"], _mamba_scan(a), dict[str, float]()
    grad_y = torch.randn_like(x)

    def check() -> None:
        expected = exact_gradients(a, grad_y)
        ours = gradient_errors(gradients(ssd_scan, a, grad_y), expected)
        facts["error"] = max(ours.values())
        if not all(error <= GRADIENT_TOLERANCE[x.dtype] for error in ours.values()):
            raise AssertionError(f"the gradients' errors against f64 are {ours}, above {GRADIENT_TOLERANCE[x.dtype]}")
        if peer is not None:
            theirs = gradient_errors(gradients(peer, a, grad_y), expected)
            facts["error over mamba_ssm's"] = ratio = max(ours[name] / theirs[name] for name in ours)
            facts["mamba_ssm's memory"] = peak_memory(partial(gradients, peer, a, grad_y))
            if ratio > MOST_ERROR_OVER_MAMBA:
                raise AssertionError(f"the gradients' errors against f64 are {ours}, and mamba_ssm's only {theirs}")

    inputs = sum(array.nbytes for array in a.values() if isinstance(array, torch.Tensor))
    return Contest(
        ours=partial(gradients, ssd_scan, a, grad_y),
        check=check,
        peers={} if peer is None else {"mamba_ssm": replayed(partial(gradients, peer, a, grad_y))},
        bytes_moved=3 * inputs + 2 * x.nbytes,  # each pass reads the inputs; then their gradients, y and its gradient
        flops=14 * x.numel() * a["B"].shape[3],
        facts=facts,
    )


def _case(label: str, kind: Any, *sizes: int, bar: Bar | None = None, **options: Any) -> Case:
    return Case("ssd_scan", f"forward and backward, bf16, {label}", kind, partial(_contest, *sizes, **options), bar)


CASES = [
    _case("batch 4, L 4096, H 80, P 64, N 128", "headline", 4, 4096, bar=Bar("mamba_ssm", 2.5, 4)),
    _case("batch 1, L 16384, H 80", "headline", 1, 16384, bar=Bar("mamba_ssm", 2, 3.5)),
    _case(
        "batch 4, L 4096, H 128, G 8 (Nemotron-H 8B)", "extra", 4, 4096, 128, 64, 128, 8, bar=Bar("mamba_ssm", 2, 3.5)
    ),
    _case("batch 4, L 4096, H 24, P 128, N 256 (Falcon-H1 7B)", "extra", 4, 4096, 24, 128, 256),
    _case("batch 1, L 512, H 80", "small", 1, 512),
    _case("10 packed sequences of 1 to 3001, H 80", "ragged", 1, sum(PROMPTS), lengths=PROMPTS),
    _case("batch 10, L 16384, H 80", "large", 10, 16384),
]
