"""How much block FP8, int8 and int4 KV caches change a real model's attention.

    python examples/kv_quality.py --model HuggingFaceTB/SmolLM2-135M-Instruct --file LICENSE --out kv-quality

The model reads the text. Every position's query then attends under a causal mask, in every layer and head, to the cache
as it is and as each codec gives it back. This needs torch, transformers and matplotlib. Without a GPU it runs on the
simulator, which is practical only with --max-tokens 16 or so.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, AutoTokenizer

from opspec import ops

FIELDS = ("reconstruction_mse", "attention_tv", "attention_kl", "topk_attention_agreement", "value_aggregation_mse")


def record_attention(model, token_ids):
    """Return the queries [layer, kv_head, G, T, D], and the keys and values [layer, kv_head, T, D]."""
    layers = []

    def recording(module, query, keys, values, mask, *, scaling=None, sliding_window=None, **options):
        _, kv_heads, tokens, width = keys.shape
        if sliding_window is not None and tokens > sliding_window:
            raise ValueError(f"this model attends to only {sliding_window} tokens; pass --max-tokens {sliding_window}")
        rescale = 1 if scaling is None else scaling * width**0.5  # compare_attention divides by sqrt(D)
        layers.append((rescale * query[0].unflatten(0, (kv_heads, -1)), keys[0], values[0]))
        return AttentionInterface()["sdpa"](module, query, keys, values, mask, scaling=scaling, **options)

    AttentionInterface.register("recording", recording)
    AttentionMaskInterface.register("recording", AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("recording")
    with torch.no_grad():
        model(token_ids, use_cache=False)
    if not layers:
        raise ValueError("this model does not use transformers' attention interface, so nothing could be recorded")
    return [torch.stack(arrays) for arrays in zip(*layers, strict=True)]


def through_block_fp8(cache):
    """e4m3 codes, with one scale for each 128 tokens of a head (and each 128 columns)."""
    return ops.block_dequant(*ops.fused_stack_quant(cache, keep_stack=True), dtype=cache.dtype)


def through_integers(cache, bits):
    """Symmetric integers, with one scale for each token of a head."""
    step = cache.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / (2 ** (bits - 1) - 1)
    return (cache / step).round() * step


CODECS = {
    "fp8": through_block_fp8,
    "int8": lambda cache: through_integers(cache, 8),
    "int4": lambda cache: through_integers(cache, 4),
}


def compare_layer(codec, query, keys, values, top_k):
    """The query at position t sees t + 1 tokens. All G x T queries of a KV head go in as one group."""
    kv_heads, group, tokens, _ = query.shape
    causal = torch.arange(1, tokens + 1, device=query.device).repeat(kv_heads, group)
    return ops.compare_attention(query.flatten(1, 2), keys, codec(keys), values, codec(values), top_k, lengths=causal)


def compare_codecs(query, keys, values, top_k):
    """A report for each codec, [layer, kv_head, G], of the means over positions. Going by layers bounds the scratch."""
    reports = {}
    for name, codec in CODECS.items():
        layers = [compare_layer(codec, *arrays, top_k) for arrays in zip(query, keys, values, strict=True)]
        metrics = [field for field, value in vars(layers[0]).items() if isinstance(value, np.ndarray)]
        stacked = {field: np.reshape([getattr(one, field) for one in layers], query.shape[:-1]) for field in metrics}
        reports[name] = dataclasses.replace(layers[0], **{field: each.mean(-1) for field, each in stacked.items()})
    return reports


def summary_table(reports):
    lines = ["| codec | " + " | ".join(FIELDS) + " | worst attention_tv |", "|---" * (len(FIELDS) + 2) + "|"]
    for name, report in reports.items():
        means = " | ".join(f"{getattr(report, field).mean():.3g}" for field in FIELDS)
        by_head = report.attention_tv.reshape(len(report.attention_tv), -1)
        layer, head = np.unravel_index(by_head.argmax(), by_head.shape)
        lines.append(f"| {name} | {means} | {by_head.max():.3g} (layer {layer}, head {head}) |")
    return "\n".join(lines)


def heat_map(reports, title):
    """One panel for each codec, on one colour scale. White lines part the groups that share a KV head."""
    distances = np.stack([report.attention_tv for report in reports.values()])
    _, layers, kv_heads, group = distances.shape
    scale = LogNorm(1e-3, 1, clip=True)
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(1, len(reports), sharey=True)
    for panel, name, distance in zip(panels, reports, distances, strict=True):
        cells = distance.reshape(layers, -1).clip(min=scale.vmin)
        image = panel.imshow(cells, norm=scale, cmap="magma_r", aspect="auto", interpolation="nearest")
        for boundary in range(1, kv_heads if group > 1 else 0):
            panel.axvline(boundary * group - 0.5, color="white", linewidth=2)
        panel.set(title=f"{name}: mean {distance.mean():.2g}", xlabel="query head")
        panel.locator_params(integer=True)
    panels[0].set_ylabel("layer")
    figure.colorbar(image, ax=panels, extend="min", label="attention_tv: the share of attention that moves")
    figure.suptitle(title)
    return figure


def write_results(reports, title, folder):
    picture = heat_map(reports, title)
    folder.mkdir(parents=True, exist_ok=True)
    for name, report in reports.items():
        (folder / f"{name}.json").write_text(report.to_json(indent=1) + "\n")
        (folder / f"{name}.txt").write_text(f"{report}\n")
    (folder / "summary.md").write_text(f"{title}\n\n{summary_table(reports)}\n")
    picture.savefig(folder / "heat_map.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", help="the text itself")
    source.add_argument("--file", type=Path, help="a file that holds the text")
    parser.add_argument("--max-tokens", type=int, default=512, help="read no more than this (default: 512)")
    parser.add_argument("--top-k", type=int, default=16)
    parser.add_argument("--out", type=Path, default=Path("kv-quality"), help="the folder to write to")
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        text = options.file.read_text(encoding="utf-8") if options.file else options.text
        if not text.strip():
            raise ValueError("the text is empty")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        token_ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=options.max_tokens).input_ids
        model = AutoModel.from_pretrained(options.model, dtype=torch.float32).to(device)
        reports = compare_codecs(*record_attention(model, token_ids.to(device)), options.top_k)
        write_results(reports, f"{options.model}, mean over {token_ids.shape[1]} positions", options.out)
    except (OSError, ValueError) as error:
        sys.exit(f"kv_quality: {error}")
    print(summary_table(reports))
    print(f"\nEach head's metrics and the heat map are in {options.out}.")


if __name__ == "__main__":
    main()
