"""Tokens a second of a whole Mamba-2 model of 2.7B random weights in transformers: python -m benchmarks.mamba2_model"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.families.mamba.mixer import SIZES
from benchmarks.peers import replayed
from opspec.integrations.transformers import kernelize


def report(label: str, tokens: int, function: Callable[[], object], repeats: int) -> None:
    """By the wall clock, so host time counts."""
    function()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - started) / repeats
    print(f"{label}: {tokens / seconds:,.0f} tokens a second, {1000 * seconds:.1f} ms a call", flush=True)


@torch.no_grad()
def inference(model: Any, tokens: torch.Tensor) -> None:
    label = f"prefill of {list(tokens.shape)}"
    report(label, tokens.numel(), lambda: model(tokens, use_cache=True, logits_to_keep=1), 3)
    for batch in (1, 64):
        decoding(model, tokens.flatten()[:batch, None])


def decoding(model: Any, token: torch.Tensor) -> None:
    output = model(token, use_cache=True)
    cache = {name: value for name, value in output.items() if name.startswith("cache")}

    def step() -> None:
        token.copy_(model(token, use_cache=True, **cache).logits.argmax(-1))

    report(f"decoding, batch {len(token)}", len(token), step, 10)
    report(f"decoding, batch {len(token)}, as a CUDA graph", len(token), replayed(step), 20)


def training(model: Any, tokens: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    report(f"a training step on {list(tokens.shape)}", tokens.numel(), step, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="the 2.7B model has 64")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and a build of torch for CUDA")
    config = transformers.Mamba2Config(num_hidden_layers=options.layers, tie_word_embeddings=True, **SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = torch.randint(config.vocab_size, (4, 4096), device="cuda")
    inference(kernelize(model), tokens)
    training(model, tokens[:1])


if __name__ == "__main__":
    main()
