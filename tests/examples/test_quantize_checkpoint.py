import copy
import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from safetensors.torch import load_file  # noqa: E402
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer  # noqa: E402

from examples.quantize_checkpoint import main  # noqa: E402

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 50, **HEADS}
VISION = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
MAMBA = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8}


def saved(folder, architecture="LlamaForCausalLM", **sizes):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    sizes = copy.deepcopy(sizes)  # a config writes its model_type into the dicts that it is given
    model = kind(kind.config_class(**(sizes if "text_config" in sizes else TEXT | sizes))).bfloat16()
    model.save_pretrained(folder / "in", max_shard_size="100KB")
    return model


def convert(folder, *options):
    main([str(folder / "in"), str(folder / "out"), *options])
    return json.loads((folder / "out/config.json").read_text())["quantization_config"]


def loaded_weights(model, folder):
    """Load the result, with no key missing or left over. Return its weights, times their scales if they have any."""
    loaded, problems = type(model).from_pretrained(folder / "out", output_loading_info=True)
    assert not any(problems.values()), problems
    state = {name: tensor.cpu() for name, tensor in loaded.state_dict().items()}
    for name in model.state_dict():
        assert (state[name].dtype == torch.float8_e4m3fn) == (f"{name}_scale_inv" in state), name
        if (scale := state.get(f"{name}_scale_inv")) is not None:
            state[name] = state[name].float() * scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
    return state


@pytest.mark.parametrize(
    ("architecture", "sizes", "layers", "quantised"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, "", "q k v o gate up down"),
        ("LlamaForCausalLM", {"num_key_value_heads": 1}, "", "o gate up down"),  # k and v end in partial blocks
        ("LlamaForCausalLM", {"intermediate_size": 192}, "", "q k v o"),
        ("Phi3ForCausalLM", {"num_key_value_heads": 1, "pad_token_id": 0}, "", "o gate_up down"),  # 128 + 64 + 64 rows
        ("MixtralForCausalLM", EXPERTS, "", "q k v o gate_up down"),
        ("MixtralForCausalLM", EXPERTS, "o_proj", "o"),
        ("Qwen3MoeForCausalLM", QWEN_EXPERTS, "experts", "gate_up down"),
        ("Qwen3MoeForCausalLM", QWEN_EXPERTS | {"moe_intermediate_size": 192}, "", "q k v o"),
        ("GraniteMoeForCausalLM", EXPERTS, "", "q k v o"),
        ("GraniteMoeHybridForCausalLM", EXPERTS | MAMBA | {"shared_intermediate_size": 64}, "", "q k v o out"),
        ("GptOssForCausalLM", EXPERTS, "", "q k v o"),
        ("Llama4ForCausalLM", EXPERTS, "attn", "q k v o"),
        ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}, "", "q k v o gate up down"),
        ("Gemma3ForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}, "mlp", "gate up down"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_restores_every_weight(architecture, sizes, layers, quantised, tmp_path, monkeypatch):
    model = saved(tmp_path, architecture, **sizes)
    convert(tmp_path, "--layers", layers)
    as_here = loaded_weights(model, tmp_path)  # without an FP8 GPU, transformers dequantises
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    as_fp8 = loaded_weights(model, tmp_path)
    assert any(name.endswith("_scale_inv") for name in as_fp8)
    for state in (as_here, as_fp8):
        changed = []
        for name, weight in model.state_dict().items():
            error = (state[name].float() - weight.float()).norm()
            assert error <= weight.float().norm() / 32, name
            changed += [name.removesuffix(".weight").split(".")[-1].removesuffix("_proj")] if error else []
        assert sorted(changed) == sorted(quantised.split())


def test_the_shards_and_the_config_are_as_vllm_reads_them(tmp_path, capsys):
    saved(tmp_path, "MixtralForCausalLM", **EXPERTS)
    config = convert(tmp_path, "--layers", "o_proj", "--whole-blocks")
    assert (config["quant_method"], config["weight_block_size"]) == ("fp8", [128, 128])
    left = ["block_sparse_moe.experts", "block_sparse_moe.gate", *(f"self_attn.{x}_proj" for x in "qkv")]
    assert {"lm_head", *(f"model.layers.0.{name}" for name in left)} <= set(config["ignored_layers"])
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    name = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    assert load_file(tmp_path / "out" / index[name])[name].dtype == torch.float32
    assert "because --layers does not match it" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("architecture", "sizes", "layers", "reason"),
    [
        ("LlamaForCausalLM", {"hidden_size": 192}, "", "7 because a side is not a multiple of 128"),
        ("LlamaForCausalLM", {}, "q_proj", r"matches \S+q_proj but not \S+[kv]_proj\. They are fused"),
        ("MixtralForCausalLM", EXPERTS, r"experts\.0", r"matches \S+experts\.0\S+ but not \S+experts\.1"),
    ],
)
def test_what_would_not_load_is_refused_with_the_reason(architecture, sizes, layers, reason, tmp_path):
    saved(tmp_path, architecture, **sizes)
    with pytest.raises(SystemExit, match=reason):
        convert(tmp_path, "--layers", layers)
    assert not (tmp_path / "out").exists()


def test_a_layer_that_transformers_would_load_without_scales_stops_the_conversion(tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setattr("examples.quantize_checkpoint.quantization_config", lambda *_: {"modules_to_not_convert": []})
    with pytest.raises(SystemExit, match=r"would not find the scales lm_head\.weight_scale_inv"):
        convert(tmp_path)


def test_a_failure_leaves_nothing_behind(tmp_path):
    model = saved(tmp_path)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = float("nan")
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    with pytest.raises(SystemExit, match=r"Nothing was written.*up_proj\.weight has NaN"):
        convert(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
