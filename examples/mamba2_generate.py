"""Generate text with transformers' Mamba-2 model on opspec's kernels, and compare the logits with its own torch path.

    python examples/mamba2_generate.py AntonV/mamba2-130m-hf --prompt "The capital of France is"

Without a GPU the kernels run on the simulator, which suits only a tiny model.
"""

import argparse
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, Mamba2ForCausalLM
from transformers.models.mamba2 import modeling_mamba2

from opspec.ops import ssd_scan, ssd_step

# The largest difference that passes, as a share of the largest logit. Each layer rounds to the model's dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    z: Tensor | None = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    **_: Any,  # the chunk size, which is ours to choose, and the model's other keywords
) -> Any:
    """Prefill, with the arguments of `mamba_chunk_scan_combined`."""
    initial = None if initial_states is None else initial_states.float()
    y, final = ssd_scan(
        x,
        dt,
        A,
        B,
        C,
        D,
        z=z,
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        dt_limit=tuple(dt_limit),
        initial_state=initial,
    )
    return (y, final) if return_final_states else y


def state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    dt_softplus: bool,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    """Decoding, with the arguments of `selective_state_update`, which repeats each head's values over its channels."""
    dt, A, D, dt_bias = dt[..., 0], A[:, 0, 0], D[:, 0], dt_bias[:, 0]
    return ssd_step(state, x, dt, A, B, C, D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus)


@contextmanager
def _model_runs_on(scan: Callable[..., Any], step: Callable[..., Any]) -> Iterator[None]:
    before = modeling_mamba2.mamba2_chunk_scan, modeling_mamba2.mamba2_selective_state_update
    modeling_mamba2.mamba2_chunk_scan, modeling_mamba2.mamba2_selective_state_update = scan, step
    try:
        yield
    finally:
        modeling_mamba2.mamba2_chunk_scan, modeling_mamba2.mamba2_selective_state_update = before


def opspec_kernels() -> Any:
    """Within this context, every Mamba-2 model of transformers runs on opspec. For inference only."""
    return _model_runs_on(chunk_scan, state_update)


def torch_path() -> Any:
    """Within this context, it runs on its own torch code, even if mamba_ssm is installed."""
    functions = modeling_mamba2.mamba2_chunk_scan, modeling_mamba2.mamba2_selective_state_update
    return _model_runs_on(*map(inspect.unwrap, functions))


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, count: int, forced: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Prefill, then decode `count` tokens: the likeliest ones, or those of `forced`. Returns them, and every logit."""
    cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "cache_params"  # its older name
    output = model(prompt, use_cache=True)
    tokens, logits = [], [output.logits]
    for i in range(count):
        tokens.append(logits[-1][:, -1:].argmax(-1) if forced is None else forced[:, i : i + 1])
        output = model(tokens[-1], use_cache=True, **{cache: output[cache]})
        logits.append(output.logits)
    return torch.cat(tokens, 1), torch.cat(logits, 1).float()


def compare(model: Any, prompt: Tensor, count: int) -> tuple[Tensor, dict[str, float]]:
    """Return our tokens, and how far our logits are from the torch path's on the same tokens."""
    with opspec_kernels():
        tokens, ours = generate(model, prompt, count)
    with torch_path():
        _, theirs = generate(model, prompt, count, forced=tokens)
    prefill, decoding = ((ours - theirs).abs() / theirs.abs().max()).split([prompt.shape[1], count], dim=1)
    return tokens, {"prefill": float(prefill.max()), "decoding": float(decoding.max())}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a Mamba-2 model in transformers' format: its name on the hub, or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not hasattr(modeling_mamba2, "mamba2_chunk_scan"):
        parser.error("this version of transformers is too old: install 5.17 or later")

    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
        model = Mamba2ForCausalLM.from_pretrained(options.checkpoint, dtype=dtype).to(device).eval()
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.checkpoint}: {error}")
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)
    if prompt.numel() == 0:
        parser.error("the prompt has no tokens")

    torch.backends.cudnn.allow_tf32 = False  # it would turn f32's rounding differences into tf32's
    tokens, differences = compare(model, prompt, options.tokens)
    print(options.prompt + tokenizer.decode(tokens[0]))
    for phase, difference in differences.items():
        print(f"{phase}: the logits differ from the torch path's by {difference:.1e} of the largest")
    if all(difference <= TOLERANCE[dtype] for difference in differences.values()):
        return 0
    print(f"That is more than {TOLERANCE[dtype]:.0e}.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
