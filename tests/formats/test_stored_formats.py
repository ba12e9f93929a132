"""Files as earlier releases wrote them. They are never written again: a new version of a format adds a folder."""

import json
from pathlib import Path

import numpy as np
import pytest

from opspec.ops import gumbel_softmax
from opspec.runtime.call.selection import Selector
from tests.commands import build
from tests.formats.stored_launches import scale_and_rank
from tests.formats.stored_op import affine

HERE = Path(__file__).parent
in_version_1 = pytest.mark.parametrize("folder", [HERE / "version_1"], ids=lambda folder: folder.name)


def serve_from(folder, monkeypatch):
    for name, value in {"BUNDLE": folder / "bundle", "JIT": 0, "BACKEND": "sim", "SIM_ARCH": "sm_90a"}.items():
        monkeypatch.setenv(f"OPSPEC_{name}", str(value))


@in_version_1
def test_the_bundle_still_runs(folder, monkeypatch):
    serve_from(folder, monkeypatch)
    xs = [np.arange(4, dtype="f4"), np.ones(4, "f4")]
    assert affine(xs, (-2, 1)).tolist() == [[1, -1, -3, -5], [-1, -1, -1, -1]]
    saliency = np.linspace(0, 1, 20, dtype="f4").reshape(2, 10)
    got, expected = (run(saliency, 0.5, seed=3) for run in (gumbel_softmax, gumbel_softmax.reference))
    np.testing.assert_allclose(got, expected, rtol=1e-4)


@in_version_1
def test_the_record_still_builds(folder, tmp_path):
    bundle = build("--from", folder / "calls.jsonl", out=tmp_path)
    (entry,) = json.loads((bundle / "manifest.json").read_text())["specialisations"]
    assert (entry["op"], [plan["params"] for plan in entry["plans"]]) == ("affine", [{"BLOCK_DIM": 64}])


@in_version_1
def test_the_tuning_file_still_decides(folder, monkeypatch):
    monkeypatch.setenv("OPSPEC_TUNING", str(folder / "tuning.json"))
    selector = Selector(affine._declaration, {})
    plans = [selector.select({}, "sm_90a", {"COUNT": 2, "N": n, "SM_COUNT": 132}).program.plan for n in (4, 8)]
    assert [plan.choices["BLOCK_DIM"] for plan in plans] == [64, 32]


def test_a_version_2_bundle_keeps_its_entries_shared_types_and_launch_attributes(monkeypatch):
    serve_from(HERE / "version_2", monkeypatch)
    assert scale_and_rank(np.ones(100, "f4"), 3.0)[::32].tolist() == [3, 4, 3, 4]
