"""Other implementations of an op: how one is started, and how its result is checked."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

Timed = Callable[[], Any]
Check = Callable[[Timed], None]

TOLERANCE = 0.02  # a peer must compute the same function, but may round more than we do
_PIECE = 2**26  # elements that are compared at a time


@dataclass(frozen=True)
class Peer:
    """`start` imports it, and returns the function to time, or one for each configuration, of which the fastest counts.

    `check` is given each such function, and raises AssertionError unless its result is right.
    """

    start: Callable[[], Timed | list[Timed]]
    check: Check


class LessAccurateError(Exception):
    """Raised by a peer's check that finds our error too far above the peer's. It fails the case, and not the peer."""


def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def vllm(module: str, name: str) -> Any:
    return imported(f"vllm.model_executor.layers.mamba.ops.{module}", name)


def plain_triton(kernel: str, check: Check, *arguments: Any, **options: Any) -> dict[str, Peer]:
    """`kernel` names a function in triton_peers/, as "fp8.group_quant"."""
    module, name = f"benchmarks.triton_peers.{kernel}".rsplit(".", 1)
    return {"Triton": Peer(lambda: imported(module, name)(*arguments, **options), check)}


def compiled(formula: Callable[..., Any], check: Check, *arguments: Any) -> dict[str, Peer]:
    return {"torch.compile": Peer(lambda: partial(torch.compile(formula, dynamic=False), *arguments), check)}


def eager(formula: Callable[..., Any], check: Check, *arguments: Any) -> dict[str, Peer]:
    return {"torch eager": Peer(lambda: partial(formula, *arguments), check)}


def replayed(*calls: Timed) -> Timed:
    """The calls as one CUDA graph, for work whose host time exceeds its kernels'. It returns the last one's result."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]

    def replay(keep: object = calls) -> Any:  # the calls keep their arrays alive
        graph.replay()
        return results[-1]

    return replay


def agrees_with(ours: Timed, *updated: torch.Tensor, tolerance: float = TOLERANCE) -> Check:
    """Check a peer against our result, which has passed its own check. Both start from the same `updated` arrays."""

    def check(theirs: Timed) -> None:
        before = [array.clone() for array in updated]
        expected = [*_listed(ours()), *(array.clone() for array in updated)]
        for array, values in zip(updated, before, strict=True):
            array.copy_(values)
        require_close([*_listed(theirs()), *updated], expected, tolerance)

    return check


def _listed(results: Any) -> Sequence[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else results


@torch.no_grad()
def require_close(
    found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float = TOLERANCE
) -> None:
    """Compare norms, and also the largest error with the largest value, since a norm would hide a wrong edge."""
    for place, (theirs, ours) in enumerate(zip(found, expected, strict=True)):
        if theirs.shape != ours.shape:
            raise AssertionError(f"result {place} has shape {list(theirs.shape)}, expected {list(ours.shape)}")
        pieces = zip(theirs.flatten().split(_PIECE), ours.flatten().split(_PIECE), strict=True)
        sizes = torch.stack([_sizes(a.float(), b.float()) for a, b in pieces])
        (error, norm), (worst, largest) = sizes[:, :2].norm(dim=0).tolist(), sizes[:, 2:].amax(0).tolist()
        if not (error <= tolerance * norm and worst <= 8 * tolerance * largest):
            raise AssertionError(
                f"result {place} is off by {error:.3g} in a norm of {norm:.3g}, and by {worst:.3g} in one element"
            )


def _sizes(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    error = found - expected
    return torch.stack([error.norm(), expected.norm(), error.abs().max(), expected.abs().max()])
