"""selective_scan and the two decoding steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad, softplus

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.peers import Peer, Timed, agrees_with, compiled, imported, plain_triton, require_close, vllm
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


def _mamba_step(*arguments: Any, **options: Any) -> Timed:
    update = imported("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
    return partial(update, *arguments, dt_softplus=True, **options)


def _repeated(step: partial) -> tuple[torch.Tensor, ...]:
    """`ssd_step`'s arguments and dt_bias. mamba_ssm and vLLM know one decay for each head by these strides of 0."""
    (state, x, dt, A, B, C, D), bias = step.args, step.keywords["dt_bias"]
    skips, biases = (array[:, None].expand(x.shape[1:]) for array in (D, bias))
    return state, x, dt[..., None].expand_as(x), A[:, None, None].expand(state.shape[1:]), B, C, skips, biases


def _vllm_step(*arguments: torch.Tensor, module: str = "mamba_ssm", **options: Any) -> Timed:
    update = vllm(module, "selective_state_update" if module == "mamba_ssm" else module)
    out = torch.empty_like(arguments[1])

    def step() -> torch.Tensor:
        update(*arguments, dt_softplus=True, out=out, **options)
        return out

    return step


def as_vllm(step: partial, **options: Any) -> Timed:
    """The same call as this one of `ssd_step`."""
    return _vllm_step(*_repeated(step), **options)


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


def _mamba_scan(arguments: list[torch.Tensor]) -> Peer:
    """Mamba-1's CUDA kernel, which has to be built. It gets tokens along the last axis, and starts from zeros."""
    u, dt, A, B, C, D, state = arguments

    def start() -> Timed:
        scan = imported("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn")
        x, steps, b, c = (array.mT.contiguous() for array in (u, dt, B, C))
        rates = A[:, None].repeat(1, state.shape[2])
        return partial(scan, x, steps, rates, b, c, D, delta_softplus=True, return_last_state=True)

    def check(theirs: Timed) -> None:
        (y, last), final = theirs(), torch.zeros_like(state)
        require_close([y.mT, last], [selective_scan(u, dt, A, B, C, D, final), final])

    return Peer(start, check)


def scan_contest(batch: int, length: int, channels: int, n: int, dtype: torch.dtype = torch.float32) -> Contest:
    arguments = channel_arguments((batch, length), channels, n, dtype)
    same, facts = agrees_with(ours := partial(selective_scan, *arguments), arguments[-1]), dict[str, float]()
    chunks = torch.compile(_torch_chunks, dynamic=False)
    others = {
        "mamba_ssm": _mamba_scan(arguments),
        "torch.compile": Peer(lambda: partial(_torch_scan, chunks, *arguments), same),
    }
    return Contest(
        ours=ours,
        check=lambda: facts.update(error=require_small(scan_error(selective_scan, arguments), dtype)),
        peers=plain_triton("mamba_steps.selective_scan", same, *arguments) | others,
        bytes_moved=sum(array.nbytes for array in (*arguments, arguments[0], arguments[-1])),
        # Two multiply-adds for each state value, as three tf32 matmuls (two for 16-bit B and C), at half the rate.
        flops=4 * batch * length * channels * n * (3 if dtype == torch.float32 else 2) * 2,
        facts=facts,
    )


def channel_step_contest(batch: int, channels: int, n: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    arguments = u, dt, A, B, C, D, state = channel_arguments((batch,), channels, n, dtype)
    same = agrees_with(ours := partial(selective_step, *arguments), state)
    theirs, bias = (state, u, dt, A[:, None].expand(channels, n), B, C, D), torch.zeros_like(A)
    peers = plain_triton("mamba_steps.selective_step", same, *arguments) | compiled(
        torch_channel_step, same, *arguments
    )
    peers["mamba_ssm"] = Peer(partial(_mamba_step, *theirs, dt_bias=bias), same)
    peers["vLLM"] = Peer(partial(_vllm_step, *theirs, bias), same)
    moved = sum(array.nbytes for array in (*arguments, u, state))
    return Contest(ours, partial(check_channel_step, arguments), peers, moved)


def head_step_contest(batch: int, heads: int, p: int, n: int, groups: int, dtype: torch.dtype) -> Contest:
    ours = head_step(batch, heads, p, n, groups, dtype)
    arguments = state, x, dt, _, B, C, _, _ = *ours.args, ours.keywords["dt_bias"]
    same, (*repeated, biases) = agrees_with(ours, state), _repeated(ours)
    peers = plain_triton("mamba_steps.ssd_step", same, *arguments) | compiled(torch_head_step, same, *arguments)
    peers["mamba_ssm"] = Peer(partial(_mamba_step, *repeated, dt_bias=biases), same)
    peers["vLLM"] = Peer(partial(as_vllm, ours), same)
    moved = sum(array.nbytes for array in (state, state, x, x, dt, B, C))
    return Contest(ours, partial(check_head_step, ours), peers, moved)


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
    _scan("headline", 4, 4096, 2048, 64, bar=Bar("copy", 0.29, 0.58)),  # on an H100, 40% and 80% of the f32 peak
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
