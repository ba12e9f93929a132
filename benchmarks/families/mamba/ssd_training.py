"""ssd_scan's forward and backward together, through torch's autograd."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.families.mamba.ssd import CHUNK, FALCON, HEADLINE, LAYER, PORTABLE, PROMPTS, judge_peer, matmul_cost
from benchmarks.peers import Peer, Timed, imported, replayed
from benchmarks.timing import peak_memory
from opspec.ops import ssd_scan
from opspec.ops.mamba.ssd_backward import ssd_scan_backward
from tests.ops.mamba.ssd_oracle import GRADIENT_TOLERANCE, arguments, exact_gradients, gradient_errors, gradients


class _Portable(torch.autograd.Function):
    """Both passes on `mma.sync`. Pinning the forward's variant would leave the backward to choose its own."""

    @staticmethod
    def forward(context: Any, *inputs: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*inputs)
        return ssd_scan.specialize(variant="mma")(*inputs[:6], dt_bias=inputs[6], dt_softplus=True)[0]

    @staticmethod
    def backward(context: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, ...]:
        *inputs, bias = context.saved_tensors
        backward = ssd_scan_backward.specialize(variant="mma")
        *first, grad_D, _, grad_bias, _ = backward(grad_y, *inputs, dt_bias=bias, dt_softplus=True)
        return *first, grad_D.sum(1), grad_bias


def _portable_scan(**a: Any) -> list[torch.Tensor]:
    return [_Portable.apply(*(a[name] for name in ("x", "dt", "A", "B", "C", "D", "dt_bias")))]


def mamba_scan(a: dict[str, Any]) -> Callable[..., Any]:
    """Its backward knows packed sequences only by seq_idx."""
    scan = imported("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    marks = None if a["cu_seqlens"] is None else torch.repeat_interleave(a["cu_seqlens"].diff()).int()[None]
    fixed = {"chunk_size": CHUNK, "seq_idx": marks, "return_final_states": True}
    return lambda cu_seqlens, initial_state=None, **others: scan(**others, initial_states=initial_state, **fixed)


@functools.cache
def tuning(p: int, n: int, dtype: torch.dtype) -> tuple[Timed]:
    def tune() -> None:
        a = arguments(4, 4096, LAYER // p, p, n, dtype=dtype)
        gradients(mamba_scan(a), a, torch.randn_like(a["x"]))

    return (tune,)


def _contest(*sizes: int, portable: bool = False, **options: Any) -> Contest:
    a = arguments(*sizes, **options)
    x, facts = a["x"], dict[str, float]()
    grad_y = torch.randn_like(x)
    ours = partial(gradients, _portable_scan if portable else ssd_scan, a, grad_y)
    expected = functools.cache(partial(exact_gradients, a, grad_y))

    def check() -> None:
        found = gradient_errors(ours(), expected())
        facts["error"] = max(found.values())
        if not all(error <= GRADIENT_TOLERANCE[x.dtype] for error in found.values()):
            raise AssertionError(f"the gradients' errors against f64 are {found}, above {GRADIENT_TOLERANCE[x.dtype]}")

    def check_peer(theirs: Timed) -> None:
        judge_peer("mamba_ssm", *(gradient_errors(run(), expected()) for run in (theirs, ours)), facts)
        facts["mamba_ssm's memory"] = peak_memory(partial(gradients, mamba_scan(a), a, grad_y))

    inputs = sum(array.nbytes for array in a.values() if isinstance(array, torch.Tensor))
    return Contest(
        ours=ours,
        check=check,
        peers={"mamba_ssm": Peer(lambda: replayed(partial(gradients, mamba_scan(a), a, grad_y)), check_peer)},
        bytes_moved=3 * inputs + 2 * x.nbytes,  # each pass reads the inputs; then their gradients, y and its gradient
        flops=14 * x.numel() * a["B"].shape[3] * matmul_cost(x.dtype),
        facts=facts,
    )


def _case(label: str, kind: Any, *sizes: int, bar: Bar | None = None, **options: Any) -> Case:
    dtype, prepare = options.get("dtype", torch.bfloat16), partial(_contest, *sizes, **options)
    label = f"forward and backward, {NAMES[dtype]}, {label}"
    return Case("ssd_scan", label, kind, prepare, bar, tuning=tuning(*sizes[3:5] or (64, 128), dtype))


CASES = [
    _case(HEADLINE, "headline", 4, 4096, bar=Bar("mamba_ssm", 2.5, 4)),
    _case("batch 1, L 16384, H 80", "headline", 1, 16384, bar=Bar("mamba_ssm", 2, 3.5)),
    _case(
        "batch 4, L 4096, H 128, G 8 (Nemotron-H 8B)", "extra", 4, 4096, 128, 64, 128, 8, bar=Bar("mamba_ssm", 2, 3.5)
    ),
    _case(FALCON, "extra", 4, 4096, 24, 128, 256),
    _case(f"{HEADLINE}, gated by `z`", "extra", 4, 4096, gated=True),
    _case("batch 1, L 512, H 80", "small", 1, 512),
    _case("10 packed sequences of 1 to 3001, H 80", "ragged", 1, sum(PROMPTS), lengths=PROMPTS),
    _case("batch 10, L 16384, H 80", "large", 10, 16384),
    _case(HEADLINE, "headline", 4, 4096, dtype=torch.float32),
    _case(f"{HEADLINE}, {PORTABLE}", "headline", 4, 4096, portable=True),
    _case(f"{FALCON}, {PORTABLE}", "headline", 4, 4096, 24, 128, 256, portable=True),
]
