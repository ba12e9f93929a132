"""Files of release 0.1.0, when `ssd_step`'s B and C had to have x's dtype, and `ssd_scan`'s first state f32."""

import json
import tarfile
from pathlib import Path

from tests.commands import build, python

FOLDER = Path(__file__).with_name("split_dtypes")

CALL = """
import numpy as np
from opspec import CompileError
from opspec.ops import ssd_scan, ssd_step
x, B = np.ones((1, 1, 1), "f2"), np.ones((1, 1, 4), "f2")
print(ssd_step(np.ones((1, 1, 1, 4), "f4"), x, x[0], np.zeros(1, "f4"), B, B).item())
x = np.ones((1, 1, 1, 1), "f4")
for dtype in ("f4", "f2"):
    try:
        print(ssd_scan(x, x[0], np.zeros(1, "f4"), x, x, initial_state=x.astype(dtype))[0].item())
    except CompileError:
        print("absent")
"""


def test_the_bundle_serves_the_dtypes_that_it_was_built_for_and_no_others(tmp_path):
    with tarfile.open(FOLDER / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = {"OPSPEC_BUNDLE": tmp_path / "bundle", "OPSPEC_JIT": 0, "OPSPEC_CACHE_DIR": tmp_path / "empty"}
    assert python(CALL, **settings, OPSPEC_SIM_ARCH="sm_90a").communicate()[0].split() == ["8.0", "2.0", "absent"]


def test_the_record_builds_only_the_dtypes_that_were_called(tmp_path):
    manifest = build("--from", FOLDER / "calls.jsonl", out=tmp_path / "bundle") / "manifest.json"
    assert [entry["choices"]["BC"] for entry in json.loads(manifest.read_text())["specialisations"]] == ["f16"]
