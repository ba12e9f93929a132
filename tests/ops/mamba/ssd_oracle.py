"""Full-size inputs for `ssd_scan`, and its results in f64, with torch on a GPU."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import silu, softplus

# Relative errors against f64: rounding the result, and the tensor cores' operands.
TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}
GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}  # of sums that mostly cancel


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
    resumed: bool = False,
) -> dict[str, Any]:
    """As in a model: x, B and C are slices of one projection, and steps and rates are as Mamba-2 initialises them."""
    random, uniform = partial(torch.randn, device="cuda"), partial(torch.rand, heads, device="cuda")
    widths = (heads * p, groups * n, groups * n)
    x, B, C = random(batch, length, sum(widths), dtype=dtype).split(widths, dim=-1)
    state = {"initial_state": random(len(lengths) if lengths else batch, heads, p, n)} if resumed else {}
    return state | {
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
    """y and the final states of some heads in f64, 128 tokens at a time in closed form."""
    batch, length, count, p = a["x"].shape
    groups = torch.arange(count, device=a["x"].device)[heads] // (count // a["B"].shape[2])
    offsets = [0, length] if a["cu_seqlens"] is None else a["cu_seqlens"].tolist()
    outputs, states = [], []
    for sequence, (start, end) in enumerate(itertools.pairwise(offsets)):
        state = a["x"].new_zeros(batch, len(groups), p, a["B"].shape[3], dtype=torch.float64)
        if a.get("initial_state") is not None:
            state = a["initial_state"][sequence : sequence + batch, heads].double()
        for first in range(start, end, 128):
            tokens = slice(first, min(first + 128, end))
            x = a["x"][:, tokens, heads].double().transpose(1, 2)
            B, C = (a[name][:, tokens, groups].double().transpose(1, 2) for name in "BC")
            step = softplus(a["dt"][:, tokens, heads].double() + a["dt_bias"][heads]).mT[..., None]
            cumulative = (step * a["A"][heads, None, None]).cumsum(2)
            masked = (cumulative - cumulative.mT).tril().exp().tril() * (C @ B.mT)
            outputs.append(masked @ (step * x) + cumulative.exp() * (C @ state.mT) + a["D"][heads, None, None] * x)
            state = cumulative[:, :, -1:].exp() * state + ((cumulative[:, :, -1:] - cumulative).exp() * step * x).mT @ B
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


def differentiable(a: dict[str, Any]) -> list[str]:
    names = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")
    return [name for name in names if a.get(name) is not None]


def gradients(scan: Callable[..., Any], a: dict[str, Any], grad_y: torch.Tensor) -> dict[str, torch.Tensor]:
    """By torch's autograd, through a scan that returns y first."""
    leaves = {name: a[name].detach().requires_grad_() for name in differentiable(a)}
    y = scan(**a | leaves)[0]
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad_y), strict=True))


def exact_gradients(a: dict[str, Any], grad_y: torch.Tensor) -> dict[str, torch.Tensor]:
    """The derivatives of `exact`, a few heads at a time. Their arrays are cut out first, to keep that cheap."""
    results = {name: torch.zeros_like(a[name], dtype=torch.float64) for name in differentiable(a)}
    group_heads = a["x"].shape[2] // a["B"].shape[2]
    count = math.gcd(group_heads, 8)
    for first in range(0, a["x"].shape[2], count):
        heads, group = slice(first, first + count), slice(first // group_heads, first // group_heads + 1)
        own = {name: (..., group if name in "BC" else heads) for name in results}
        own = {name: (*index, slice(None)) if a[name].ndim == 4 else index for name, index in own.items()}
        if "initial_state" in own:
            own["initial_state"] = (slice(None), heads)
        part = a | {name: a[name][index].double() for name, index in own.items()}
        for name, gradient in gradients(lambda **b: exact(b, slice(None)), part, grad_y[:, :, heads].double()).items():
            results[name][own[name]] += gradient
    return results


def gradient_errors(results: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: float((results[name] - exact).norm() / exact.norm()) for name, exact in expected.items()}
