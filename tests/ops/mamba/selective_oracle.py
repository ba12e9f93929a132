"""Full-size inputs for `selective_scan` and both steps, and checks against f64, with torch on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import softplus

from opspec.ops import selective_step, ssd_step

# Relative errors against f64: rounding the result, plus a few f32 roundings.
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 3e-3, torch.float16: 4e-4}
WINDOW = 100


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _rates(count: int) -> torch.Tensor:
    return -1 - 15 * torch.rand(count, device="cuda")


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


def require_small(error: float, dtype: torch.dtype) -> float:
    if not error <= TOLERANCE[dtype]:
        raise AssertionError(f"the relative error against f64 is {error:.3g}, above {TOLERANCE[dtype]}")
    return error


def _require_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    require_small(_error(actual, expected), actual.dtype)


def channel_arguments(tokens: tuple[int, ...], channels: int, n: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Steps and rates as Mamba initialises them: a state remembers from a few tokens to a few hundred."""
    u, dt = _random(*tokens, channels, dtype=dtype), _random(*tokens, channels, dtype=dtype).sub_(4.5)
    B, C = _random(2, *tokens, n, dtype=dtype)
    return [u, dt, _rates(channels), B, C, _random(channels), _random(tokens[0], channels, n)]


def torch_channel_step(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: torch.Tensor) -> Any:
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
        expected = [torch_channel_step(u[:, t], dt[:, t], A, B[:, t], C[:, t], D, h) for t in window]
        errors.append(_error(y[:, first : window.stop, some], torch.stack(expected, 1)))
    return max(errors)


def torch_head_step(state: torch.Tensor, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any) -> Any:
    B, C = (array.repeat_interleave(x.shape[1] // B.shape[1], 1)[:, :, None] for array in (B, C))
    step = softplus(dt + dt_bias)
    h = torch.exp(step * A)[..., None, None] * state + (step[..., None] * x)[..., None] * B
    state.copy_(h)
    return ((h * C).sum(-1) + D[:, None] * x).to(x.dtype)


def check_channel_step(arguments: list[torch.Tensor]) -> None:
    exact = [array.double() for array in arguments]
    _require_close(selective_step(*arguments), torch_channel_step(*exact))
    _require_close(arguments[-1], exact[-1])


def head_step(batch: int, heads: int, p: int, n: int, groups: int, dtype: torch.dtype) -> partial:
    """A call of `ssd_step`, with a state of this dtype."""
    state = _random(batch, heads, p, n, dtype=dtype)
    x, dt = _random(batch, heads, p, dtype=torch.bfloat16), _random(batch, heads, dtype=torch.bfloat16)
    B, C = _random(2, batch, groups, n, dtype=torch.bfloat16)
    A, D, bias = _rates(heads), _random(heads), _random(heads) - 4.5
    return partial(ssd_step, state, x, dt, A, B, C, D, dt_bias=bias, dt_softplus=True)


def check_head_step(step: partial) -> None:
    state, x, dt, A, B, C, D = step.args
    some = torch.linspace(0, len(x) - 1, 8, device="cuda").long()
    h, *token = (array[some].double() for array in (state, x, dt, B, C))
    expected = torch_head_step(h, *token[:2], A.double(), *token[2:], D.double(), step.keywords["dt_bias"].double())
    _require_close(step()[some], expected)
    _require_close(state[some], h)
