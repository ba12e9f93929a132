"""causal_conv1d, causal_conv1d_step and gated_rms_norm, on slices of a layer's projection."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import Bar, Case, Contest
from benchmarks.peers import Check, Peer, Timed, agrees_with, compiled, eager, imported, plain_triton, vllm
from opspec.ops import causal_conv1d, causal_conv1d_step, gated_rms_norm

WIDTH, EPS = 4, 1e-5
TOLERANCE = 2**-8  # bf16's rounding, as a share of the largest result


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _sliced(*shape: int) -> Tensor:
    return _random(*shape[:-1], 2 * shape[-1] + 80)[..., : shape[-1]]


def _check(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, expected, strict=True)]
    if not all(error <= TOLERANCE for error in errors):
        raise AssertionError(f"the errors against f32 are {errors}, above {TOLERANCE}")


Function = Callable[..., Tensor]


def _timed(function: Function, inputs: Sequence[Tensor], grad_y: Tensor | None) -> Callable[[], Sequence[Tensor]]:
    """With `grad_y`, only the backward is timed."""
    if grad_y is None:
        return lambda: [function(*inputs)]
    leaves = [array.detach().requires_grad_() for array in inputs]
    y = function(*leaves)
    return partial(torch.autograd.grad, y, leaves, grad_y.to(y.dtype), retain_graph=True)


def _contest(
    ours: Function,
    formula: Function,
    peers: dict[str, Function],
    kernels: str,
    inputs: Sequence[Tensor],
    backward: bool,
    *settings: object,
) -> Contest:
    """Each function maps `inputs` to an array like the first. The module of Triton `kernels` also takes `settings`."""
    grad_y = torch.randn_like(inputs[0]) if backward else None
    same = agrees_with(timed := _timed(ours, inputs, grad_y))

    def check() -> None:
        _check(timed(), _timed(formula, [array.float() for array in inputs], grad_y)())

    peers = peers | {"torch.compile": torch.compile(formula, dynamic=False), "torch eager": formula}
    kernel, arrays = ("backward", (grad_y, *inputs)) if backward else ("forward", inputs)
    return Contest(
        ours=timed,
        check=check,
        peers=plain_triton(f"{kernels}.{kernel}", same, *arrays, *settings)
        | {name: Peer(partial(_timed, function, inputs, grad_y), same) for name, function in peers.items()},
        bytes_moved=(1 + backward) * sum(array.nbytes for array in inputs) + inputs[0].nbytes,
    )


def _fla_convolution(x: Tensor, weight: Tensor, bias: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """It takes packed sequences only in one row."""
    rows = x if cu_seqlens is None else x.flatten(0, 1)[None]
    convolve = imported("fla.modules.causal_conv1d", "causal_conv1d")
    return convolve(rows, weight, bias, activation="silu", cu_seqlens=cu_seqlens)[0].view(x.shape)


def _fla_step(x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    update = imported("fla.modules.causal_conv1d", "causal_conv1d_update")
    return update(x, cache, weight=weight, bias=bias, activation="silu")[0]


def _convolution_inputs(batch: int, length: int, channels: int) -> tuple[Tensor, Tensor, Tensor]:
    return _sliced(batch, length, channels), _random(channels, WIDTH), _random(channels)


def _tune_fla() -> None:
    x, weight, bias = inputs = _convolution_inputs(4, 4096, 5376)
    _timed(_fla_convolution, inputs, torch.randn_like(x))()
    _fla_step(x[0, :128], _random(128, 5376, WIDTH), weight, bias)


def _convolution(batch: int, length: int, channels: int, backward: bool = False, document: int = 0) -> Contest:
    """With `document`, a new sequence starts after each so many tokens."""
    places, seq_idx, cu_seqlens = torch.arange(length, device="cuda"), None, None
    if document:
        seq_idx = (places // document).int().repeat(batch, 1)
        starts = [row * length + start for row in range(batch) for start in range(0, length, document)]
        cu_seqlens = torch.tensor([*starts, batch * length], device="cuda")

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        padded, total = functional.pad(x, (0, 0, WIDTH - 1, 0)), bias
        for k in range(WIDTH):
            term = weight[:, k] * padded[:, k : k + length]
            total = total + (term * (places % document >= WIDTH - 1 - k)[:, None] if document else term)
        return functional.silu(total)

    def upstream(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return imported("causal_conv1d", "causal_conv1d_fn")(x.mT, weight, bias, seq_idx, activation="silu").mT

    def ours(*inputs: Tensor) -> Tensor:
        return causal_conv1d(*inputs, silu=True, seq_idx=seq_idx)[0]

    peers = {"causal-conv1d": upstream, "FLA": partial(_fla_convolution, cu_seqlens=cu_seqlens)}
    return _contest(ours, formula, peers, "mamba_conv", _convolution_inputs(batch, length, channels), backward, seq_idx)


def _norm(rows: int, channels: int, backward: bool = False, groups: int = 1) -> Contest:
    size = channels // groups

    def formula(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        gated = (x.float() * functional.silu(z.float())).view(rows, groups, size)
        return (functional.rms_norm(gated, (size,), eps=EPS).view(rows, channels) * weight).to(x.dtype)

    def upstream(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return imported("mamba_ssm.ops.triton.layernorm_gated", "rmsnorm_fn")(x, weight, None, z, EPS, size, False)

    ours = partial(gated_rms_norm, eps=EPS, group_size=size)
    inputs = (_random(rows, channels), _sliced(rows, channels), _random(channels))
    return _contest(ours, formula, {"mamba_ssm": upstream}, "mamba_norm", inputs, backward, size, EPS)


def _step_peers(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor, same: Check) -> dict[str, Peer]:
    cache = _random(*x.shape, WIDTH)  # FLA's state is transposed, and keeps one more token

    def same_from_cache(theirs: Timed) -> None:
        def step() -> Tensor:
            cache[..., 1:] = state.mT
            y = theirs()
            state.copy_(cache[..., 1:].mT)
            return y

        same(step)

    def upstream() -> Timed:
        return partial(imported("causal_conv1d", "causal_conv1d_update"), x, state.mT, weight, bias, "silu")

    def served() -> Timed:
        slots, update = torch.arange(len(x), device="cuda").int(), vllm("causal_conv1d", "causal_conv1d_update")
        return partial(update, x, state.mT, weight, bias, "silu", slots, null_block_id=-1, out=x.new_empty(x.shape))

    return plain_triton("mamba_conv.step", same, state, x, weight, bias) | {
        "causal-conv1d": Peer(upstream, same),
        "vLLM": Peer(served, same),
        "FLA": Peer(lambda: partial(_fla_step, x, cache, weight, bias), same_from_cache),
    }


def _step(batch: int, channels: int) -> Contest:
    state, x = _random(batch, WIDTH - 1, channels), _sliced(batch, channels)
    weight, bias = _random(channels, WIDTH), _random(channels)

    def formula(state: Tensor) -> Tensor:
        window = torch.cat([state, x[:, None]], dim=1)
        state.copy_(window[:, 1:])
        return functional.silu((window * weight.T).sum(dim=1) + bias)

    def check() -> None:
        ours, exact = state.clone(), state.float()
        _check([causal_conv1d_step(ours, x, weight, bias, silu=True), ours], [formula(exact), exact])

    def same(theirs: Timed) -> None:
        state.normal_()  # three steps fill it with x, which would hide a wrong order
        agrees_with(ours, state)(theirs)

    ours = partial(causal_conv1d_step, state, x, weight, bias, silu=True)
    peers = _step_peers(state, x, weight, bias, same)
    peers |= compiled(formula, same, state) | eager(formula, same, state)
    return Contest(ours=ours, check=check, peers=peers, bytes_moved=2 * (state.nbytes + x.nbytes) + weight.nbytes)


_LAYER, _ROWS = "bf16 [4, 4096, 5376], W 4", "bf16 [16384, 5120]"
_whole, _rows = partial(_convolution, 4, 4096, 5376), partial(_norm, 16384)
_filter = partial(Case, tuning=(_tune_fla,))

CASES = [
    _filter("causal_conv1d", _LAYER, "headline", _whole, Bar("copy", 0.88, 0.95)),
    _filter("causal_conv1d", f"backward, {_LAYER}", "headline", partial(_whole, True), Bar("copy", 0.72, 0.88)),
    _filter("causal_conv1d", "bf16 [1, 128, 5376], W 4", "small", partial(_convolution, 1, 128, 5376)),
    _filter("causal_conv1d", f"{_LAYER}, sequences of 333", "ragged", partial(_whole, False, 333)),
    _filter("causal_conv1d", f"backward, {_LAYER}, sequences of 333", "ragged", partial(_whole, True, 333)),
    _filter("causal_conv1d_step", "bf16 [128, 5376], W 4", "headline", partial(_step, 128, 5376)),
    Case("gated_rms_norm", _ROWS, "headline", partial(_rows, 5120), Bar("copy", 0.9, 0.96)),
    Case("gated_rms_norm", f"backward, {_ROWS}", "headline", partial(_rows, 5120, True), Bar("copy", 0.78, 0.9)),
    Case("gated_rms_norm", "bf16 [1, 5120]", "small", partial(_norm, 1, 5120)),
    Case("gated_rms_norm", "backward, bf16 [16384, 8192]", "extra", partial(_rows, 8192, True)),
    Case("gated_rms_norm", "backward, bf16 [16384, 8192], 8 groups", "extra", partial(_rows, 8192, True, 8)),
]
