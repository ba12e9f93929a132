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
    """The arrays recorded from a small random Llama, and the last token's attention as transformers computes it."""
    import torch
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    model = LlamaModel(LlamaConfig(**sizes, **heads, initializer_range=0.2, attn_implementation="eager")).eval()
    token_ids = torch.randint(50, (1, 20))
    with torch.no_grad():
        attention = torch.stack(model(token_ids, output_attentions=True).attentions)[:, 0, :, -1]
    return example["record_attention"](model, token_ids), attention.numpy()


def test_the_recorded_queries_and_keys_give_the_models_own_attention(recorded):
    (query, keys, _), attention = recorded
    logits = ops.attention_logits(query, keys[:, :, None].expand(2, 2, 3, 20, 16))
    np.testing.assert_allclose(ops.softmax(logits).numpy().reshape(2, 6, 20), attention, atol=1e-5)


def test_the_written_results_rank_the_codecs_by_their_precision(example, recorded, tmp_path):
    example["write_results"](example["compare_codecs"](*recorded[0], 4), "A small Llama", tmp_path)
    int8, fp8, int4 = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("int8", "fp8", "int4"))
    assert 0 < int8["attention_tv"] < fp8["attention_tv"] < int4["attention_tv"]
    assert len(fp8["layer_head"]) == 4
    assert f"| int4 | {int4['reconstruction_mse']:.3g} |" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "heat_map.png").read_bytes().startswith(b"\x89PNG")
