"""Training from a bundle, with no compiler."""

import ctypes
import json
import os
from unittest import mock

import pytest

import opspec
from tests.codegen.c import calling
from tests.commands import build
from tests.samples.trainable import wave

torch = pytest.importorskip("torch")
WAVE = ("tests.samples.trainable:wave", "--arch", "sm_90a", "--set", "T=f32", "--set", "bias=false")


def names_in(bundle):
    return {entry["op"] for entry in json.loads((bundle / "manifest.json").read_text())["specialisations"]}


def train(**variables):
    """One step, with an op that has not been called yet."""
    x = torch.zeros(1, 2, requires_grad=True)
    with mock.patch.dict(os.environ, {"OPSPEC_BACKEND": "sim"} | {name: str(v) for name, v in variables.items()}):
        y, _ = opspec.Operation(wave._declaration)(x, torch.tensor([3.0, 4.0]))
        y.sum().backward()
    return x.grad.tolist()


def serve(bundle):
    return train(OPSPEC_BUNDLE=bundle, OPSPEC_JIT=0)


@calling.needs_cc
def test_a_bundle_and_its_c_library_include_the_backward(tmp_path):
    bundle = build(*WAVE, "--emit", "c", "--max-kernels", 1, out=tmp_path / "bundle")
    assert names_in(bundle) == {"wave", "wave_saving", "wave_backward"}
    assert serve(bundle) == [[3, 4]]
    library = calling.load(bundle / "opspec.c", *calling.STRICT)
    assert all(isinstance(getattr(library, f"opspec_{name}"), ctypes._CFuncPtr) for name in names_in(bundle))


def test_a_record_builds_the_forms_that_ran(tmp_path):
    train(OPSPEC_RECORD=tmp_path / "calls.jsonl")
    bundle = build("--from", tmp_path / "calls.jsonl", out=tmp_path / "bundle")
    assert names_in(bundle) == {"wave_saving", "wave_backward_00"}
    assert serve(bundle) == [[3, 4]]


def test_a_bundle_without_the_backward_still_serves_tensors_that_require_grad(tmp_path):
    bundle = build(*WAVE, "--no-backward", out=tmp_path / "bundle")
    assert names_in(bundle) == {"wave"}
    with pytest.raises(opspec.Error, match="The bundle was built without wave's backward") as refusal:
        serve(bundle)
    assert any(entry.name == "backward" for entry in refusal.traceback)  # so the forward ran
