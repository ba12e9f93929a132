"""selective_scan and the two decoding steps."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad, softplus

from benchmarks.cases import NAMES, Bar, Case, Contest
from opspec.ops import selective_scan, selective_step, ssd_step

# Relative errors against f64: rounding the result, plus a few f32 roundings.
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 3e-3, torch.float16: 4e-4}
WINDOW = 100
CHUNK, PIECE = 32, 2048  # the tokens in a chunk and in a call of the torch.compile scan


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _rates(count: int) -> torch.Tensor:
    return -1 - 15 * torch.rand(count, device="cuda")


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


def _require_small(error: float, dtype: torch.dtype) -> float:
    if not error <= TOLERANCE[dtype]:
        raise AssertionError(f"the relative error against f64 is {error:.3g}, above {TOLERANCE[dtype]}")
    return error


def _require_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    _require_small(_error(actual, expected), actual.dtype)


def _mamba_step() -> Any:
    try:
        return importlib.import_module("mamba_ssm.ops.triton.selective_state_update").selective_state_update
    except ImportError:
        return None


def channel_arguments(tokens: tuple[int, ...], channels: int, n: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Steps and rates as Mamba initialises them: a state remembers from a few tokens to a few hundred."""
    u, dt = _random(*tokens, channels, dtype=dtype), _random(*tokens, channels, dtype=dtype).sub_(4.5)
    B, C = _random(2, *tokens, n, dtype=dtype)
    return [u, dt, _rates(channels), B, C, _random(channels), _random(tokens[0], channels, n)]


def _torch_channel_step(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: torch.Tensor) -> Any:
    step = softplus(dt.to(state.dtype))
    state.copy_(torch.exp(step * A)[..., None] * state + (step * u)[..., None] * B[:, None])
    return ((state * C[:, None]).sum(-1) + D * u).to(u.dtype)


def _state_after(tokens: int, u: Any, dt: Any, A: Any, B: Any, state: torch.Tensor) -> Any:
    """The recurrence in closed form."""
    step = softplus(dt[:, :tokens])
    total = step.sum(1)
    weights = torch.exp((total[:, None] - step.cumsum(1)) * A) * step * u[:, :tokens]
    return torch.exp(total * A)[..., None] * state + weights.mT @ B[:, :tokens]


def scan_error(scan: Callable[..., Any], arguments: list[torch.Tensor]) -> float:
    """The worst error of some channels: in the final state, and in y at the start, in the middle and at the end."""
    u, dt, A, B, C, D, state = arguments
    length, channels = u.shape[1:]
    final = state.clone()
    y = scan(u, dt, A, B, C, D, final)
    if not (y.isfinite().all() and final.isfinite().all()):
        raise AssertionError("the result is not finite")
    some = torch.linspace(0, channels - 1, 24, device="cuda").long()
    u, dt, A, D = (array[..., some].double() for array in (u, dt, A, D))
    B, C, state = B.double(), C.double(), state[:, some].double()
    errors = [_error(final[:, some], _state_after(length, u, dt, A, B, state))]
    for first in {0, length // 2, max(0, length - WINDOW)}:
        h, window = _state_after(first, u, dt, A, B, state), range(first, min(first + WINDOW, length))
        expected = [_torch_channel_step(u[:, t], dt[:, t], A, B[:, t], C[:, t], D, h) for t in window]
        errors.append(_error(y[:, first : window.stop, some], torch.stack(expected, 1)))
    return max(errors)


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
        check=lambda: facts.update(error=_require_small(scan_error(selective_scan, arguments), dtype)),
        peers={"torch.compile": partial(_torch_scan, torch.compile(_torch_chunks, dynamic=False), *arguments)},
        bytes_moved=sum(array.nbytes for array in (*arguments, arguments[0], arguments[-1])),
        flops=6 * batch * length * channels * n,  # three operations for each state value, each priced as a multiply-add
        unit="f32",
        facts=facts,
    )


def channel_step_contest(batch: int, channels: int, n: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    arguments = u, dt, A, B, C, D, state = channel_arguments((batch,), channels, n, dtype)

    def check() -> None:
        exact = [array.double() for array in arguments]
        _require_close(selective_step(*arguments), _torch_channel_step(*exact))
        _require_close(state, exact[-1])

    peers = {"torch.compile": partial(torch.compile(_torch_channel_step, dynamic=False), *arguments)}
    if update := _mamba_step():
        rates, bias = A[:, None].expand(channels, n), torch.zeros_like(A)
        peers["mamba_ssm"] = partial(update, state, u, dt, rates, B, C, D, dt_bias=bias, dt_softplus=True)
    moved = sum(array.nbytes for array in (*arguments, u, state))
    return Contest(partial(selective_step, *arguments), check, peers, moved)


def _torch_head_step(state: torch.Tensor, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any) -> Any:
    B, C = (array.repeat_interleave(x.shape[1] // B.shape[1], 1)[:, :, None] for array in (B, C))
    step = softplus(dt + dt_bias)
    h = torch.exp(step * A)[..., None, None] * state + (step[..., None] * x)[..., None] * B
    state.copy_(h)
    return ((h * C).sum(-1) + D[:, None] * x).to(x.dtype)


def head_step_contest(batch: int, heads: int, p: int, n: int, groups: int, dtype: torch.dtype) -> Contest:
    state = _random(batch, heads, p, n, dtype=dtype)
    x, dt = _random(batch, heads, p, dtype=torch.bfloat16), _random(batch, heads, dtype=torch.bfloat16)
    B, C = _random(2, batch, groups, n, dtype=torch.bfloat16)
    A, D, bias = _rates(heads), _random(heads), _random(heads) - 4.5
    ours = partial(ssd_step, state, x, dt, A, B, C, D, dt_bias=bias, dt_softplus=True)

    def check() -> None:
        some = torch.linspace(0, batch - 1, 8, device="cuda").long()
        h, *token = (array[some].double() for array in (state, x, dt, B, C))
        expected = _torch_head_step(h, *token[:2], A.double(), *token[2:], D.double(), bias.double())
        _require_close(ours()[some], expected)
        _require_close(state[some], h)

    compiled = torch.compile(_torch_head_step, dynamic=False)
    peers = {"torch.compile": partial(compiled, state, x, dt, A, B, C, D, bias)}
    if update := _mamba_step():
        # Views with a stride of 0 select its path for one decay per head.
        steps, rates = dt[..., None].expand_as(x), A[:, None, None].expand(heads, p, n)
        skips, biases = D[:, None].expand(heads, p), bias[:, None].expand(heads, p)
        peers["mamba_ssm"] = partial(update, state, x, steps, rates, B, C, skips, dt_bias=biases, dt_softplus=True)
    return Contest(ours, check, peers, sum(array.nbytes for array in (state, state, x, x, dt, B, C)))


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
