import importlib
import re

import numpy as np
import pytest


@pytest.fixture(scope="module")
def example():
    for name in ("torch", "transformers", "matplotlib", "PIL"):
        pytest.importorskip(name)
    return importlib.import_module("examples.merge_tokens")


def test_an_image_becomes_a_picture_and_the_kernels_agree_with_torch(example, tmp_path, capsys):
    from PIL import Image
    from transformers import Dinov2Config, Dinov2Model

    example.torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=56, patch_size=14)
    Dinov2Model(config).save_pretrained(tmp_path / "model")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)).save(tmp_path / "photo.png")
    options = {"--model": tmp_path / "model", "--output": tmp_path / "out.png", "--patches": 4, "--clusters": 3}
    example.main([str(tmp_path / "photo.png"), *(f"{name}={value}" for name, value in options.items())])

    report = capsys.readouterr().out
    assert "Merged [1, 16, 32] into [1, 3, 32]" in report
    assert [float(error) < 1e-5 for error in re.findall(r"at most (\S+)", report)] == [True, True]
    assert np.asarray(Image.open(tmp_path / "out.png")).std() > 0


def test_a_missing_image_is_named(example, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        example.main([str(tmp_path / "absent.jpg")])
    assert stop.value.code == 1
    assert "absent.jpg" in capsys.readouterr().err
