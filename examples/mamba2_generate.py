"""Generate text with a Mamba-2 or hybrid model on opspec's kernels, and compare the logits with transformers' own.

    python examples/mamba2_generate.py AntonV/mamba2-130m-hf --prompt "The capital of France is"

Without a GPU the kernels run on the simulator, which suits only a tiny model.
"""

import argparse
import copy
import inspect
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from opspec import ArgumentError
from opspec.integrations.transformers import kernelize

# The largest difference that passes, as a share of the largest logit. Each layer rounds to the model's dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def torch_path(model: Any) -> Any:
    """Within this context the model runs transformers' torch code, even if mamba_ssm is installed."""
    modeling = sys.modules[type(model).__module__]
    names = ("causal_conv1d_fn", "causal_conv1d_update", "mamba2_chunk_scan", "mamba2_selective_state_update")
    return mock.patch.multiple(modeling, **{name: inspect.unwrap(getattr(modeling, name)) for name in names})


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, count: int, forced: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Prefill, then decode `count` tokens: the likeliest ones, or those of `forced`. Returns them, and every logit."""
    output = model(prompt, use_cache=True)
    cache = next(
        name for name in ("cache", "cache_params", "past_key_values") if name in output
    )  # by version and model
    tokens, logits = [], [output.logits]
    for i in range(count):
        tokens.append(logits[-1][:, -1:].argmax(-1) if forced is None else forced[:, i : i + 1])
        output = model(tokens[-1], use_cache=True, **{cache: output[cache]})
        logits.append(output.logits)
    return torch.cat(tokens, 1), torch.cat(logits, 1).float()


def compare(model: Any, prompt: Tensor, count: int) -> tuple[Tensor, dict[str, float]]:
    """Return our tokens, and how far our logits are from the torch path's on the same tokens."""
    tokens, ours = generate(kernelize(copy.deepcopy(model)), prompt, count)
    with torch_path(model):
        _, theirs = generate(model, prompt, count, forced=tokens)
    prefill, decoding = ((ours - theirs).abs() / theirs.abs().max()).split([prompt.shape[1], count], dim=1)
    return tokens, {"prefill": float(prefill.max()), "decoding": float(decoding.max())}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a model with Mamba-2 layers: its name on the hub, or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
        model = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=dtype).to(device).eval()
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.checkpoint}: {error}")
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)
    if prompt.numel() == 0:
        parser.error("the prompt has no tokens")

    torch.backends.cudnn.allow_tf32 = False  # it would turn f32's rounding differences into tf32's
    try:
        tokens, differences = compare(model, prompt, options.tokens)
    except ArgumentError as error:
        parser.error(str(error))
    print(options.prompt + tokenizer.decode(tokens[0]))
    for phase, difference in differences.items():
        print(f"{phase}: the logits differ from the torch path's by {difference:.1e} of the largest")
    if all(difference <= TOLERANCE[dtype] for difference in differences.values()):
        return 0
    print(f"That is more than {TOLERANCE[dtype]:.0e}.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
