"""Training from a bundle, with no compiler."""

import ctypes
import json

import pytest

from tests.codegen.c import calling
from tests.commands import build, python

pytest.importorskip("torch")
WAVE = ("tests.samples.trainable:wave", "--arch", "sm_90a", "--set", "T=f32", "--set", "bias=false")
TRAIN = """
import torch
from tests.samples.trainable import wave
x = torch.zeros(1, 2, requires_grad=True)
y, _ = wave(x, torch.tensor([3.0, 4.0]))
try:
    y.sum().backward()
    print(x.grad.tolist())
except Exception as error:
    print(error)
"""


def names_in(bundle):
    return {entry["op"] for entry in json.loads((bundle / "manifest.json").read_text())["specialisations"]}


def train(**variables):
    return python(TRAIN, **variables).communicate()[0]


def serve(bundle):
    return train(OPSPEC_BUNDLE=bundle, OPSPEC_JIT=0, OPSPEC_CACHE_DIR=bundle.parent / "empty")


@calling.needs_cc
def test_a_bundle_and_its_c_library_include_the_backward(tmp_path):
    bundle = build(*WAVE, "--emit", "c", "--max-kernels", 1, out=tmp_path / "bundle")
    assert names_in(bundle) == {"wave", "wave_saving", "wave_backward"}
    assert serve(bundle) == "[[3.0, 4.0]]\n"
    library = calling.load(bundle / "opspec.c", *calling.STRICT)
    assert all(isinstance(getattr(library, f"opspec_{name}"), ctypes._CFuncPtr) for name in names_in(bundle))


def test_a_record_builds_the_forms_that_ran(tmp_path):
    train(OPSPEC_RECORD=tmp_path / "calls.jsonl")
    bundle = build("--from", tmp_path / "calls.jsonl", out=tmp_path / "bundle")
    assert names_in(bundle) == {"wave_saving", "wave_backward_00"}
    assert serve(bundle) == "[[3.0, 4.0]]\n"


def test_a_bundle_without_the_backward_still_serves_tensors_that_require_grad(tmp_path):
    bundle = build(*WAVE, "--no-backward", out=tmp_path / "bundle")
    assert names_in(bundle) == {"wave"}
    assert serve(bundle).startswith("The bundle was built without wave's backward")
