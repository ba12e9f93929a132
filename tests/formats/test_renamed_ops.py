"""Files of release 0.1.0 that name a stage or a module of the library that has since been renamed."""

import json
import pickle
import tarfile
from pathlib import Path

import pytest

from opspec import ops
from opspec.ops.kv_quality.report import AttentionReport
from opspec.ops.kv_quality.stages import unchecked_logits, unchecked_softmax
from tests.commands import build, python

FOLDER = Path(__file__).with_name("renamed_ops")

CALLS = """
import json, numpy as np
from opspec import ops
query, keys = np.float32([2, 0, 0, 0]), np.float32([[1, 0, 0, 0], [0, 2, 0, 0]])
narrow = keys[:, :3].copy()
logits = ops.attention_logits(query[:3], narrow, check_finite=False)
weights = ops.softmax(np.float32([0, 0]), check_finite=False)
mean = ops.value_aggregation(weights, narrow, check_finite=False)
report = ops.compare_attention(query, keys, keys + 1, keys, keys, 1)
codes, _ = ops.fused_stack_quant([narrow])
print(json.dumps([logits.tolist(), mean.tolist(), float(report.key_logit_mse), codes.astype("f4").tolist()]))
"""


def test_the_bundle_serves_the_renamed_stages(tmp_path):
    with tarfile.open(FOLDER / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = {"OPSPEC_BUNDLE": tmp_path / "bundle", "OPSPEC_JIT": 0, "OPSPEC_CACHE_DIR": tmp_path / "empty"}
    logits, *others = json.loads(python(CALLS, **settings, OPSPEC_SIM_ARCH="sm_90a").communicate()[0])
    assert logits == pytest.approx([2 / 3**0.5, 0])
    assert others == [[0.5, 1, 0], 1, [[224, 0, 0], [0, 448, 0]]]


def test_the_record_builds_them_under_their_new_names(tmp_path):
    lines = (FOLDER / "calls.jsonl").read_text().splitlines()
    (tmp_path / "calls.jsonl").write_text(f"{lines[0]}\n{lines[-1]}\n")  # a renamed stage, and a moved module
    manifest = build("--from", tmp_path / "calls.jsonl", out=tmp_path / "bundle") / "manifest.json"
    built = {entry["op"] for entry in json.loads(manifest.read_text())["specialisations"]}
    assert built == {"unchecked_logits", "block_dequant"}


def test_the_tuning_file_decides_for_a_renamed_stage(tmp_path):
    settings = {"OPSPEC_TUNING": FOLDER / "tuning.json", "OPSPEC_RECORD": tmp_path / "calls.jsonl"}
    code = "import numpy, opspec.ops; opspec.ops.softmax(numpy.zeros(5, 'f4'), check_finite=False)"
    assert python(code, **settings, OPSPEC_SIM_ARCH="sm_90a").wait() == 0
    record = json.loads((tmp_path / "calls.jsonl").read_text())
    assert (record["op"], record["choices"]["variant"]) == (unchecked_softmax.__name__, "medium")


def test_pickles_find_what_has_moved():
    quant, *others = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    names = "dispatch_probability gumbel_softmax average_linkage saliency_merge cosine_similarity quickmerge softmax"
    public = [getattr(ops, name) for name in (*names.split(), "ssd_scan", "ssd_step", "selective_scan")]
    assert quant is ops.fused_stack_quant.specialize(BLOCK_DIM=128)
    assert others == [*public, unchecked_logits, AttentionReport]


def test_a_former_module_is_an_attribute_of_the_package():
    assert ops.ssd.ssd_scan is ops.ssd_scan
    assert ops.quant.block_dequant is ops.block_dequant
    assert ops.mamba.ssd_step is ops.ssd_step
    assert ops.attention_report.AttentionReport is AttentionReport
