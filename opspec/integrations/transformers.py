"""Run the Mamba-2 layers of a model from Hugging Face's transformers on opspec's kernels."""

import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from opspec.errors import ArgumentError
from opspec.integrations._mixer import Settings, Weights, mix, mix_step

__all__ = ["kernelize"]

Model = TypeVar("Model", bound=nn.Module)

_OLDEST_VERSION = (5, 17)
_HEAD_PASSES_KEYWORDS = (5, 27)
_MIXERS = {
    "BambaMixer",
    "FalconH1Mixer",
    "GraniteMoeHybridMambaLayer",
    "Mamba2Mixer",
    "NemotronHMamba2Mixer",
    "Zamba2MambaMixer",
}
_BACKBONES = {"BambaModel", "FalconH1Model", "GraniteMoeHybridModel", "Mamba2Model", "NemotronHModel", "Zamba2Model"}
_PACKING_KEYWORDS = ("seq_idx", "cu_seq_lens_q", "position_ids")
_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # by version and architecture


def kernelize(model: Model) -> Model:
    """Give every Mamba-2 layer of `model` a forward that runs on opspec, and return the model.

    Its parameters and its state dict stay as they are, and no other model is changed.
    """
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if version < _OLDEST_VERSION:
        raise ArgumentError(f"kernelize needs transformers 5.17 or later, found {transformers.__version__}.")
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"kernelize: expected a torch.nn.Module, got {type(model).__name__}.")
    mixers = {name: module for name, module in model.named_modules() if _class_name(module) in _MIXERS}
    if not mixers:
        raise ArgumentError(
            f"kernelize: {type(model).__name__} has no Mamba-2 layer. It knows those of transformers' own Mamba2, "
            "Bamba, Zamba2, GraniteMoeHybrid, NemotronH and FalconH1, but not those loaded with trust_remote_code."
        )
    settings = {name: _settings(name or type(model).__name__, mixer) for name, mixer in mixers.items()}
    for name, mixer in mixers.items():
        _replace_forward(mixer, functools.partial(_forward, mixer, settings[name]))
    for backbone in (module for module in model.modules() if _class_name(module) in _BACKBONES):
        parameters = tuple(inspect.signature(type(backbone).forward).parameters)[1:]
        _wrap_forward(backbone, _backbone_forward, parameters)
    if version < _HEAD_PASSES_KEYWORDS:
        for head in (module for module in model.modules() if _class_name(module) == "Mamba2ForCausalLM"):
            _wrap_forward(head, _head_forward)
    return model


def _class_name(module: nn.Module) -> str | None:
    """The class of transformers whose forward the module has. It may be a subclass, as those that FSDP makes are."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return owner.__name__ if owner.__module__.startswith("transformers.models.") else None


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Where a hook of accelerate has taken the place of the forward, it calls `_old_forward`."""
    setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", forward)


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *constants: Any) -> None:
    """A hook would not do, since peft calls `forward` itself. generate() and Trainer read its signature."""
    original = types.MethodType(type(module).forward, module)
    _replace_forward(module, functools.update_wrapper(functools.partial(wrapper, module, *constants), original))


class _WithBackbone:
    """Stands in for a head, with another backbone. Dynamo cannot trace `copy.copy` in torch 2.11."""

    def __init__(self, head: Any, backbone: Callable[..., Any]) -> None:
        self._head, self.backbone = head, backbone

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def _head_forward(head: Any, *args: Any, **keywords: Any) -> Any:
    """An older Mamba2ForCausalLM drops the keywords that mark packed documents, so hand them to its backbone."""
    marks = {name: keywords[name] for name in _PACKING_KEYWORDS if name in keywords}
    marked = _WithBackbone(head, functools.partial(head.backbone, **marks)) if marks else head
    return type(head).forward(marked, *args, **keywords)


def _backbone_forward(backbone: Any, parameters: tuple[str, ...], *args: Any, **keywords: Any) -> Any:
    named = {name: args[place] for place, name in enumerate(parameters[: len(args)])}  # torch 2.9 traces no such zip
    marks = _document_marks({**named, **keywords})
    return type(backbone).forward(backbone, *args, **{**keywords, **marks})


def _document_marks(given: dict[str, Any]) -> dict[str, Tensor]:
    """Derive `seq_idx` for a batch that only `position_ids` marks as packed, since the mixers never see those.

    The rule is that of transformers' attention masks: in a call with no mask and no cache, a document starts wherever
    the position does not go up by one. To ask whether any does would synchronise, so all such calls get a `seq_idx`.
    """
    positions, inputs = given.get("position_ids"), given.get("input_ids")
    inputs = given.get("inputs_embeds") if inputs is None else inputs
    overriding = ("seq_idx", "cu_seq_lens_q", "attention_mask", *_CACHE_KEYWORDS)
    if positions is None or inputs is None or any(given.get(name) is not None for name in overriding):
        return {}
    batch, length = inputs.shape[:2]
    if positions.shape not in ((batch, length), (1, length), (length,)):
        raise ArgumentError(f"position_ids has shape {list(positions.shape)}, expected the tokens', {[batch, length]}.")
    positions = positions.to(inputs.device).expand(batch, length)
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1
    return {"seq_idx": starts.cumsum(1, dtype=torch.int32)}


def _settings(name: str, mixer: Any) -> Settings:
    if mixer.activation not in ("silu", "swish"):
        raise ArgumentError(f"kernelize: the activation of {name} is {mixer.activation!r}, expected 'silu'.")
    if not 2 <= mixer.conv_kernel_size <= 4:
        raise ArgumentError(f"kernelize: the convolution of {name} is {mixer.conv_kernel_size} wide, expected 2 to 4.")
    norm, inner = getattr(mixer, "norm", None), mixer.num_heads * mixer.head_dim
    return Settings(
        heads=mixer.num_heads,
        head_dim=mixer.head_dim,
        groups=mixer.n_groups,
        state_dim=mixer.ssm_state_size,
        silu=True,
        dt_limit=(float(mixer.time_step_limit[0]), float(mixer.time_step_limit[1])),
        # Which channels are normalised together differs between architectures and versions. The norm knows.
        norm_group_size=getattr(norm, "group_size", inner // getattr(norm, "n_groups", 1)),
        norm_eps=getattr(norm, "variance_epsilon", 0.0),
        norm_before_gate=getattr(norm, "norm_before_gate", False),
    )


def _forward(
    mixer: Any,
    settings: Settings,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    *,
    cache_params: Any = None,  # the cache's name in older versions
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,  # a model hands all its keywords to every layer, and the others are for attention
) -> Tensor:
    dtype = hidden_states.dtype
    if seq_idx is None and cu_seq_lens_q is not None:
        seq_idx = _sequence_numbers(cu_seq_lens_q, hidden_states)
    if attention_mask is not None:
        hidden_states = (hidden_states * attention_mask[..., None]).to(dtype)
    if hasattr(mixer, "mup_vector"):  # Falcon-H1 scales both sides of the projection
        projected = mixer.in_proj(hidden_states * mixer.ssm_in_multiplier)
        projected = projected * mixer.mup_vector.to(projected.dtype)
    else:
        projected = mixer.in_proj(hidden_states)
    between = _with_norm if _has_norm(mixer) else _between_projections
    y = between(mixer, settings, projected, cache_params if cache is None else cache, seq_idx, attention_mask)
    # Under autocast the projection would cast y back, so casting it to the model's dtype would be two copies.
    result: Tensor = mixer.out_proj(y if torch.is_autocast_enabled(y.device.type) else y.to(dtype))
    return result


def _has_norm(mixer: nn.Module) -> bool:
    """Only Falcon-H1 can lack one. `getattr` with a default is slow on a module that lacks the attribute."""
    return bool(vars(mixer).get("mamba_rms_norm", True))


def _sequence_numbers(offsets: Tensor, hidden_states: Tensor) -> Tensor:
    """`seq_idx` from FlashAttention's offsets, which count through all the rows."""
    batch, length = hidden_states.shape[:2]
    tokens = torch.arange(batch * length, device=hidden_states.device).view(batch, length)
    return torch.bucketize(tokens, offsets.flatten().to(tokens), out_int32=True, right=True)


@force_accelerate_hooks("conv1d")  # fetches offloaded weights of a module whose own forward is not called
def _between_projections(
    mixer: Any, settings: Settings, projected: Tensor, cache: Any, seq_idx: Tensor | None, mask: Tensor | None
) -> Tensor:
    conv = mixer.conv1d
    weights = Weights(
        conv_weight=conv.weight.squeeze(1),
        conv_bias=conv.bias,
        A=-torch.exp(mixer.A_log.float()),  # never cached: a write through `.data` would go unnoticed
        D=mixer.D,
        dt_bias=mixer.dt_bias,
        norm_weight=mixer.norm.weight if _has_norm(mixer) else None,
    )
    if cache is None:
        return mix(projected, weights, settings, seq_idx=seq_idx, mask=mask)[0]
    layer = cache.layers[mixer.layer_idx]
    if layer.record_past and seq_idx is not None:
        raise ArgumentError("A cache that records its past, as in assisted generation, cannot take packed sequences.")
    if not cache.has_previous_state(mixer.layer_idx) or projected.shape[1] != 1:
        return _mix_with_cache(projected, weights, settings, cache, mixer.layer_idx, seq_idx, mask)
    if layer.record_past or mask is not None or torch.is_grad_enabled():
        return _mix_with_cache(projected, weights, _decoding(settings), cache, mixer.layer_idx, seq_idx, mask)
    _count_tokens(layer, 1)
    return mix_step(projected, weights, settings, layer.conv_states[0], layer.recurrent_states[0])


_with_norm = force_accelerate_hooks("norm")(_between_projections)


def _decoding(settings: Settings) -> Settings:
    """transformers does not limit the step of a token that it decodes."""
    return dataclasses.replace(settings, dt_limit=(0.0, math.inf))


def _count_tokens(layer: Any, count: int) -> None:
    if count and hasattr(layer, "cumulative_length_linear"):  # older versions keep no count
        layer.cumulative_length_linear.add_(count)


def _mix_with_cache(
    projected: Tensor,
    weights: Weights,
    settings: Settings,
    cache: Any,
    index: int,
    seq_idx: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    layer, length, width = cache.layers[index], projected.shape[1], weights.conv_weight.shape[1]
    conv_state = scan_state = None
    if cache.has_previous_state(index):
        conv_state, scan_state = layer.conv_states[0][..., 1 - width :].mT, layer.recurrent_states[0]
        conv_state = nn.functional.pad(conv_state, (0, 0, width - 1 - conv_state.shape[1], 0))
        if torch.is_grad_enabled():  # the backward needs them after the cache has moved on
            conv_state, scan_state = conv_state.clone(), scan_state.clone()

    # A cache that can be rolled back wants the state after each of the last few tokens, so those go one by one.
    single = min(getattr(layer, "recurrent_states_to_keep", 0), length) if layer.record_past else 0
    results, states, start = [], [], 0
    for end in range(max(length - single, 1), length + 1):
        y, conv_state, scan_state = mix(
            projected[:, start:end] if single else projected,
            weights,
            settings if start < length - single else _decoding(settings),
            conv_state=conv_state,
            scan_state=scan_state,
            seq_idx=seq_idx,
            mask=None if mask is None else mask[:, start:end],
        )
        results.append(y)
        states.append(scan_state)
        start = end

    inputs = settings.split_projection(projected)[1]
    if seq_idx is not None and conv_state is not None:  # only the last sequence's tokens may stay
        inputs = nn.functional.pad(conv_state, (0, 0, 1, 0))
    elif not layer.record_past:  # the cache would copy all the tokens, only to keep these
        inputs = inputs[:, -width:]
    cache.update_conv_state(inputs.mT, index, conv_kernel_size=width)
    _count_tokens(layer, length - inputs.shape[1])
    cache.update_recurrent_state(states if single else scan_state, index)
    return torch.cat(results, dim=1) if single else results[0]
