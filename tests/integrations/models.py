"""A tiny model of each architecture, with one Mamba-2 layer of the same sizes, so that all share their kernels."""

import inspect
from unittest import mock

import torch
import transformers

VOCABULARY = 50
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 4}
_FALCON = _ATTENTION | _MAMBA | {"num_hidden_layers": 1, "mamba_d_ssm": 32, "ssm_in_multiplier": 0.7}
_FALCON |= {"ssm_multipliers": [0.5, 1.5, 0.8, 1.2, 0.9]}
_CONFIGS = {
    "mamba2": ("mamba2", {"num_hidden_layers": 1, "num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 8}),
    "bamba": ("bamba", _ATTENTION | _MAMBA | {"num_hidden_layers": 2, "attn_layer_indices": [1]}),
    "zamba2": (
        "zamba2",
        _ATTENTION
        | {"num_hidden_layers": 1, "layers_block_type": ["hybrid"], "n_mamba_heads": 4, "mamba_ngroups": 2}
        | {"mamba_d_state": 8, "chunk_size": 4, "adapter_rank": 2, "time_step_min": 0.1, "time_step_max": 0.2},
    ),
    "granite": (
        "granitemoehybrid",
        _ATTENTION
        | _MAMBA
        | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "num_local_experts": 0}
        | {"shared_intermediate_size": 16},
    ),
    "nemotron_h": (
        "nemotron_h",
        _ATTENTION
        | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2}
        | {"ssm_state_size": 8, "chunk_size": 4, "head_dim": 8},
    ),
    "falcon_h1": ("falcon_h1", _FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
    "falcon_h1_without_norm": ("falcon_h1", _FALCON | {"mamba_rms_norm": False}),
}
ARCHITECTURES = list(_CONFIGS)
MODULES = {f"transformers.models.{kind}.modeling_{kind}" for kind, _ in _CONFIGS.values()}


def torch_path(modeling):
    """Within this context a module of transformers runs its own torch code, even if mamba_ssm is installed."""
    names = [f"mamba2_{name}" for name in ("chunk_scan", "selective_state_update", "split_conv1d_scan_combined")]
    names += ["causal_conv1d_fn", "causal_conv1d_update"]
    return mock.patch.multiple(modeling, **{name: inspect.unwrap(getattr(modeling, name)) for name in names})


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def tiny_model(architecture, device="cpu", **changes):
    kind, sizes = _CONFIGS[architecture]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "pad_token_id": 0, "eos_token_id": None} | sizes | changes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    with torch.no_grad():  # as initialised, the mixer and its state would hardly show in the logits
        for mixer in mixers(model):
            for name, parameter in mixer.named_parameters():
                parameter.normal_(-1 if name in ("dt_bias", "A_log") else 0, 0.5)
    return model.to(device).eval()
