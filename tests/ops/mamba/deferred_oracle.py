"""Full-size inputs for `ssd_deferred_step`, and a check against f64, with torch on a GPU."""

from functools import partial

import torch

from opspec.ops import ssd_deferred_step, ssd_flush
from tests.ops.mamba.selective_oracle import require_small, torch_head_step

CAPACITY = 16


def deferred(plain: partial, capacity: int = CAPACITY) -> partial:
    """The call of `ssd_deferred_step` that stands for this one of `ssd_step`, on a copy of its state."""
    state, x, dt, A, B, C, D = plain.args
    slots, heads, p, n = state.shape
    caches = (
        x.new_full((slots, heads, capacity, p), torch.nan),
        x.new_full((slots, heads, capacity), torch.nan, dtype=torch.float32),
        B.new_full((slots, B.shape[1], capacity, n), torch.nan),
        x.new_zeros((slots, 2), dtype=torch.int32),
    )
    return partial(ssd_deferred_step, state.clone(), *caches, x, dt, A, B, C, D, **plain.keywords)


def check_deferred(step: partial, steps: int = CAPACITY + 3) -> None:
    """Take new tokens through a fold, then flush, and compare some sequences with the recurrence."""
    state, *caches, x, dt, A, B, C, D = step.args
    ssd_flush(state, *caches, A)
    some = torch.linspace(0, len(x) - 1, 8, device=x.device).long()
    h, bias = state[some].double(), step.keywords["dt_bias"].double()
    for _ in range(steps):
        x_now, dt_now, B_now, C_now = (array.normal_()[some].double() for array in (x, dt, B, C))
        expected = torch_head_step(h, x_now, dt_now, A.double(), B_now, C_now, D.double(), bias)
        require_small(float((step()[some] - expected).norm() / expected.norm()), x.dtype)
    ssd_flush(state, *caches, A)
    require_small(float((state[some] - h).norm() / h.norm()), state.dtype)


def check_drafts(step: partial, steps: int = 7) -> None:
    """Follow the last sequence of a call with `cu_seqlens` and `accepted`, from an empty cache through a fold."""
    state, *caches, x, dt, A, B, C, D = step.args
    ssd_flush(state, *caches, A)
    start, accepted = int(step.keywords["cu_seqlens"][-2]), int(step.keywords["accepted"][-1])
    h, bias = state[-1:].double(), step.keywords["dt_bias"].double()
    for _ in range(steps):
        y, drafted = step(), h.clone()
        for row in range(start, len(x)):
            x_now, dt_now, B_now, C_now = (array[row, None].double() for array in (x, dt, B, C))
            expected = torch_head_step(drafted, x_now, dt_now, A.double(), B_now, C_now, D.double(), bias)
            require_small(float((y[row] - expected).norm() / expected.norm()), x.dtype)
            if row - start < accepted:
                h.copy_(drafted)
