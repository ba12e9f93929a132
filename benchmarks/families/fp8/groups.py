"""FP8 activations, beside plain Triton and the same formula under torch.compile."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cases import Bar, Case, Contest
from benchmarks.families.fp8.blocks import same_bits
from benchmarks.peers import agrees_with, compiled, plain_triton
from opspec.ops import group_dequant, group_quant, swiglu_quant

CHECKED_ROWS = 64


def _groups(x: torch.Tensor) -> torch.Tensor:
    return functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))


def _torch_quant(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = _groups(x)
    amax = groups.abs().amax(2, keepdim=True)
    s = torch.where(amax == 0, 1, 448 / amax)
    return (groups * s).clamp(-448, 448).flatten(1)[:, : x.shape[1]].to(torch.float8_e4m3fn), 1 / s[..., 0]


def _torch_swiglu_quant(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = x.float().chunk(2, 1)
    return _torch_quant(functional.silu(gate) * up)


def _torch_dequant(q: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (_groups(q) * scale[..., None]).flatten(1)[:, : q.shape[1]].bfloat16()


def _activations(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)


def _quant(rows: int, columns: int, **options: bool) -> Contest:
    x = _activations(rows, columns)
    same = agrees_with(ours := partial(group_quant, x, **options))
    peers = plain_triton("fp8.group_quant", same, x, swiglu=False, **options) | compiled(_torch_quant, same, x)

    def check() -> None:
        for found, expected in zip(ours(), group_quant.reference(x[-CHECKED_ROWS:]), strict=True):
            assert same_bits(found[-CHECKED_ROWS:], expected)

    return Contest(ours, check, peers, x.nbytes + sum(out.nbytes for out in ours()))


def _swiglu(rows: int, columns: int, **options: bool) -> Contest:
    x = _activations(rows, 2 * columns)
    same = agrees_with(ours := partial(swiglu_quant, x, **options))
    peers = plain_triton("fp8.group_quant", same, x, swiglu=True, **options) | compiled(_torch_swiglu_quant, same, x)

    def check() -> None:
        q, scale = (found[-CHECKED_ROWS:].float().cpu().numpy() for found in ours())
        expected_q, expected_scale = swiglu_quant.reference(x[-CHECKED_ROWS:])
        np.testing.assert_allclose(scale, expected_scale, rtol=2e-6)
        np.testing.assert_allclose(q, expected_q.astype("f4"), rtol=2**-3, atol=2**-9)  # a near tie may turn
        assert np.mean(q != expected_q.astype("f4")) < 1e-3

    return Contest(ours, check, peers, x.nbytes + sum(out.nbytes for out in ours()))


def _dequant(rows: int, columns: int) -> Contest:
    q, scale = group_quant(_activations(rows, columns))
    same = agrees_with(ours := partial(group_dequant, q, scale))
    peers = plain_triton("fp8.dequant", same, q, scale, 1) | compiled(_torch_dequant, same, q, scale)

    def check() -> None:
        expected = group_dequant.reference(q[-CHECKED_ROWS:], scale[-CHECKED_ROWS:])
        assert same_bits(ours()[-CHECKED_ROWS:], expected)

    return Contest(ours, check, peers, 3 * q.nbytes + scale.nbytes)


_SIZES = {"headline": (16384, 7168), "small": (16, 7168), "ragged": (4099, 2880), "large": (163_840, 7168)}
_OPS = {  # how to prepare it, its input's dtype, that input's columns for each of the result's, and the bar
    "group_quant": (_quant, "bf16", 1, Bar("copy", 0.96, 0.99)),
    "swiglu_quant": (_swiglu, "bf16", 2, Bar("copy", 0.97, 0.99)),
    "group_dequant": (_dequant, "e4m3", 1, None),
}
CASES = [
    Case(name, f"{dtype} [{m}, {halves * k}]", kind, partial(prepare, m, k), bar if kind == "headline" else None)
    for name, (prepare, dtype, halves, bar) in _OPS.items()
    for kind, (m, k) in _SIZES.items()
]
CASES += [
    Case(name, f"bf16 [16384, {k}], scales by column", "extra", partial(prepare, 16384, 7168, column_major_scales=True))
    for name, prepare, k in (("group_quant", _quant, 7168), ("swiglu_quant", _swiglu, 14336))
]
