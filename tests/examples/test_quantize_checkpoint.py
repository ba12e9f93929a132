import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402

from examples.quantize_checkpoint import main  # noqa: E402


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 200, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).bfloat16()


def test_a_sharded_checkpoint_is_converted_and_restores_its_weights(model, tmp_path, capsys):
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    main([str(tmp_path / "in"), str(tmp_path / "out"), "--layers", "mlp|q_proj"])
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["activation_scheme"], config["weight_block_size"]) == (
        "fp8",
        "dynamic",
        [128, 128],
    )
    assert {"lm_head", "model.layers.0.self_attn.k_proj"} < set(config["modules_to_not_convert"])
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    tensors = {key: load_file(tmp_path / "out" / shard)[key] for key, shard in index.items()}
    name = "model.layers.0.mlp.up_proj.weight"
    scale = tensors[f"{name}_scale_inv"]
    restored, weight = tensors[name].float() * scale.repeat_interleave(128, 0)[:200], model.state_dict()[name].float()
    assert tensors[name].dtype == torch.float8_e4m3fn and scale.shape == (2, 1)
    assert (restored - weight).norm() / weight.norm() < 2**-5 and torch.equal(
        tensors["lm_head.weight"], model.lm_head.weight
    )
    assert capsys.readouterr().out.count("error 2.") == 5  # four layers and the summary


def test_transformers_loads_the_result(model, tmp_path):
    pytest.importorskip("accelerate")
    model.save_pretrained(tmp_path / "in")
    main([str(tmp_path / "in"), str(tmp_path / "out"), "--whole-blocks"])
    options = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=options
    ).state_dict()
    for name, weight in model.state_dict().items():
        error = (loaded[name].cpu().float() - weight.float()).norm() / weight.float().norm()
        assert 0 < error < 2**-5 if "self_attn" in name else error == 0


def test_a_failure_leaves_nothing_behind(model, tmp_path):
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = float("nan")
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    with pytest.raises(SystemExit, match=r"Nothing was written.*up_proj\.weight has NaN"):
        main([str(tmp_path / "in"), str(tmp_path / "out")])
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
