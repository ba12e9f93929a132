"""Turn a Hugging Face model into the block-FP8 checkpoint that vLLM and transformers load.

    python examples/quantize_checkpoint.py HuggingFaceTB/SmolLM2-1.7B-Instruct smollm2-fp8

Each linear layer's `weight` becomes e4m3 codes, with a `weight_scale_inv` for every 128 x 128 block. A layer that
either loader would then misread stays as it is, and the reason is printed. It needs torch, transformers and
safetensors, and uses a GPU if torch has one. The result is built beside its destination and renamed when whole, so it
is never half written.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from rich.progress import Progress
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers import AutoHfQuantizer

from opspec import Error
from opspec.ops import block_dequant, fused_stack_quant

INDEX = "model.safetensors.index.json"
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*")  # the tokenizer and the like
# Routers need their precision, and Mamba reads dt_proj's weight without calling the layer.
SENSITIVE = re.compile(r"(^|\.)(gate|router|shared_expert_gate|dt_proj)(\.|$)")
EXPERTS = re.compile(r".*?\.experts(?=\.)")  # both loaders hold all the experts of a layer in one module
FUSED = (  # vLLM joins each of these sets of layers into one matrix
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
HALVED = ("gate_up_proj", "input_linear")  # stored already joined, as two halves
QKV = ("qkv_proj", "query_key_value", "Wqkv")
PARTIAL = "a side is not a multiple of 128, and vLLM and transformers refuse or misread partial blocks"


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


def empty_model(source: Path) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(source)
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    if architecture is None:
        raise Refusal(
            f"transformers does not know the architecture {config.architectures}, so its layers cannot be told apart."
        )
    with torch.device("meta"):
        return architecture(config)


def locator(model: transformers.PreTrainedModel, quantizer: object = None) -> Callable[[str], tuple[str, list]]:
    """A function from a stored tensor's name to the model's name for it, and the steps that convert it on load."""
    mapping, state = get_model_conversion_mapping(model, hf_quantizer=quantizer), model.state_dict()
    renamings, converters = ([t for t in mapping if isinstance(t, kind)] for kind in (WeightRenaming, WeightConverter))
    steps = {pattern: converter.operations for converter in converters for pattern in converter.source_patterns}

    def locate(key: str) -> tuple[str, list]:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        return (key, []) if name not in state and key in state else (name, steps.get(pattern, []))

    return locate


def module_of(name: str) -> str:
    return experts[0] if (experts := EXPERTS.match(name)) else name.rpartition(".")[0]


def part_sizes(model: transformers.PreTrainedModel, key: str, shape: list[int]) -> list[int]:
    """The rows of each layer within a matrix that joins several. vLLM starts new blocks for each."""
    leaf, config = module_of(key).rpartition(".")[2], model.config.get_text_config()
    if leaf in QKV:
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return [shape[0] * count // (heads + 2 * kv_heads) for count in (heads, kv_heads)]
    return [shape[0] // 2] if leaf in HALVED else []


def judge(model: transformers.PreTrainedModel, shapes: dict[str, list[int]]) -> dict[tuple[str, ...], str | None]:
    """Sort the stored matrices into sets that must share a precision. Give each a reason to stay, if it has one."""
    locate, modules = locator(model), dict(model.named_modules())
    multimodal = model.config.get_text_config() is not model.config
    language = set((model.get_decoder() if multimodal else model).modules())
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    kept_wide = model._keep_in_fp32_modules or ()

    def objection(key: str) -> str | None:
        name, steps = locate(key)
        module, is_expert = modules.get(module_of(name)), bool(EXPERTS.match(name))
        if is_expert and not (steps and len(shapes[key]) == 2 and key.endswith(".weight")):
            return "the experts are not stored as one matrix each"
        if not is_expert and not (type(module) is torch.nn.Linear and name.endswith(".weight")):
            return "it is not a torch.nn.Linear, as with embeddings and GPT-2's Conv1D"
        if module is model.get_output_embeddings() or name in tied:
            return "it is the output head, or shares its weight"
        if SENSITIVE.search(key) or any(part in name for part in kept_wide):
            return "it is a router, or the model needs its precision"
        if module not in language:
            return "it is outside the language model"
        if steps and not (is_expert and all(type(step) in (MergeModulelist, Concatenate) for step in steps)):
            return "transformers rearranges it while loading"
        return PARTIAL if any(size % 128 for size in (*shapes[key], *part_sizes(model, key, shapes[key]))) else None

    sets = defaultdict(list)
    for key in (key for key, shape in shapes.items() if len(shape) >= 2):
        parent, _, leaf = module_of(key).rpartition(".")
        fused = next((names for names in FUSED if leaf in names), leaf)
        sets[module_of(name) if EXPERTS.match(name := locate(key)[0]) else (parent, fused)].append(key)
    return {tuple(keys): next(filter(None, map(objection, keys)), None) for keys in sets.values()}


def choose(sets: dict[tuple[str, ...], str | None], only: re.Pattern[str]) -> set[str]:
    """Return the names of the tensors to quantise, and print why the others are left."""
    chosen, left = set(), Counter()
    for keys, objection in sets.items():
        matches = {bool(only.search(layer)): layer for layer in (key.removesuffix(".weight") for key in keys)}
        if len(matches) == 2 and not objection:
            raise Refusal(
                f"--layers matches {matches[True]} but not {matches[False]}. They are fused when loaded, so they must "
                "have one precision: match both or neither."
            )
        if reason := objection if True in matches else "--layers does not match it":
            left[reason] += len(keys)
        else:
            chosen.update(keys)
    reasons = "\n".join(f"{count:6} because {reason}" for reason, count in left.most_common())
    if not chosen:
        raise Refusal(f"No weight can be quantised:\n{reasons}")
    if left:
        print(f"Weights that stay as they are:\n{reasons}")
    return chosen


def quantization_config(model: transformers.PreTrainedModel, shapes: dict[str, list[int]], chosen: set[str]) -> dict:
    """Loaders expect FP8 in every layer that is not listed. vLLM goes by stored names, and transformers by its own."""
    locate = locator(model)
    layers = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) or n.endswith(".experts")}
    layers -= {module_of(locate(key)[0]) for key in chosen}
    layers |= {module_of(key) for key, shape in shapes.items() if len(shape) == 2 and key not in chosen} - {""}
    layers = {name for name in layers if not any(key.startswith(f"{name}.") for key in chosen)}  # it would cover them
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted(layers),
        "ignored_layers": sorted(layers),
    }


def rehearse_loading(model: transformers.PreTrainedModel, config: dict, chosen: set[str]) -> None:
    """Let transformers put its FP8 layers into the empty model, and require that they want just the scales we have."""
    quantizer = AutoHfQuantizer.from_config(transformers.FineGrainedFP8Config.from_dict(config), pre_quantized=True)
    quantizer.preprocess_model(model)
    locate = locator(model, quantizer)
    wanted = {name for name in model.state_dict() if name.endswith("_scale_inv")}
    if differing := wanted ^ {locate(f"{key}_scale_inv")[0] for key in chosen}:
        name = min(differing)
        raise Refusal(f"transformers would {'not find' if name in wanted else 'ignore'} the scales {name}.")


def quantise(name: str, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Return the codes, the scales, and the relative error of the restored weight."""
    weight = weight.cuda() if torch.cuda.is_available() else weight
    if not weight.isfinite().all():
        raise Refusal(f"{name} has NaN or infinite weights.")
    q, scale = fused_stack_quant([weight])
    difference = block_dequant(q, scale, dtype=torch.float32) - weight
    return q.cpu(), scale.cpu(), (difference.norm() / weight.float().norm().clamp(min=1e-30)).item()


def convert(source: Path, target: Path, only: re.Pattern[str]) -> dict[str, float]:
    """Fill the empty folder `target`, and return each quantised layer's error."""
    if not (source / "config.json").is_file():
        raise Refusal(f"{source} has no config.json.")
    config = read_object(source / "config.json")
    if config.get("quantization_config"):
        raise Refusal(f"{source} is quantised already.")
    shards, model, shapes = shards_of(source), empty_model(source), {}
    for shard in shards:
        with safe_open(shard, "pt") as file:
            shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 - it is not a dict
    chosen = choose(judge(model, shapes), only)
    config["quantization_config"] = quantization_config(model, shapes, chosen)
    rehearse_loading(model, config["quantization_config"], chosen)

    errors, weight_map, total_size = {}, {}, 0
    with Progress(transient=True) as progress:
        task = progress.add_task("Quantising", total=len(chosen))
        for shard in shards:
            tensors = load_file(shard)
            for key in sorted(chosen & tensors.keys()):
                layer = key.removesuffix(".weight")
                tensors[key], tensors[f"{key}_scale_inv"], errors[layer] = quantise(key, tensors[key])
                print(f"{layer:60} {shapes[key]!s:>16}  error {errors[layer]:.2%}")
                progress.advance(task)
            save_file(tensors, target / shard.name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, shard.name)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
    for companion in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(companion, target / companion.name)
    if (source / INDEX).is_file():
        (target / INDEX).write_text(
            json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2)
        )
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return errors


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model's name on Hugging Face, or a folder of safetensors with its config.json")
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--layers", default="", metavar="REGEX", help="quantise only the layers whose names match")
    parser.add_argument("--whole-blocks", action="store_true", help="quantise only whole blocks, as is always done")
    options = parser.parse_args(arguments)
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    try:
        only, source = re.compile(options.layers), fetch(options.model)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{options.out.name}-", dir=options.out.parent) as room:
            unfinished = Path(room) / "checkpoint"
            unfinished.mkdir()
            errors = convert(source, unfinished, only)
            unfinished.rename(options.out)
    except (Refusal, Error, OSError, SafetensorError, ValueError, re.error) as error:
        sys.exit(f"Nothing was written. {error}")
    worst = max(errors, key=errors.__getitem__)
    mean = sum(errors.values()) / len(errors)
    print(f"Wrote {options.out}: {len(errors)} layers, mean error {mean:.2%}, worst {errors[worst]:.2%} in {worst}.")


if __name__ == "__main__":
    main()
