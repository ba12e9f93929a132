"""The host's time for a call on each path, beside the least that its framework charges for such a call."""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Bar, Case, Contest
from benchmarks.peers import Timed
from examples.axpy.axpy import axpy
from opspec.ops import ssd_scan, ssd_step

CHAIN = 20
_LIBRARY = torch.library.Library("opspec_benchmark", "DEF")


def _vectors() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(1024, device="cuda"), torch.randn(1024, device="cuda")


def _contest(ours: Timed, expected: Any, yardsticks: dict[str, Timed], calls: int = 1) -> Contest:
    def check() -> None:
        torch.testing.assert_close(ours(), expected)

    return Contest(ours, check, {}, 0, yardsticks=yardsticks, calls=calls)


def _dense_copy() -> Contest:
    x, y = torch.randn(2048, device="cuda")[::2], _vectors()[1]
    return _contest(lambda: axpy(x, y), x + y, {".contiguous() and the op": lambda: axpy(x.contiguous(), y)})


class _Wrapped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return axpy(x, y)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient


def _requires_grad() -> Contest:
    x, y = _vectors()
    x.requires_grad_()
    return _contest(lambda: axpy(x, y), x + y, {"the op in an autograd.Function": lambda: _Wrapped.apply(x, y)})


def _behind_library(name: str, schema: str, function: Callable[..., torch.Tensor], like: int) -> Any:
    """The thinnest custom op that torch offers, with no autograd kernel. Its result is shaped as argument `like`."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, function, "CUDA")
    torch.library.register_fake(f"opspec_benchmark::{name}", lambda *arguments: torch.empty_like(arguments[like]))
    return getattr(torch.ops.opspec_benchmark, name).default


def _chained(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def chain(value: Any) -> Any:
        for _ in range(CHAIN):
            value = function(value)
        return value

    return chain


def _compiled(ours: Callable[[Any], Any], theirs: Callable[[Any], Any], first: torch.Tensor, expected: Any) -> Contest:
    calls = [partial(torch.compile(_chained(step), fullgraph=True, dynamic=False), first) for step in (ours, theirs)]
    return _contest(calls[0], expected, {"the op behind Library.impl": calls[1]}, CHAIN)


def _compiled_axpy() -> Contest:
    x, y = _vectors()
    peer = _behind_library("axpy", "(Tensor x, Tensor y, float a) -> Tensor", lambda x, y, a: axpy(x, y, a), 0)
    return _compiled(lambda y: axpy(x, y), lambda y: peer(x, y, 1.0), y, _chained(x.add)(y))


def _mamba_inputs(*leading: int) -> list[torch.Tensor]:
    """x, dt, A, B and C for 8 heads of 64 × 128."""
    x, dt, B, C = (torch.rand(*leading, *shape, device="cuda") / 8 for shape in ((8, 64), (8,), (1, 128), (1, 128)))
    return [x.bfloat16(), dt.bfloat16(), -torch.rand(8, device="cuda"), B.bfloat16(), C.bfloat16()]


def _compiled_step() -> Contest:
    state, (x, *rest) = torch.zeros(1, 8, 64, 128, device="cuda"), _mamba_inputs(1)
    schema = "(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C) -> Tensor"
    peer = _behind_library("ssd_step", schema, lambda *arguments: ssd_step(*arguments), 1)
    eager_state = state.clone()
    expected = _chained(lambda x: ssd_step(eager_state, x, *rest))(x)
    return _compiled(lambda x: ssd_step(state, x, *rest), lambda x: peer(state, x, *rest), x, expected)


def _jitted() -> Contest:
    """A barrier after each of XLA's own steps keeps it from fusing the chain into one kernel."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU's memory too
    import jax

    x = jax.numpy.arange(1024.0)
    ours = jax.jit(lambda x: _chained(lambda y: axpy(x, y, 2.0))(x))
    theirs = jax.jit(lambda x: _chained(lambda y: jax.lax.optimization_barrier(2.0 * x + y))(x))

    def check() -> None:
        assert (ours(x) == (2 * CHAIN + 1) * x).all() and (theirs(x) == ours(x)).all()

    own = {"XLA's own kernel": lambda: theirs(x).block_until_ready()}
    return Contest(lambda: ours(x).block_until_ready(), check, {}, 0, yardsticks=own, calls=CHAIN)


def _eager(op: Any, arguments: Callable[[], list[torch.Tensor]]) -> Contest:
    passed, (x, y) = arguments(), _vectors()

    def check() -> None:
        expected = op.reference(*(tensor.clone() for tensor in passed))
        ours, expected = (result[0] if isinstance(result, tuple) else result for result in (op(*passed), expected))
        torch.testing.assert_close(ours.float().cpu(), torch.from_numpy(expected.astype("f4")), rtol=0.02, atol=1e-3)

    return Contest(lambda: op(*passed), check, {}, 0, yardsticks={"torch.add": lambda: torch.add(x, y)})


def _case(op: str, label: str, prepare: Callable[[], Contest], yardstick: str, bar: float, goal: float) -> Case:
    """The bar and the goal are multiples of the yardstick's time."""
    return Case(op, f"{label}: host time", "extra", prepare, Bar(yardstick, 1 / bar, 1 / goal), "host")


_step = partial(_eager, ssd_step, lambda: [torch.zeros(1, 8, 64, 128, device="cuda"), *_mamba_inputs(1)])
_scan = partial(_eager, ssd_scan, lambda: _mamba_inputs(1, 64))
CASES = [
    _case("axpy", "1,024 elements, strided", _dense_copy, ".contiguous() and the op", 1.25, 0.8),
    _case("axpy", "an input that requires grad", _requires_grad, "the op in an autograd.Function", 1.25, 1),
    _case("axpy", f"each of {CHAIN} in torch.compile", _compiled_axpy, "the op behind Library.impl", 1.2, 0.8),
    _case("ssd_step", f"each of {CHAIN} in torch.compile", _compiled_step, "the op behind Library.impl", 1.2, 0.8),
    _case("ssd_step", "eager, batch 1, H 8", _step, "torch.add", 1.95, 1.95),
    _case("ssd_scan", "eager, batch 1, L 64, H 8", _scan, "torch.add", 3.6, 2),
]
if importlib.util.find_spec("jax"):
    CASES.append(_case("axpy", f"each of {CHAIN} in jax.jit", _jitted, "XLA's own kernel", 3, 1.1))
