"""causal_conv1d, causal_conv1d_step and gated_rms_norm, on slices of a layer's projection."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import Bar, Case, Contest
from opspec.ops import causal_conv1d, causal_conv1d_step, gated_rms_norm

WIDTH = 4
TOLERANCE = 2**-8  # bf16's rounding, as a share of the largest result


def installed(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError:
        return None


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _sliced(*shape: int) -> Tensor:
    return _random(*shape[:-1], 2 * shape[-1] + 80)[..., : shape[-1]]


def _check(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, expected, strict=True)]
    if not all(error <= TOLERANCE for error in errors):
        raise AssertionError(f"the errors against f32 are {errors}, above {TOLERANCE}")


def _contest(
    ours: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    peers: dict[str, Callable[..., Tensor]],
    inputs: Sequence[Tensor],
    backward: bool,
) -> Contest:
    """With `backward`, only the backward is timed. Each function maps `inputs` to an array like the first."""
    grad_y = torch.randn_like(inputs[0])

    def timed(function: Callable[..., Tensor], arrays: Sequence[Tensor] = inputs) -> Callable[[], Sequence[Tensor]]:
        if not backward:
            return lambda: [function(*arrays)]
        leaves = [array.detach().requires_grad_() for array in arrays]
        y = function(*leaves)
        return partial(torch.autograd.grad, y, leaves, grad_y.to(y.dtype), retain_graph=True)

    def check() -> None:
        _check(timed(ours)(), timed(formula, [array.float() for array in inputs])())

    peers = peers | {"torch.compile": torch.compile(formula, dynamic=False), "torch eager": formula}
    return Contest(
        ours=timed(ours),
        check=check,
        peers={name: timed(function) for name, function in peers.items()},
        bytes_moved=(1 + backward) * sum(array.nbytes for array in inputs) + grad_y.nbytes,
    )


def _convolution(batch: int, length: int, channels: int, backward: bool = False, document: int = 0) -> Contest:
    """With `document`, a new sequence starts after each so many tokens."""
    places = torch.arange(length, device="cuda")
    seq_idx = (places // document).int().repeat(batch, 1) if document else None

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        padded, total = functional.pad(x, (0, 0, WIDTH - 1, 0)), bias
        for k in range(WIDTH):
            term = weight[:, k] * padded[:, k : k + length]
            total = total + (term * (places % document >= WIDTH - 1 - k)[:, None] if document else term)
        return functional.silu(total)

    peers = {}
    if peer := installed("causal_conv1d", "causal_conv1d_fn"):
        peers["causal-conv1d"] = lambda x, weight, bias: peer(x.mT, weight, bias, seq_idx, activation="silu").mT
    inputs = (_sliced(batch, length, channels), _random(channels, WIDTH), _random(channels))
    return _contest(lambda *a: causal_conv1d(*a, silu=True, seq_idx=seq_idx)[0], formula, peers, inputs, backward)


def _norm(rows: int, channels: int, backward: bool = False, groups: int = 1) -> Contest:
    size = channels // groups

    def formula(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        gated = (x.float() * functional.silu(z.float())).view(rows, groups, size)
        return (functional.rms_norm(gated, (size,), eps=1e-5).view(rows, channels) * weight).to(x.dtype)

    peers = {}
    if peer := installed("mamba_ssm.ops.triton.layernorm_gated", "rmsnorm_fn"):
        peers["mamba_ssm"] = lambda x, z, weight: peer(x, weight, None, z, 1e-5, size, False)
    inputs = (_random(rows, channels), _sliced(rows, channels), _random(channels))
    return _contest(partial(gated_rms_norm, group_size=size), formula, peers, inputs, backward)


def _step(batch: int, channels: int) -> Contest:
    state, x = _random(batch, WIDTH - 1, channels), _sliced(batch, channels)
    weight, bias = _random(channels, WIDTH), _random(channels)

    def formula(state: Tensor) -> Tensor:
        window = torch.cat([state, x[:, None]], dim=1)
        state.copy_(window[:, 1:])
        return functional.silu((window * weight.T).sum(dim=1) + bias)

    def check() -> None:
        ours, exact = state.clone(), state.float()
        _check([causal_conv1d_step(ours, x, weight, bias, silu=True), ours], [formula(exact), exact])

    peers: dict[str, Callable[[], object]] = {"torch eager": partial(formula, state)}
    if peer := installed("causal_conv1d", "causal_conv1d_update"):
        peers["causal-conv1d"] = partial(peer, x, state.mT, weight, bias, "silu")
    ours = partial(causal_conv1d_step, state, x, weight, bias, silu=True)
    return Contest(ours=ours, check=check, peers=peers, bytes_moved=2 * (state.nbytes + x.nbytes) + weight.nbytes)


_LAYER, _ROWS = "bf16 [4, 4096, 5376], W 4", "bf16 [16384, 5120]"
_whole, _rows = partial(_convolution, 4, 4096, 5376), partial(_norm, 16384)

CASES = [
    Case("causal_conv1d", _LAYER, "headline", _whole, Bar("copy", 0.88, 0.95)),
    Case("causal_conv1d", f"backward, {_LAYER}", "headline", partial(_whole, True), Bar("copy", 0.72, 0.88)),
    Case("causal_conv1d", "bf16 [1, 128, 5376], W 4", "small", partial(_convolution, 1, 128, 5376)),
    Case("causal_conv1d", f"{_LAYER}, sequences of 333", "ragged", partial(_whole, False, 333)),
    Case("causal_conv1d", f"backward, {_LAYER}, sequences of 333", "ragged", partial(_whole, True, 333)),
    Case("causal_conv1d_step", "bf16 [128, 5376], W 4", "headline", partial(_step, 128, 5376)),
    Case("gated_rms_norm", _ROWS, "headline", partial(_rows, 5120), Bar("copy", 0.9, 0.96)),
    Case("gated_rms_norm", f"backward, {_ROWS}", "headline", partial(_rows, 5120, True), Bar("copy", 0.78, 0.9)),
    Case("gated_rms_norm", "bf16 [1, 5120]", "small", partial(_norm, 1, 5120)),
    Case("gated_rms_norm", "backward, bf16 [16384, 8192]", "extra", partial(_rows, 8192, True)),
    Case("gated_rms_norm", "backward, bf16 [16384, 8192], 8 groups", "extra", partial(_rows, 8192, True, 8)),
]
