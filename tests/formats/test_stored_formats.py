"""Files as earlier releases wrote them. They are never written again: a new version of a format adds a folder."""

import json
from pathlib import Path

import numpy as np
import pytest

from opspec.ops import gumbel_softmax
from opspec.runtime.call.selection import Selector
from tests.commands import build
from tests.formats.stored_op import affine

pytestmark = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("version_*")), ids=lambda f: f.name)


def test_the_bundle_still_runs(folder, monkeypatch):
    for name, value in {"BUNDLE": folder / "bundle", "JIT": 0, "BACKEND": "sim", "SIM_ARCH": "sm_90a"}.items():
        monkeypatch.setenv(f"OPSPEC_{name}", str(value))
    xs = [np.arange(4, dtype="f4"), np.ones(4, "f4")]
    assert affine(xs, (-2, 1)).tolist() == [[1, -1, -3, -5], [-1, -1, -1, -1]]
    saliency = np.linspace(0, 1, 20, dtype="f4").reshape(2, 10)
    got, expected = (run(saliency, 0.5, seed=3) for run in (gumbel_softmax, gumbel_softmax.reference))
    np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_the_record_still_builds(folder, tmp_path):
    bundle = build("--from", folder / "calls.jsonl", out=tmp_path)
    (entry,) = json.loads((bundle / "manifest.json").read_text())["specialisations"]
    assert (entry["op"], [plan["params"] for plan in entry["plans"]]) == ("affine", [{"BLOCK_DIM": 64}])


def test_the_tuning_file_still_decides(folder, monkeypatch):
    monkeypatch.setenv("OPSPEC_TUNING", str(folder / "tuning.json"))
    selector = Selector(affine._declaration, {})
    plans = [selector.select({}, "sm_90a", {"COUNT": 2, "N": n, "SM_COUNT": 132}).program.plan for n in (4, 8)]
    assert [plan.choices["BLOCK_DIM"] for plan in plans] == [64, 32]
