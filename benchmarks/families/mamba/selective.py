"""selective_scan and the two decoding steps."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad, softplus

from benchmarks.cases import NAMES, Bar, Case, Contest
from opspec.ops import selective_scan, selective_step
from tests.ops.mamba.selective_oracle import (
    channel_arguments,
    check_channel_step,
    check_head_step,
    head_step,
    require_small,
    scan_error,
    torch_channel_step,
    torch_head_step,
)

CHUNK, PIECE = 32, 2048  # the tokens in a chunk and in a call of the torch.compile scan


def _mamba_step() -> Any:
    try:
        return importlib.import_module("mamba_ssm.ops.triton.selective_state_update").selective_state_update
    except ImportError:
        return None


def _torch_chunks(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: torch.Tensor) -> Any:
    """The paper's chunked form, for a whole number of chunks."""
    step, x, B, C = (array.float().unflatten(1, (-1, CHUNK)) for array in (softplus(dt.float()), u, B, C))
    exponent, drive = (step * A).cumsum(2), step * x

    def decays(exponents: torch.Tensor) -> torch.Tensor:
        order = torch.arange(exponents.shape[-2], device=u.device)
        between = torch.exp(exponents.unsqueeze(-2) - exponents.unsqueeze(-3))
        return torch.where((order[:, None] >= order)[..., None], between, 0)

    local = ((C @ B.mT)[..., None] * decays(exponent) * drive[:, :, None]).sum(3)
    added = torch.cat([state[:, None], (torch.exp(exponent[:, :, -1:] - exponent) * drive).mT @ B], 1)
    states = torch.einsum("bijc,bjcn->bicn", decays(pad(exponent[:, :, -1].cumsum(1), (0, 0, 1, 0))), added)
    state.copy_(states[:, -1])
    return (local + torch.exp(exponent) * (C @ states[:, :-1].mT) + D * x).flatten(1, 2).to(u.dtype)


def _torch_scan(chunks: Callable[..., Any], u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: Any) -> Any:
    length = u.shape[1]
    if extra := -length % CHUNK:
        u, B, C = (pad(array, (0, 0, 0, extra)) for array in (u, B, C))
        dt = pad(dt, (0, 0, 0, extra), value=-torch.inf)
    pieces = zip(*(array.split(PIECE, 1) for array in (u, dt, B, C)), strict=True)
    return torch.cat([chunks(u, dt, A, B, C, D, state) for u, dt, B, C in pieces], 1)[:, :length]


def scan_contest(batch: int, length: int, channels: int, n: int, dtype: torch.dtype = torch.float32) -> Contest:
    arguments = channel_arguments((batch, length), channels, n, dtype)
    facts: dict[str, float] = {}
    return Contest(
        ours=partial(selective_scan, *arguments),
        check=lambda: facts.update(error=require_small(scan_error(selective_scan, arguments), dtype)),
        peers={"torch.compile": partial(_torch_scan, torch.compile(_torch_chunks, dynamic=False), *arguments)},
        bytes_moved=sum(array.nbytes for array in (*arguments, arguments[0], arguments[-1])),
        flops=6 * batch * length * channels * n,  # three operations for each state value, each priced as a multiply-add
        unit="f32",
        facts=facts,
    )


def channel_step_contest(batch: int, channels: int, n: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    arguments = u, dt, A, B, C, D, state = channel_arguments((batch,), channels, n, dtype)

    peers = {"torch.compile": partial(torch.compile(torch_channel_step, dynamic=False), *arguments)}
    if update := _mamba_step():
        rates, bias = A[:, None].expand(channels, n), torch.zeros_like(A)
        peers["mamba_ssm"] = partial(update, state, u, dt, rates, B, C, D, dt_bias=bias, dt_softplus=True)
    moved = sum(array.nbytes for array in (*arguments, u, state))
    return Contest(partial(selective_step, *arguments), partial(check_channel_step, arguments), peers, moved)


def head_step_contest(batch: int, heads: int, p: int, n: int, groups: int, dtype: torch.dtype) -> Contest:
    ours = head_step(batch, heads, p, n, groups, dtype)
    (state, x, dt, A, B, C, D), bias = ours.args, ours.keywords["dt_bias"]
    compiled = torch.compile(torch_head_step, dynamic=False)
    peers = {"torch.compile": partial(compiled, state, x, dt, A, B, C, D, bias)}
    if update := _mamba_step():
        # Views with a stride of 0 select its path for one decay per head.
        steps, rates = dt[..., None].expand_as(x), A[:, None, None].expand(heads, p, n)
        skips, biases = D[:, None].expand(heads, p), bias[:, None].expand(heads, p)
        peers["mamba_ssm"] = partial(update, state, x, steps, rates, B, C, skips, dt_bias=biases, dt_softplus=True)
    return Contest(
        ours, partial(check_head_step, ours), peers, sum(array.nbytes for array in (state, state, x, x, dt, B, C))
    )


def _scan(
    kind: Any,
    batch: int,
    length: int,
    channels: int,
    n: int,
    dtype: torch.dtype = torch.float32,
    bar: Bar | None = None,
) -> Case:
    prepare = partial(scan_contest, batch, length, channels, n, dtype)
    return Case("selective_scan", f"{NAMES[dtype]} [{batch}, {length}, {channels}], N {n}", kind, prepare, bar)


def _channel_step(kind: Any, batch: int, channels: int, n: int) -> Case:
    label = f"bf16 [{batch}, {channels}], N {n}"
    return Case("selective_step", label, kind, partial(channel_step_contest, batch, channels, n))


def _head_step(
    kind: Any, shape: tuple[int, int, int, int], groups: int, dtype: torch.dtype, bar: Bar | None = None
) -> Case:
    label = f"{NAMES[dtype]} state {list(shape)}, G {groups}"
    return Case("ssd_step", label, kind, partial(head_step_contest, *shape, groups, dtype), bar)


CASES = [
    _scan("headline", 4, 4096, 2048, 64, bar=Bar("peak", 0.40, 0.80)),
    _scan("extra", 1, 65536, 256, 64),
    _scan("small", 1, 512, 1536, 16, torch.bfloat16),
    _scan("ragged", 8, 197, 576, 16),
    _scan("large", 10, 16384, 2048, 64),
    _channel_step("headline", 128, 5120, 64),
    _channel_step("small", 1, 1536, 16),
    _channel_step("ragged", 197, 576, 16),
    _channel_step("large", 1280, 5120, 64),
    _head_step("headline", (128, 80, 64, 128), 1, torch.float32, Bar("copy", 0.90, 0.97)),
    _head_step("headline", (128, 80, 64, 128), 1, torch.bfloat16, Bar("copy", 0.85, 0.95)),
    _head_step("small", (1, 24, 64, 128), 1, torch.float32),
    _head_step("ragged", (37, 128, 80, 128), 8, torch.bfloat16),
    _head_step("large", (1280, 80, 64, 128), 1, torch.float32),
]
