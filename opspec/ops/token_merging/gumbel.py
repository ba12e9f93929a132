"""Gumbel noise on logits, and its softmax: a differentiable draw of one token."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.ops.philox import philox_uniform
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Argument, Scalar, Seed, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div, where
from opspec.spec.formats import bf16, f16, f32, u64
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import SM_COUNT, Dim, DType, Param, aligned

B = Dim("B", fuzz_max=4)
N = Dim("N", edges=(32, 256, 2048), fuzz_max=4200)
T = DType("T", f32, f16, bf16)
BLOCK_DIM = Param("BLOCK_DIM", (128, 256, 512), default=256)
PIECE = 2048
PIECES = ceil_div(N, PIECE)

_INPUTS: dict[str, Argument] = {
    "saliency": Tensor(T, B, N),
    "temperature": Scalar(f32, above=0, values=Values(0.01, 100)),
    "seed": Seed(),
    "offset": Scalar(u64),
}


def _noisy(saliency: np.ndarray, temperature: float, seed: int | None, offset: int) -> np.ndarray:
    assert seed is not None
    uniform = philox_uniform(saliency.shape, seed, offset).astype(np.float64)
    return (saliency.astype(np.float64) - np.log(-np.log(uniform))) / float(temperature)


def _logit_error(expected: np.ndarray, temperature: float, **_: Any) -> np.ndarray:
    """The noise, which is below 17, is good to a few f32 steps at that size; so are the sum and the quotient."""
    return 2.0**-22 * (np.abs(expected) + 17 / float(temperature))


def _probability_error(expected: np.ndarray, saliency: np.ndarray, temperature: float, **_: Any) -> np.ndarray:
    """A logit's error moves its own exponential, and the sum of them all."""
    sizes = np.nan_to_num(np.abs(saliency.astype(np.float64)), posinf=0)
    moved = 2.0**-21 * (sizes.max(axis=1, keepdims=True, initial=0) + 17) / float(temperature)
    return expected * (np.expm1(np.minimum(moved, 80)) + 1e-5) + 2.0**-126


@op(
    inputs={"grad_out": Tensor(T, B, N), "temperature": _INPUTS["temperature"]},
    outputs={"grad_saliency": Tensor(T, B, N)},
    kernels=[
        Kernel(
            "token_merging/gumbel/gumbel_logits_backward.cu.j2",
            grid=ceil_div(B * N, 4 * 256),
            block=256,
            define={"ITEMS": 4, "THREADS": 256},
        )
    ],
    example={"B": 32, "N": 4096},
)
def gumbel_logits_backward(grad_out: Any, temperature: float) -> Any:
    """The noise is a constant, so it need not be drawn again."""
    return NotImplemented


@op(
    inputs=_INPUTS,
    outputs={"out": Tensor(T, B, N)},
    backward=gumbel_logits_backward,
    kernels=[
        Kernel(
            "token_merging/gumbel/gumbel_logits.cu.j2",
            grid=ceil_div(B * N, 4 * BLOCK_DIM),
            block=BLOCK_DIM,
            define={"ITEMS": 4},
        )
    ],
    compare=Within(bound=_logit_error),
    example={"B": 32, "N": 4096},
)
def gumbel_logits(saliency: np.ndarray, temperature: float, *, seed: int | None = None, offset: int = 0) -> np.ndarray:
    """Return `(saliency + g) / temperature`, where `g = -ln(-ln u)` and `u` is drawn from `seed` and `offset`."""
    return _noisy(saliency, temperature, seed, offset)


def _backward_rows(name: str, threads: int, width: int, longest: int | None) -> Variant:
    """Rows of up to `longest` elements stay in registers."""
    kernel = Kernel("token_merging/gumbel/gumbel_softmax_backward.cu.j2", grid=B, block=threads)
    when: Size = True if longest is None else longest >= N
    if width > 1:
        when = (N % width == 0) & aligned("out", 16) & aligned("grad_out", 16) & aligned("grad_saliency", 16) & when
    kept = 4 if longest is None else longest // (threads * width)
    return Variant(
        name, [kernel], when=when, define={"THREADS": threads, "WIDTH": width, "KEPT": kept, "LONG": longest is None}
    )


@op(
    inputs={
        "out": Tensor(T, B, N),
        "grad_out": Tensor(T, B, N),
        "temperature": _INPUTS["temperature"],
        "lengths": optional_lengths(B, up_to=N),
    },
    outputs={"grad_saliency": Tensor(T, B, N)},
    variants=[
        _backward_rows("short", 128, 1, 512),
        _backward_rows("medium", 512, 4, 4096),
        _backward_rows("long", 1024, 4, None),
        _backward_rows("portable", 1024, 1, None),
    ],
    example={"B": 32, "N": 4096},
)
def gumbel_softmax_backward(out: Any, grad_out: Any, temperature: float, lengths: Any = None) -> Any:
    """The softmax's gradient follows from its result, so the noise need not be drawn again."""
    return NotImplemented


def _whole_rows(name: str, threads: int, prefer: Size) -> Variant:
    kernel = Kernel("token_merging/gumbel/gumbel_softmax.cu.j2", grid=B, block=threads, shared=4 * N)
    return Variant(name, [kernel], when=N <= 8192, prefer=prefer, define={"THREADS": threads})


@op(
    inputs=_INPUTS | {"lengths": optional_lengths(B, up_to=N)},
    outputs={"out": Tensor(T, B, N)},
    backward=gumbel_softmax_backward,
    variants=[
        _whole_rows("warp_rows", 32, (N <= 32) | ((N <= 1024) & (B >= 16 * SM_COUNT))),
        _whole_rows("block_rows", 256, (N <= 512) | (B >= 2 * SM_COUNT)),
        _whole_rows("wide_rows", 1024, True),
        Variant(
            "portable",
            [
                Kernel(f"token_merging/gumbel/gumbel_{step}.cu.j2", grid=B * PIECES, block=256)
                for step in ("pieces", "normalise")
            ],
            scratch={"unrounded": Tensor(f32, where(T.among(f32), 0, B), N), "summaries": Tensor(f32, B, PIECES, 2)},
            define={"THREADS": 256, "PIECE": PIECE, "PIECES": PIECES},
        ),
    ],
    compare=Within(bound=_probability_error),
    example={"B": 32, "N": 4096},
)
def gumbel_softmax(
    saliency: np.ndarray,
    temperature: float,
    *,
    seed: int | None = None,
    offset: int = 0,
    lengths: np.ndarray | None = None,
) -> np.ndarray:
    """Return the softmax over each row of `gumbel_logits`, which is not rounded to the dtype in between.

    `lengths` says how many leading tokens of each row are real; the others get 0. Draws go by place in the array,
    padding included.
    """
    real = real_tokens(lengths, saliency.shape)
    logits = np.where(real, _noisy(saliency, temperature, seed, offset), -np.inf)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True, initial=-np.inf))
    return np.where(real, weights / weights.sum(axis=1, keepdims=True), 0)
