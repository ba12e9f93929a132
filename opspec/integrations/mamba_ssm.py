"""The Mamba-2 functions of the packages `mamba_ssm` and `causal_conv1d`, with their signatures and layouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opspec.errors import ArgumentError
from opspec.integrations._mixer import Settings, Weights, mix, usable_with
from opspec.ops.mamba.conv import causal_conv1d
from opspec.ops.mamba.conv_step import causal_conv1d_steps, causal_conv1d_steps_by_channel
from opspec.ops.mamba.norm import gated_rms_norm
from opspec.ops.mamba.ssd import ssd_scan
from opspec.ops.mamba.ssd_step import ssd_step

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
]


def _is_silu(function: str, activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ArgumentError(f"{function}: activation is {activation!r}, expected None, 'silu' or 'swish'.")
    return activation is not None


def _check_ranks(function: str, **expected: tuple[Tensor | None, int]) -> None:
    for name, (tensor, rank) in expected.items():
        if tensor is not None and tensor.ndim != rank:
            raise ArgumentError(f"{function}: {name} has shape {list(tensor.shape)}, expected {rank} axes.")


def _check_scan(function: str, x: Tensor, A: Tensor, chunk_size: int, state_dtype: torch.dtype | None) -> None:
    if A.ndim != 1:
        raise ArgumentError(f"{function}: A has shape {list(A.shape)}, expected one value for each head.")
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ArgumentError(f"{function}: chunk_size is {chunk_size!r}, expected a positive integer.")
    if state_dtype not in (None, torch.float32, x.dtype):
        raise ArgumentError(
            f"{function}: state_dtype is {state_dtype}, but the state is carried in float32 and multiplied in "
            f"{x.dtype}. Pass one of those, or None."
        )


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`causal_conv1d` for `x` of `[batch, channels, length]`, and states of `[batch, channels, width - 1]`.

    The result has x's order in memory. It is quickest when the channels are dense, as in a transposed activation.
    """
    silu = _is_silu("causal_conv1d_fn", activation)
    _check_ranks("causal_conv1d_fn", x=(x, 3), initial_states=(initial_states, 3))
    if final_states_out is not None and not return_final_states:
        raise ArgumentError("causal_conv1d_fn: final_states_out is written only with return_final_states=True.")
    initial = None if initial_states is None else initial_states.mT
    y, final = causal_conv1d(x.mT, weight, bias, silu=silu, initial_state=initial, seq_idx=seq_idx)
    y, final = y.mT if x.stride(1) == 1 else y.mT.contiguous(), final.mT
    if final_states_out is not None:
        if final_states_out.shape != final.shape:
            raise ArgumentError(
                f"causal_conv1d_fn: final_states_out has shape {list(final_states_out.shape)}, "
                f"expected {list(final.shape)}."
            )
        final = final_states_out.copy_(final)
    return (y, final) if return_final_states else y


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolve `x`, `[batch, channels]` or `[batch, channels, length]`, and move it into `conv_state`, in place.

    `conv_state` is `[slots, channels, kept]`; with `cache_seqlens` it is a ring. A negative index gives zeros.
    """
    silu, tokens = _is_silu("causal_conv1d_update", activation), x[..., None] if x.ndim == 2 else x
    _check_ranks("causal_conv1d_update", x=(tokens, 3), conv_state=(conv_state, 3))
    by_channel = conv_state.stride(1) != 1
    steps, state = (causal_conv1d_steps_by_channel, conv_state) if by_channel else (causal_conv1d_steps, conv_state.mT)
    y: Tensor = steps(state, tokens.mT, weight, bias, silu=silu, slots=conv_state_indices, positions=cache_seqlens)
    return y[:, 0] if x.ndim == 2 else y.mT if x.stride(1) == 1 else y.mT.contiguous()


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`gated_rms_norm`, with the defaults of `mamba_ssm.ops.triton.layernorm_gated`."""
    if bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    y: Tensor = gated_rms_norm(x, z, weight, bias, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate)
    return y


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`ssd_scan`: the result, then if asked each row's final state, then that of each sequence in `cu_seqlens`.

    `seq_idx` keeps sequences apart. No result depends on `chunk_size`, so the kernels choose their own.
    """
    _check_scan("mamba_chunk_scan_combined", x, A, chunk_size, state_dtype)
    if return_varlen_states and cu_seqlens is None:
        raise ArgumentError("mamba_chunk_scan_combined: return_varlen_states needs cu_seqlens.")
    if cu_seqlens is not None and seq_idx is None:
        raise ArgumentError(
            "mamba_chunk_scan_combined: cu_seqlens only says which states to return. "
            "Pass seq_idx too, which keeps the sequences apart."
        )
    arrays = (x, usable_with(dt, x), usable_with(A, x), B, C, usable_with(D, x))
    steps = {"dt_bias": usable_with(dt_bias, x), "dt_softplus": dt_softplus, "dt_limit": tuple(dt_limit)}
    initial = None if initial_states is None else initial_states.float()
    y, final = ssd_scan(*arrays, z=z, initial_state=initial, seq_idx=seq_idx, **steps)
    results = [y, final] if return_final_states else [y]
    if return_varlen_states and cu_seqlens is not None:
        if initial is not None:  # it is the first sequence's, and passes through any empty ones before that
            initial = torch.where((cu_seqlens[:-1] == cu_seqlens[0]).view(-1, 1, 1, 1), initial, 0)
        _, states = ssd_scan(*arrays, initial_state=initial, cu_seqlens=cu_seqlens, **steps)
        results.append(states.to(state_dtype or x.dtype))
    return tuple(results) if len(results) > 1 else y


def _per_head(name: str, tensor: Tensor, shape: Sequence[int], kept: int) -> Tensor:
    """Undo the `expand` that repeats each head's value along the axes after the first `kept`."""
    if tensor.shape != tuple(shape):
        raise ArgumentError(f"selective_state_update: {name} has shape {list(tensor.shape)}, expected {list(shape)}.")
    if any(tensor.shape[axis] > 1 and tensor.stride(axis) != 0 for axis in range(kept, tensor.ndim)):
        raise ArgumentError(
            f"selective_state_update: {name} has a value for each channel, as in Mamba-1. Mamba-2 has one for each "
            "head, repeated with expand(). For Mamba-1, call opspec.ops.selective_step."
        )
    return tensor[(..., *[0] * (tensor.ndim - kept))]


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """`ssd_step`, with no limit on the step. `dt`, `A` and `dt_bias` repeat each head's value, by a stride of 0."""
    if state.ndim == 3:  # one head, without an axis for it
        state, x, dt, A = state[:, None], x[:, None], dt[:, None], A[None]
        D, dt_bias = (None if tensor is None else tensor[None] for tensor in (D, dt_bias))
        z = None if z is None else z[:, None]
        return selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices)[:, 0]
    _check_ranks("selective_state_update", state=(state, 4), x=(x, 3), D=(D, 2))
    A, dt = _per_head("A", A, state.shape[1:], 1), _per_head("dt", dt, x.shape, 2)
    dt_bias = None if dt_bias is None else _per_head("dt_bias", dt_bias, x.shape[1:], 1)
    if D is not None and D.stride(1) == 0:
        D = _per_head("D", D, x.shape[1:], 1)
    B, C = (tensor[:, None] if tensor.ndim == 2 else tensor for tensor in (B, C))
    y: Tensor = ssd_step(
        *(state, x, *(usable_with(tensor, x) for tensor in (dt, A, B, C, D))),
        z=z,
        dt_bias=usable_with(dt_bias, x),
        dt_softplus=dt_softplus,
        dt_limit=(-math.inf, math.inf),
        slots=state_batch_indices,
    )
    return y


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float | None = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A whole layer after its first projection: the convolution, the scan, and if given the norm and the projection.

    `zxbcdt` is `[batch, length, channels]`, with z, x, B, C and dt along its last axis. Any channels before those
    are the two halves of a SwiGLU, whose result comes first in what is projected.
    """
    function = "mamba_split_conv1d_scan_combined"
    _check_scan(function, zxbcdt, A, chunk_size, state_dtype)
    _check_ranks(function, zxbcdt=(zxbcdt, 3), conv1d_weight=(conv1d_weight, 2))
    heads, head_dim = len(A), D.shape[1] if headdim is None and D.ndim == 2 else headdim
    if head_dim is None:
        raise ArgumentError(f"{function}: headdim is needed, since D has no axis for a head's channels.")
    if outproj_bias is not None and outproj_weight is None:
        raise ArgumentError(f"{function}: outproj_bias needs outproj_weight.")
    if rmsnorm_eps is None and rmsnorm_weight is not None:
        raise ArgumentError(f"{function}: rmsnorm_weight needs rmsnorm_eps.")
    inner, convolved = heads * head_dim, len(conv1d_weight)
    swiglu = zxbcdt.shape[2] - inner - convolved - heads
    if ngroups < 1 or convolved <= inner or (convolved - inner) % (2 * ngroups) or swiglu < 0 or swiglu % 2:
        raise ArgumentError(
            f"{function}: zxbcdt has {zxbcdt.shape[2]} channels and conv1d_weight {convolved}, which do not split "
            f"into z, x, B, C and dt for {heads} heads of {head_dim} channels and ngroups={ngroups}."
        )
    settings = Settings(
        heads=heads,
        head_dim=head_dim,
        groups=ngroups,
        state_dim=(convolved - inner) // (2 * ngroups),
        silu=_is_silu(function, activation),
        dt_limit=(dt_limit[0], dt_limit[1]),
        norm_group_size=inner // ngroups,
        norm_eps=rmsnorm_eps or 0.0,
        norm_before_gate=norm_before_gate,
    )
    weights = Weights(conv1d_weight, conv1d_bias, A, D, dt_bias, rmsnorm_weight)
    if swiglu:
        gate, up, zxbcdt = zxbcdt.split([swiglu // 2, swiglu // 2, zxbcdt.shape[2] - swiglu], dim=-1)
    y, _, final_states = mix(zxbcdt, weights, settings, scan_state=initial_states, seq_idx=seq_idx)
    if swiglu:
        y = torch.cat([functional.silu(gate) * up, y], dim=-1)
    if outproj_weight is not None:
        y = functional.linear(y, outproj_weight, outproj_bias)
    return (y, final_states) if return_final_states else y
