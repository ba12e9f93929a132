"""The two small stages that turn entropies into masses."""

from typing import Any

import numpy as np

from opspec.operation import op
from opspec.ops.padding import optional_lengths, real_tokens
from opspec.spec.accuracy import Within
from opspec.spec.arguments import Argument, Scalar, Tensor
from opspec.spec.domains import Values
from opspec.spec.expr import Size, ceil_div
from opspec.spec.formats import f32, i64
from opspec.spec.kernels import Kernel
from opspec.spec.symbols import Dim

B = Dim("B", fuzz_max=4)
N = Dim("N", fuzz_max=600)
THREADS = 256


def _kernel(template: str, grid: Size) -> list[Kernel]:
    return [Kernel(f"token_merging/pipeline/{template}.cu.j2", grid=grid, block=THREADS, define={"THREADS": THREADS})]


PER_TOKEN = Tensor(f32, B, N)
_SALIENCY_INPUTS: dict[str, Argument] = {
    "entropy": Tensor(f32, B, N, values=Values(0)),
    "lengths": optional_lengths(B, up_to=N),
}
_MASS_INPUTS: dict[str, Argument] = {
    "saliency": Tensor(f32, B, N, values=Values(0, 1)),
    "selection": Tensor(f32, B, N, values=Values(0, 1)),
    "epsilon": Scalar(f32, min=0, values=Values(0, 1)),
    "lengths": optional_lengths(B, up_to=N),
    "num_clusters": Scalar(i64, optional=True, values=Values(1, 600)),
    "protect": Scalar(i64, optional=True, min=0, values=Values(0, 12)),
}


@op(
    inputs=_SALIENCY_INPUTS | {"grad_out": PER_TOKEN},
    outputs={"grad_entropy": PER_TOKEN},
    kernels=_kernel("saliency_backward", B),
    example={"B": 64, "N": 197},
)
def token_saliency_backward(entropy: Any, grad_out: Any, lengths: Any = None) -> Any:
    """Tokens that tie for the lowest or the highest entropy share its gradient equally."""
    return NotImplemented


@op(
    inputs=_SALIENCY_INPUTS,
    outputs={"out": PER_TOKEN},
    backward=token_saliency_backward,
    kernels=_kernel("saliency", B),
    compare=Within(atol=2.0**-21),
    example={"B": 64, "N": 197},
)
def token_saliency(entropy: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
    """Return `1 - (H - min H) / (max H - min H + 1e-8)` for each sequence's entropies `H`, and 0 for its padding."""
    real = real_tokens(lengths, entropy.shape)
    above = entropy.astype(np.float64) - entropy.min(axis=1, keepdims=True, initial=np.inf, where=real)
    return np.where(real, 1 - above / (above.max(axis=1, keepdims=True, initial=0, where=real) + 1e-8), 0)


@op(
    inputs=_MASS_INPUTS | {"grad_out": PER_TOKEN},
    outputs={"grad_saliency": PER_TOKEN, "grad_selection": PER_TOKEN},
    kernels=_kernel("mass_backward", ceil_div(B * N, THREADS)),
    example={"B": 64, "N": 197},
)
def token_mass_backward(
    saliency: Any,
    selection: Any,
    epsilon: float,
    grad_out: Any,
    lengths: Any = None,
    num_clusters: int | None = None,
    protect: int | None = None,
) -> Any:
    """A token whose mass is fixed at 1 passes no gradient on."""
    return NotImplemented


@op(
    inputs=_MASS_INPUTS,
    outputs={"out": PER_TOKEN},
    backward=token_mass_backward,
    kernels=_kernel("mass", ceil_div(B * N, THREADS)),
    compare=Within(rtol=2.0**-22),
    example={"B": 64, "N": 197},
)
def token_mass(
    saliency: np.ndarray,
    selection: np.ndarray,
    epsilon: float,
    lengths: np.ndarray | None = None,
    num_clusters: int | None = None,
    protect: int | None = None,
) -> np.ndarray:
    """Return `selection * saliency + (1 - selection) * epsilon`, or 1 for a token that the merge must keep exactly.

    Those are the first `protect` of each sequence, and all of a sequence that is shorter than `num_clusters`.
    """
    chosen = selection.astype(np.float64)
    short = real_tokens(lengths, saliency.shape).sum(axis=1, keepdims=True) < (num_clusters or 0)
    kept = short | (np.arange(saliency.shape[1]) < (protect or 0))
    return np.where(kept, 1, chosen * saliency + (1 - chosen) * float(epsilon))
