import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from examples import mamba2_generate  # noqa: E402
from opspec.ops import ssd_step  # noqa: E402

PROMPT = " ".join(f"w{i * 7 % 50}" for i in range(21))


def small_model(**sizes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 16, "chunk_size": 8} | sizes
    config = transformers.Mamba2Config(vocab_size=50, num_hidden_layers=2, n_groups=2, **sizes)
    model = transformers.Mamba2ForCausalLM(config).eval()
    for layer in model.backbone.layers:  # as initialised, the state would hardly show in the logits
        layer.mixer.dt_bias.data.normal_(-1, 1)
        layer.mixer.A_log.data.normal_(-1, 1)
        layer.mixer.D.data.normal_(0, 0.3)
        layer.mixer.conv1d.weight.data.normal_(0, 1)
    return model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    small_model().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def test_prefill_and_decoding_give_the_logits_of_the_torch_path(checkpoint, capsys):
    assert mamba2_generate.main([checkpoint, "--prompt", PROMPT, "--tokens", "3"]) == 0
    text, prefill, decoding = capsys.readouterr().out.splitlines()
    assert text.startswith(PROMPT) and text.count("w") == 21 + 3
    assert prefill.startswith("prefill") and decoding.startswith("decoding")


def test_a_step_that_forgets_to_update_the_state_fails_the_comparison(checkpoint, monkeypatch):
    monkeypatch.setattr(
        "opspec.integrations._mixer.ssd_step", lambda state, *args, **kwargs: ssd_step(state.clone(), *args, **kwargs)
    )
    assert mamba2_generate.main([checkpoint, "--prompt", PROMPT, "--tokens", "3"]) == 1


def test_a_folder_without_a_model_is_a_usage_error(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        mamba2_generate.main([str(tmp_path)])
    assert f"cannot load {tmp_path}" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_heads_of_the_published_size_agree_on_a_long_prompt(dtype, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = small_model(hidden_size=256, num_heads=8, head_dim=64, state_size=128, chunk_size=64).to("cuda", dtype)
    _, differences = mamba2_generate.compare(model, torch.randint(50, (2, 515), device="cuda"), 8)
    assert 0 < min(differences.values()) <= max(differences.values()) <= mamba2_generate.TOLERANCE[dtype]
