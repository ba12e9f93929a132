"""ssd_scan."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import silu, softplus

from benchmarks.cases import Bar, Case, Contest
from opspec.ops import ssd_scan

# Relative errors against f64: rounding the result, and the tensor cores' operands.
TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}
MOST_ERROR_OVER_MAMBA = 1.5


def arguments(
    batch: int,
    length: int,
    heads: int = 80,
    p: int = 64,
    n: int = 128,
    groups: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    lengths: Sequence[int] | None = None,
    gated: bool = False,
) -> dict[str, Any]:
    """As in a model: x, B and C are slices of one projection, and steps and rates are as Mamba-2 initialises them."""
    random, uniform = partial(torch.randn, device="cuda"), partial(torch.rand, heads, device="cuda")
    widths = (heads * p, groups * n, groups * n)
    x, B, C = random(batch, length, sum(widths), dtype=dtype).split(widths, dim=-1)
    return {
        "x": x.unflatten(-1, (heads, p)),
        "dt": random(batch, length, heads, dtype=dtype),
        "A": -1 - 15 * uniform(),
        "B": B.unflatten(-1, (groups, n)),
        "C": C.unflatten(-1, (groups, n)),
        "D": random(heads),
        "z": random(batch, length, heads, p, dtype=dtype) if gated else None,
        "dt_bias": -6.9 + 4.6 * uniform(),
        "dt_softplus": True,
        "cu_seqlens": lengths and torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda"),
    }


def exact(a: dict[str, Any], heads: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """y and the final states of some heads in f64, 512 tokens at a time in closed form."""
    batch, length, count, p = a["x"].shape
    groups = torch.arange(count, device=a["x"].device)[heads] // (count // a["B"].shape[2])
    offsets = [0, length] if a["cu_seqlens"] is None else a["cu_seqlens"].tolist()
    outputs, states = [], []
    for start, end in itertools.pairwise(offsets):
        state = a["x"].new_zeros(batch, len(groups), p, a["B"].shape[3], dtype=torch.float64)
        for first in range(start, end, 512):
            tokens = slice(first, min(first + 512, end))
            x = a["x"][:, tokens, heads].double().transpose(1, 2)
            B, C = (a[name][:, tokens, groups].double().transpose(1, 2) for name in "BC")
            step = softplus(a["dt"][:, tokens, heads].double() + a["dt_bias"][heads]).mT[..., None]
            level = (step * a["A"][heads, None, None]).cumsum(2)
            mix = (level - level.mT).exp().tril() * (C @ B.mT)
            outputs.append(mix @ (step * x) + level.exp() * (C @ state.mT) + a["D"][heads, None, None] * x)
            state = level[:, :, -1:].exp() * state + ((level[:, :, -1:] - level).exp() * step * x).mT @ B
        states.append(state)
    y = torch.cat(outputs, dim=2).transpose(1, 2)
    return y if a["z"] is None else y * silu(a["z"][:, :, heads].double()), torch.cat(states)


def errors(
    results: Sequence[torch.Tensor], expected: tuple[torch.Tensor, torch.Tensor], heads: slice
) -> tuple[float, float]:
    """The relative errors of y and of the final states."""
    y, states = results[0][:, :, heads], results[-1][:, heads]
    return float((y - expected[0]).norm() / expected[0].norm()), float(
        (states - expected[1]).norm() / expected[1].norm()
    )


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


_PROMPTS = (1, 255, 257, 3001, 17, 1290, 64, 777, 2049, 481)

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
        partial(_contest, 1, sum(_PROMPTS), lengths=_PROMPTS),
    ),
    Case("ssd_scan", "bf16, batch 10, L 16384, H 80", "large", partial(_contest, 10, 16384)),
    Case("ssd_scan", "bf16, batch 5, L 4096, H 80", "extra", partial(_contest, 5, 4096)),
    Case("ssd_scan", "bf16, batch 1, L 16384, H 24", "extra", partial(_contest, 1, 16384, 24)),
    Case("ssd_scan", "bf16, batch 4, L 4096, H 320, P 16, N 16", "extra", partial(_contest, 4, 4096, 320, 16, 16)),
    Case("ssd_scan", "bf16, batch 4, L 4096, H 20, P 256, N 256", "extra", partial(_contest, 4, 4096, 20, 256, 256)),
]
