"""Files of release 0.1.0, when `ssd_step`'s B and C had to have x's dtype."""

import json
import tarfile
from pathlib import Path

from tests.commands import build, python

FOLDER = Path(__file__).with_name("split_dtypes")

CALL = """
import numpy as np
from opspec.ops import ssd_step
x, B = np.ones((1, 1, 1), "f2"), np.ones((1, 1, 4), "f2")
print(ssd_step(np.ones((1, 1, 1, 4), "f4"), x, x[0], np.zeros(1, "f4"), B, B).item())
"""


def test_the_bundle_serves_a_step_whose_inputs_share_a_dtype(tmp_path):
    with tarfile.open(FOLDER / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = {"OPSPEC_BUNDLE": tmp_path / "bundle", "OPSPEC_JIT": 0, "OPSPEC_CACHE_DIR": tmp_path / "empty"}
    assert float(python(CALL, **settings, OPSPEC_SIM_ARCH="sm_90a").communicate()[0]) == 8


def test_the_record_builds_only_the_dtypes_that_were_called(tmp_path):
    manifest = build("--from", FOLDER / "calls.jsonl", out=tmp_path / "bundle") / "manifest.json"
    assert [entry["choices"]["BC"] for entry in json.loads(manifest.read_text())["specialisations"]] == ["f16"]
