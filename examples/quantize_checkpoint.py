"""Turn a Hugging Face model into the block-FP8 checkpoint that vLLM and transformers load.

    python examples/quantize_checkpoint.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8

Each linear layer's `weight` becomes e4m3 codes, with a `weight_scale_inv` for every 128 x 128 block. Embeddings, norms,
routers and the output head stay as they are. It needs torch, transformers and safetensors, and uses a GPU if torch has
one. The result is built beside its destination and renamed when whole, so it is never half written.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from opspec import Error
from opspec.ops import block_dequant, fused_stack_quant

INDEX = "model.safetensors.index.json"
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*")  # the tokenizer and the like
ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
EXPERT = re.compile(r"\.experts\.\d+\.\w+$")  # stored one by one, though transformers fuses them into one module
RAGGED = (
    "{} layers end in partial blocks. The format allows that, but where transformers dequantises on load, as it does "
    "without an FP8 GPU, it refuses or misreads them. --whole-blocks leaves such layers alone."
)


class Refusal(Exception):
    """Why this checkpoint cannot be converted."""


def fetch(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=["*.safetensors", *COMPANIONS], ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        raise Refusal(f"{model} is not a folder, and could not be downloaded: {error}") from None


def read_object(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Refusal(f"{path} is not a JSON object: {error}") from None


def shards_of(source: Path) -> list[Path]:
    if (source / INDEX).is_file():
        if not (names := read_object(source / INDEX).get("weight_map")):
            raise Refusal(f"{source / INDEX} has no weight_map.")
        return [source / Path(name).name for name in sorted(set(names.values()))]
    if not (shards := sorted(source.glob("*.safetensors"))):
        raise Refusal(f"{source} has no .safetensors files.")
    return shards


def linear_layers(source: Path) -> tuple[set[str], set[str]]:
    """Return the names of the model's linear layers, and of those among them that are its output head."""
    config = transformers.AutoConfig.from_pretrained(source)
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    if architecture is None:
        raise Refusal(
            f"transformers does not know the architecture {config.architectures}, so its layers cannot be told apart."
        )
    with torch.device("meta"):
        model = architecture(config)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    return set(layers), {name for name, module in layers.items() if module is model.get_output_embeddings()}


def quantise(name: str, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Return the codes, the scales, and the relative error of the restored weight."""
    weight = weight.cuda() if torch.cuda.is_available() else weight
    if not weight.isfinite().all():
        raise Refusal(f"{name} has NaN or infinite weights.")
    q, scale = fused_stack_quant([weight])
    difference = block_dequant(q, scale, dtype=torch.float32) - weight
    return q.cpu(), scale.cpu(), (difference.norm() / weight.float().norm().clamp(min=1e-30)).item()


def convert(source: Path, target: Path, only: re.Pattern[str], whole_blocks: bool) -> dict[str, float]:
    """Fill the empty folder `target`, and return each quantised layer's error."""
    if not (source / "config.json").is_file():
        raise Refusal(f"{source} has no config.json.")
    config = read_object(source / "config.json")
    if config.get("quantization_config"):
        raise Refusal(f"{source} is quantised already.")
    shards, (linear, heads) = shards_of(source), linear_layers(source)
    errors, left_alone, weight_map, total_size, ragged = {}, set(), {}, 0, 0
    with Progress(transient=True) as progress:
        task = progress.add_task("Quantising", total=sum(shard.stat().st_size for shard in shards))
        for shard in shards:
            tensors = {}
            with safe_open(shard, "pt") as file:
                for key in file.keys():  # noqa: SIM118 - it is not a dict
                    tensor, layer = file.get_tensor(key), key.removesuffix(".weight")
                    tensors[key] = tensor
                    is_matrix = key.endswith(".weight") and tensor.ndim == 2
                    is_linear = (
                        (layer in linear or EXPERT.search(layer)) and layer not in heads and not ROUTER.search(layer)
                    )
                    is_ragged = any(size % 128 for size in tensor.shape)
                    if is_matrix and is_linear and only.search(layer) and not (whole_blocks and is_ragged):
                        ragged += is_ragged
                        tensors[key], tensors[f"{key}_scale_inv"], errors[layer] = quantise(key, tensor)
                        print(f"{layer:60} {list(tensor.shape)!s:>16}  error {errors[layer]:.2%}")
                    elif is_matrix:
                        left_alone.add(layer)
                    progress.advance(task, tensor.nbytes)
            save_file(tensors, target / shard.name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, shard.name)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
    if not errors:
        raise Refusal("No linear layer was found to quantise.")
    for companion in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(companion, target / companion.name)
    if (source / INDEX).is_file():
        (target / INDEX).write_text(
            json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2)
        )
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted(left_alone | (linear - errors.keys())),
    }
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if ragged:
        print(RAGGED.format(ragged))
    return errors


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model's name on Hugging Face, or a folder of safetensors with its config.json")
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--layers", default="", metavar="REGEX", help="quantise only the layers whose names match")
    parser.add_argument("--whole-blocks", action="store_true", help="leave alone layers not a multiple of 128 in size")
    options = parser.parse_args(arguments)
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    try:
        only, source = re.compile(options.layers), fetch(options.model)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{options.out.name}-", dir=options.out.parent) as room:
            unfinished = Path(room) / "checkpoint"
            unfinished.mkdir()
            errors = convert(source, unfinished, only, options.whole_blocks)
            unfinished.rename(options.out)
    except (Refusal, Error, OSError, SafetensorError, ValueError, re.error) as error:
        sys.exit(f"Nothing was written. {error}")
    worst = max(errors, key=errors.__getitem__)
    mean = sum(errors.values()) / len(errors)
    print(f"Wrote {options.out}: {len(errors)} layers, mean error {mean:.2%}, worst {errors[worst]:.2%} in {worst}.")


if __name__ == "__main__":
    main()
