"""All of a Mamba-2 layer between its two projections: the convolution, the scan and the gated norm.

The first projection gives one array, `[z, x, B, C, dt]` along its last axis, and the kernels read slices of it.
Autograd would give each slice a gradient of its own and concatenate them. Here the backward writes into one array.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspec.errors import Error
from opspec.ops.mamba.conv import causal_conv1d
from opspec.ops.mamba.conv_backward import causal_conv1d_backward_into
from opspec.ops.mamba.conv_step import causal_conv1d_steps_by_channel
from opspec.ops.mamba.norm import gated_rms_norm_rows
from opspec.ops.mamba.norm_backward import gated_rms_norm_rows_backward_into
from opspec.ops.mamba.ssd import ssd_scan
from opspec.ops.mamba.ssd_backward import ssd_scan_backward
from opspec.ops.mamba.ssd_step import ssd_step


@dataclass(frozen=True)
class Settings:
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    silu: bool
    dt_limit: tuple[float, float]
    norm_group_size: int
    norm_eps: float
    norm_before_gate: bool

    @property
    def conv_parts(self) -> list[int]:
        """The widths of x, B and C."""
        return [self.heads * self.head_dim, self.groups * self.state_dim, self.groups * self.state_dim]

    def split_projection(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z, the convolution's input, and dt."""
        inner = self.heads * self.head_dim
        return projected[..., :inner], projected[..., inner : -self.heads], projected[..., -self.heads :]

    def split_convolved(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x, B and C, with an axis for heads or groups."""
        x, B, C = convolved.split(self.conv_parts, dim=-1)
        by_group = (self.groups, self.state_dim)
        return self.by_head(x), B.unflatten(-1, by_group), C.unflatten(-1, by_group)

    def by_head(self, channels: Tensor) -> Tensor:
        return channels.unflatten(-1, (self.heads, self.head_dim))

    def norm_options(self) -> dict[str, Any]:
        return {"group_size": self.norm_group_size, "eps": self.norm_eps, "norm_before_gate": self.norm_before_gate}


class Weights(NamedTuple):
    conv_weight: Tensor
    conv_bias: Tensor | None
    A: Tensor
    D: Tensor
    dt_bias: Tensor
    norm_weight: Tensor | None  # without one, the scan applies the gate


def usable_with(parameter: Any, x: Tensor) -> Any:
    """The scan takes its parameters in f32 or in x's dtype."""
    return parameter if parameter is None or parameter.dtype in (torch.float32, x.dtype) else parameter.float()


def _rows(channels: Tensor) -> Tensor:
    return channels.flatten(0, 1)


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        settings: Settings,
        seq_idx: Tensor | None,
        mask: Tensor | None,
        projected: Tensor,
        conv_state: Tensor | None,
        scan_state: Tensor | None,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        A: Tensor,
        D: Tensor,
        dt_bias: Tensor,
        norm_weight: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        z, inputs, dt = settings.split_projection(projected)
        convolved, last_inputs = causal_conv1d(
            inputs, conv_weight, conv_bias, silu=settings.silu, initial_state=conv_state, seq_idx=seq_idx
        )
        if mask is not None:
            convolved.mul_(mask[..., None])
        x, B, C = settings.split_convolved(convolved)
        options = _scan_options(settings, z, dt_bias, norm_weight, scan_state, seq_idx)
        scanned, final_state = ssd_scan(x, dt, A, B, C, D, **options)
        y = scanned
        if norm_weight is not None:
            y = gated_rms_norm_rows(_rows(scanned.flatten(2)), _rows(z), norm_weight, **settings.norm_options())
        context.settings = settings
        context.set_materialize_grads(False)
        context.save_for_backward(
            *(seq_idx, mask, projected, conv_state, scan_state, convolved, None if norm_weight is None else scanned),
            *(conv_weight, conv_bias, A, D, dt_bias, norm_weight),
        )
        return y, last_inputs, final_state

    @staticmethod
    def backward(context: Any, grad_y: Any, grad_last_inputs: Any, grad_final_state: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise Error("No second derivative of a Mamba-2 layer can be taken, so create_graph=True is refused.")
        settings: Settings = context.settings
        seq_idx, mask, projected, conv_state, scan_state, convolved, scanned, *weights = context.saved_tensors
        conv_weight, conv_bias, A, D, dt_bias, norm_weight = weights
        z, inputs, dt = settings.split_projection(projected)
        x, B, C = settings.split_convolved(convolved)
        grad_projected = projected.new_empty(projected.shape)
        grad_z, grad_inputs, grad_dt = settings.split_projection(grad_projected)

        grad_y, grad_norm = z.new_zeros(z.shape) if grad_y is None else grad_y.reshape(z.shape), None
        if norm_weight is not None:
            grad_y, grad_norm, _ = gated_rms_norm_rows_backward_into(
                *map(_rows, (grad_z, grad_y, scanned.flatten(2), z)), norm_weight, **settings.norm_options()
            )
        options = _scan_options(settings, z, dt_bias, norm_weight, scan_state, seq_idx)
        grad_x, grad_steps, grad_A, grad_B, grad_C, grad_D, grad_gate, grad_dt_bias, grad_scan_state = (
            ssd_scan_backward(grad_y.reshape(x.shape), x, dt, A, B, C, D, grad_final_state=grad_final_state, **options)
        )
        grad_dt.copy_(grad_steps)
        if norm_weight is None:
            grad_z.copy_(grad_gate.flatten(2))

        # The gradients of x, B and C lie in three arrays, so the convolution's backward takes them one by one.
        parts, start = [], 0
        for gradient in (grad_x.flatten(2), grad_B.flatten(2), grad_C.flatten(2)):
            channels = slice(start, start + gradient.shape[2])
            start += gradient.shape[2]
            parts.append(
                causal_conv1d_backward_into(
                    grad_inputs[..., channels],
                    gradient if mask is None else gradient.mul_(mask[..., None]),
                    inputs[..., channels],
                    conv_weight[channels],
                    None if conv_bias is None else conv_bias[channels],
                    silu=settings.silu,
                    initial_state=None if conv_state is None else conv_state[..., channels],
                    seq_idx=seq_idx,
                    grad_final_state=None if grad_last_inputs is None else grad_last_inputs[..., channels],
                )
            )
        return (
            *(None, None, None, grad_projected),
            None if conv_state is None else torch.cat([part[2] for part in parts], dim=-1),
            None if scan_state is None else grad_scan_state,
            torch.cat([part[0] for part in parts]),
            None if conv_bias is None else torch.cat([part[1] for part in parts]),
            *(grad_A, grad_D if D.ndim == 2 else grad_D.sum(1), grad_dt_bias, grad_norm),
        )


def _scan_options(
    settings: Settings, z: Tensor, dt_bias: Tensor, norm_weight: Any, scan_state: Any, seq_idx: Any
) -> dict[str, Any]:
    return {
        "z": settings.by_head(z) if norm_weight is None else None,
        "dt_bias": dt_bias,
        "dt_softplus": True,
        "dt_limit": settings.dt_limit,
        "initial_state": scan_state,
        "seq_idx": seq_idx,
    }


def mix(
    projected: Tensor,
    weights: Weights,
    settings: Settings,
    *,
    conv_state: Tensor | None = None,
    scan_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input of the second projection, and the final states of the convolution and the scan.

    `projected` is `[batch, length, channels]`. `mask` multiplies each token after the convolution.
    """
    conv_weight, conv_bias, A, D, dt_bias, norm_weight = weights
    y, conv_state, scan_state = _Mixer.apply(
        *(settings, seq_idx, mask, projected),
        None if conv_state is None else conv_state.to(projected.dtype),
        None if scan_state is None else scan_state.float(),
        *(conv_weight, usable_with(conv_bias, conv_weight)),
        *(usable_with(A, projected), usable_with(D, projected), usable_with(dt_bias, projected), norm_weight),
    )
    return y.view(*projected.shape[:2], settings.heads * settings.head_dim), conv_state, scan_state


def mix_step(projected: Tensor, weights: Weights, settings: Settings, conv_state: Tensor, scan_state: Tensor) -> Tensor:
    """`mix` for one token, with no gradient and no `dt_limit`, in place on both states.

    `conv_state` is `[batch, channels, kept]`. Eager decoding is bound by the host, so this makes as few views as it
    can, and avoids `split` and `unflatten`, which are wrapped in Python.
    """
    conv_weight, conv_bias, A, D, dt_bias, norm_weight = weights
    batch, parts = projected.shape[0], settings.conv_parts
    by_head, by_group = (batch, settings.heads, settings.head_dim), (batch, settings.groups, settings.state_dim)
    z, inputs, dt = projected.split_with_sizes((parts[0], sum(parts), settings.heads), 2)
    convolved = causal_conv1d_steps_by_channel(conv_state, inputs, conv_weight, conv_bias, silu=settings.silu)
    x, B, C = convolved.split_with_sizes(parts, 2)
    y: Tensor = ssd_step(
        *(scan_state, x.view(*by_head), dt.squeeze(1), A, B.view(*by_group), C.view(*by_group), usable_with(D, x)),
        z=z.view(*by_head) if norm_weight is None else None,
        dt_bias=usable_with(dt_bias, x),
        dt_softplus=True,
    )
    if norm_weight is not None:
        y = gated_rms_norm_rows(y.flatten(1), z.squeeze(1), norm_weight, **settings.norm_options())
    return y.view(batch, 1, parts[0])
