import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from opspec import ops


@pytest.fixture(scope="module")
def example():
    for module in ("torch", "transformers", "matplotlib"):
        pytest.importorskip(module)
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/kv_quality.py"))


@pytest.fixture(scope="module")
def recorded(example):
    """The arrays recorded from a small random Llama, and the attention as transformers computes it."""
    import torch
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaModel(LlamaConfig(**sizes, **heads, initializer_range=0.2, attn_implementation="eager")).eval()
    token_ids = torch.randint(50, (1, 5))
    with torch.no_grad():
        attention = torch.stack(model(token_ids, output_attentions=True).attentions)[:, 0]
    return example["record_attention"](model, token_ids), attention.numpy()


def test_the_recorded_queries_and_keys_give_the_models_own_attention(recorded):
    (query, keys, _), attention = recorded
    causal = np.tile(np.arange(1, 6), (2, 2, 2))
    logits = ops.attention_logits(query.flatten(2, 3).numpy(), keys.numpy(), lengths=causal)
    np.testing.assert_allclose(ops.softmax(logits, lengths=causal).reshape(2, 4, 5, 5), attention, atol=1e-5)


def test_no_query_sees_a_later_token(example, recorded):
    def spoil_the_last_token(cache):
        return cache * cache.new_tensor([1, 1, 1, 1, 2])[:, None]

    report = example["compare_layer"](spoil_the_last_token, *(array[0] for array in recorded[0]), 4)
    assert ((report.attention_tv.reshape(4, 5) > 0) == [False, False, False, False, True]).all()


def test_the_written_results_rank_the_codecs_by_their_precision(example, recorded, tmp_path):
    example["write_results"](example["compare_codecs"](*recorded[0], 4), "A small Llama", tmp_path)
    int8, fp8, int4 = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("int8", "fp8", "int4"))
    assert 0 < int8["attention_tv"] < fp8["attention_tv"] < int4["attention_tv"]
    assert len(fp8["layer_head"]) == 4
    assert f"| int4 | {int4['reconstruction_mse']:.3g} |" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "heat_map.png").read_bytes().startswith(b"\x89PNG")
