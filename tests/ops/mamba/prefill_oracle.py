"""Full-size calls of `ssd_prefill`, and a check against f64, with torch on a GPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from opspec.ops import ssd_prefill
from tests.ops.mamba.ssd_oracle import TOLERANCE, arguments, exact


def pooled(lengths: Sequence[int], dtype: torch.dtype, checkpoints: bool = True, **sizes: Any) -> dict[str, Any]:
    """Packed sequences, of which every other resumes. A checkpoint is two thirds of the way through each."""
    a = arguments(1, sum(lengths), lengths=lengths, **sizes)
    device, count = a["x"].device, len(lengths)
    own, others = (1 + torch.randperm(2 * count, device=device)).view(2, count)
    a["pool"] = torch.randn(1 + 2 * count, *a["x"].shape[2:], a["B"].shape[3], device=device).to(dtype)
    a |= {"slots": own, "pad_slot": 0, "resume": torch.arange(count, device=device) % 2 == 1}
    if checkpoints:
        a |= {"checkpoint_offsets": (a["cu_seqlens"].diff()[:, None] * 2 + 2) // 3, "checkpoint_slots": others[:, None]}
    return a


def check_prefill(a: dict[str, Any], scan: Any = ssd_prefill) -> None:
    """Each stored state is that of a scan from zeros, plus what is left of the first state."""
    pool, before, heads = a["pool"], a["pool"].clone(), slice(None, None, 7)
    scan(**a)
    untouched = torch.ones(len(pool), dtype=torch.bool, device=pool.device)
    for sequence, (start, end) in enumerate(itertools.pairwise(a["cu_seqlens"].tolist())):
        first = before[a["slots"][sequence], heads].double() * a["resume"][sequence]
        stored = [(a["slots"][sequence], end)]
        if "checkpoint_slots" in a:
            stored += zip(
                a["checkpoint_slots"][sequence], (start + a["checkpoint_offsets"][sequence]).tolist(), strict=True
            )
        for slot, until in stored:
            steps = torch.nn.functional.softplus(a["dt"][0, start:until].double() + a["dt_bias"]).sum(0)
            expected = exact(a | {"cu_seqlens": torch.tensor([start, until]), "z": None}, heads)[1][0]
            expected += (steps * a["A"])[heads, None, None].exp() * first
            error = float((pool[slot, heads] - expected).norm() / expected.norm())
            if not error <= max(TOLERANCE[a["x"].dtype], TOLERANCE[pool.dtype]):
                raise AssertionError(f"the state of sequence {sequence} at token {until} is off by {error:.3g}")
            untouched[slot] = False
    if not torch.equal(pool[untouched], before[untouched]):
        raise AssertionError("a slot that no sequence names was written")
