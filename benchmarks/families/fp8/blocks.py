"""Block FP8 quantisation, beside plain Triton and the same formula under torch.compile."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cases import Bar, Case, Contest
from benchmarks.peers import agrees_with, compiled, plain_triton
from opspec import Operation
from opspec.ops import block_dequant, fused_stack_quant, fused_stack_transpose_quant


def _blocks(x: torch.Tensor) -> torch.Tensor:
    x = functional.pad(x, (0, -x.shape[2] % 128, 0, -x.shape[1] % 128))
    return x.view(x.shape[0], x.shape[1] // 128, 128, x.shape[2] // 128, 128)


def _matrices(blocks: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return blocks.flatten(3).flatten(1, 2)[:, :rows, :columns]


def _torch_quant(xs: list[torch.Tensor] | torch.Tensor, transpose: bool) -> tuple[torch.Tensor, torch.Tensor]:
    x = (torch.stack(xs) if isinstance(xs, list) else xs).float()
    x = x.transpose(1, 2).contiguous() if transpose else x
    blocks = _blocks(x)
    amax = blocks.abs().amax((2, 4), keepdim=True)
    s = torch.where(amax == 0, 1, 448 / amax)
    q = _matrices((blocks * s).clamp(-448, 448), *x.shape[1:]).to(torch.float8_e4m3fn)
    return q.flatten(0, 1), (1 / s)[:, :, 0, :, 0].flatten(0, 1)


def _torch_dequant(q: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return _matrices(_blocks(q.float()) * scale[:, :, None, :, None], *q.shape[1:]).bfloat16()


def same_bits(ours: torch.Tensor, expected: np.ndarray) -> bool:
    return ours.contiguous().view(torch.uint8).cpu().numpy().tobytes() == expected.tobytes()


def _quant(op: Operation, count: int, rows: int, columns: int) -> Contest:
    """Up to eight matrices come as a list, but Triton always gets a stack. torch.compile builds long lists slowly."""
    stack = torch.randn(count, rows, columns, device="cuda", dtype=torch.bfloat16)
    xs = [matrix.clone() for matrix in stack] if count <= 8 else stack

    def check() -> None:
        for ours, expected in zip(op(xs), op.reference(xs[-1:]), strict=True):
            assert same_bits(ours[-len(expected) :], expected)

    transpose, same = op is fused_stack_transpose_quant, agrees_with(lambda: op(xs))
    peers = plain_triton("fp8.block_quant", same, stack, transpose) | compiled(_torch_quant, same, xs, transpose)
    return Contest(lambda: op(xs), check, peers, 3 * stack.numel())


def _dequant(count: int, rows: int, columns: int) -> Contest:
    q, scale = fused_stack_quant(
        torch.randn(count, rows, columns, device="cuda", dtype=torch.bfloat16), keep_stack=True
    )

    def check() -> None:
        assert same_bits(block_dequant(q, scale)[-1], block_dequant.reference(q[-1], scale[-1]))

    same = agrees_with(ours := partial(block_dequant, q, scale))
    peers = plain_triton("fp8.dequant", same, q, scale, 128) | compiled(_torch_dequant, same, q, scale)
    return Contest(ours, check, peers, 3 * q.numel())


_SIZES = {"headline": (8, 7168, 4096), "small": (1, 384, 384), "ragged": (8, 576, 1536), "large": (80, 7168, 4096)}
_OPS = {
    "fused_stack_quant": (partial(_quant, fused_stack_quant), "bf16", Bar("copy", 0.95, 0.99)),
    "fused_stack_transpose_quant": (partial(_quant, fused_stack_transpose_quant), "bf16", Bar("copy", 0.92, 0.98)),
    "block_dequant": (_dequant, "e4m3", None),
}
CASES = [
    Case(name, f"{n} × {dtype} [{m}, {k}]", kind, partial(prepare, n, m, k), bar if kind == "headline" else None)
    for name, (prepare, dtype, bar) in _OPS.items()
    for kind, (n, m, k) in _SIZES.items()
]
