"""A whole layer of the 2.7B model in transformers, after `kernelize`, beside its two projections alone."""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import Bar, Case, Contest
from benchmarks.families.mamba.ssd_training import tuning
from benchmarks.peers import Peer, agrees_with, imported, replayed

SIZES = {"hidden_size": 2560, "num_heads": 80, "head_dim": 64, "state_size": 128, "n_groups": 1, "vocab_size": 50288}
TOLERANCE = 0.02  # of the norm of each result, against transformers' torch path in f32


def _fused(mixer: Any, hidden: Tensor) -> Tensor:
    """The layer as mamba_ssm trains it. That needs causal-conv1d, which has to be built."""
    imported("causal_conv1d", "causal_conv1d_fn")
    fused = imported("mamba_ssm.ops.triton.ssd_combined", "mamba_split_conv1d_scan_combined")
    norm, conv = mixer.norm, mixer.conv1d
    options = {"rmsnorm_weight": norm.weight, "rmsnorm_eps": norm.variance_epsilon, "norm_before_gate": False}
    parameters = (conv.weight[:, 0], conv.bias, mixer.dt_bias, -mixer.A_log.float().exp(), mixer.D)
    return mixer.out_proj(fused(mixer.in_proj(hidden), *parameters, 256, headdim=mixer.head_dim, **options))


def _with_our_convolution(mixer: Any, hidden: Tensor) -> Tensor:
    """The layer on mamba_ssm's scan and norm, which need nothing built. Autograd joins the parts."""
    from opspec.integrations.mamba_ssm import causal_conv1d_fn

    scan = imported("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    norm = imported("mamba_ssm.ops.triton.layernorm_gated", "rmsnorm_fn")
    heads, inner, eps = mixer.num_heads, mixer.intermediate_size, mixer.norm.variance_epsilon
    projected, A, conv = mixer.in_proj(hidden), -mixer.A_log.float().exp(), mixer.conv1d
    z, inputs, dt = projected.split([inner, mixer.conv_dim, heads], dim=-1)
    convolved = causal_conv1d_fn(inputs.mT, conv.weight.squeeze(1), conv.bias, activation="silu").mT
    x, B, C = convolved.split([inner, mixer.ssm_state_size, mixer.ssm_state_size], dim=-1)
    x, B, C = x.unflatten(-1, (heads, -1)), B[:, :, None], C[:, :, None]
    y = scan(x, dt, A, B, C, 256, mixer.D, dt_bias=mixer.dt_bias, dt_softplus=True)
    return mixer.out_proj(norm(y.flatten(2), mixer.norm.weight, None, z, eps, None, False))


def _contest(batch: int, length: int, training: bool) -> Contest:
    from transformers.models.mamba2 import modeling_mamba2

    from opspec.integrations.transformers import kernelize
    from tests.integrations.models import torch_path

    with torch.device("cuda"):
        config = modeling_mamba2.Mamba2Config(num_hidden_layers=1, chunk_size=64, **SIZES)
        plain: Any = modeling_mamba2.Mamba2Mixer(config, 0).bfloat16()
    mixer = kernelize(copy.deepcopy(plain))
    hidden, grad_output = torch.randn(2, batch, length, mixer.hidden_size, dtype=torch.bfloat16, device="cuda")
    between = torch.randn(batch, length, mixer.intermediate_size, dtype=torch.bfloat16, device="cuda")
    grad_projected = mixer.in_proj(hidden).detach()

    def run(layer: Callable[[Tensor], Tensor], hidden: Tensor = hidden, owner: Any = mixer) -> Sequence[Tensor]:
        with torch.set_grad_enabled(training):
            output = layer(leaf := hidden.detach().requires_grad_(training))
        if not training:
            return [output]
        gradient = grad_output[: len(hidden), : hidden.shape[1]].to(hidden.dtype)
        return [output, *torch.autograd.grad(output, [leaf, *owner.parameters()], gradient)]

    def projections() -> None:
        weights = [mixer.in_proj.weight, mixer.out_proj.weight]
        inputs = [array.detach().requires_grad_(training) for array in (hidden, between)]
        with torch.set_grad_enabled(training):
            results = [functional.linear(*pair) for pair in zip(inputs, weights, strict=True)]
        if training:
            torch.autograd.grad(results, inputs + weights, [grad_projected, grad_output])

    def check() -> None:
        part = hidden[:1, :1024]  # the torch path takes too much memory for the whole
        with torch_path(modeling_mamba2):
            pairs = zip(run(mixer, part), run(plain.float(), part.float(), plain), strict=True)
        errors = [float((ours - exact).detach().norm() / exact.detach().norm()) for ours, exact in pairs]
        if not all(error <= TOLERANCE for error in errors):
            raise AssertionError(f"the errors against the torch path in f32 are {errors}, above {TOLERANCE}")

    same = agrees_with(ours := partial(run, mixer), tolerance=3 * TOLERANCE)
    layers = {"mamba_ssm with causal-conv1d": _fused, "mamba_ssm with our convolution": _with_our_convolution}
    peers = {name: Peer(partial(replayed, partial(run, partial(layer, mixer))), same) for name, layer in layers.items()}
    flops = 2 * batch * length * (mixer.in_proj.weight.numel() + mixer.out_proj.weight.numel()) * (1 + 2 * training)
    return Contest(ours, check, peers, 2 * hidden.nbytes, flops, yardsticks={"its projections": projections})


def _case(label: str, training: bool, bar: float, goal: float) -> Case:
    prepare, against = partial(_contest, 4, 4096, training), Bar("its projections", 1 / bar, 1 / goal)
    label = f"a 2.7B layer, {label}, bf16, batch 4, L 4096"
    return Case("kernelize", label, "headline", prepare, against, tuning=tuning(64, 128, torch.bfloat16))


CASES = [_case("prefill", False, 1.35, 1.2), _case("forward and backward", True, 1.55, 1.3)]
if importlib.util.find_spec("transformers") is None:
    CASES = []
