import json
import resource

import numpy as np
import pytest

from opspec import Error
from opspec.runtime.store import records
from tests.commands import ROOT, build, command, copy_of_axpy, python

WORKLOAD = f"""
import sys, numpy as np
sys.path.append({str(ROOT / "examples/axpy")!r})
from axpy import axpy
from tests.samples.ops import update
x = np.ones((2, 4), "%s")
print(axpy.specialize(BLOCK_DIM=128)(x[0], x[0]).sum(), update(x + 1, x).sum())
"""
LINE = '{"op": "block_dequant", "arch": "sm_90a", "choices": {"variant": "portable", "T": "f32"}}'


def built(bundle):
    entries = json.loads((bundle / "manifest.json").read_text())["specialisations"]
    return sorted((e["op"], e["arch"], e["choices"]["T"], p["variant"]) for e in entries for p in e["plans"])


def test_what_several_processes_record_is_built_exactly_and_then_needs_no_compile(tmp_path):
    record = tmp_path / "new folder" / "calls.jsonl"
    for program in [python(WORKLOAD % dtype, OPSPEC_RECORD=record) for dtype in ("f4", "f2", "f4")]:
        assert program.communicate()[0] == "8.0 16.0\n"
    bundle = build("--from", record, out=tmp_path / "bundle")
    plans = [("axpy", "portable"), ("update", "even")]
    assert built(bundle) == [(op, "sm_90a", dtype, variant) for op, variant in plans for dtype in ("f16", "f32")]
    assert python(WORKLOAD % "f2", OPSPEC_BUNDLE=bundle, OPSPEC_JIT=0).communicate()[0] == "8.0 16.0\n"


def test_another_architecture_gets_every_variant(tmp_path):
    (tmp_path / "calls").write_text(LINE)
    bundle = build("--from", tmp_path / "calls", "--arch", "sm_80", out=tmp_path / "bundle")
    variants = ("few", "portable", "vectorised")
    assert built(bundle) == [("block_dequant", "sm_80", "f32", variant) for variant in variants]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_hand_edited_record_is_read_and_added_to(tmp_path, monkeypatch, encoding):
    record, (file, axpy) = tmp_path / "calls", copy_of_axpy(tmp_path / "ops")
    record.write_bytes(f"# café\r\n\r\n  {LINE.replace('f32', 'float32')} ".encode(encoding))
    monkeypatch.setenv("OPSPEC_RECORD", str(record))
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    for op in (axpy, axpy.specialize(BLOCK_DIM=256)):
        op(np.ones(3, "f4"), np.ones(3, "f4"))
    assert [entry.op for entry in records.read(record)] == ["block_dequant", "axpy"]
    moved = file.parent.rename(tmp_path / "moved") / file.name
    assert f"{record}:4: There is no file" in command("build", "--from", record, "--out", tmp_path / "bundle")[1]
    assert len(built(build(moved, "--from", record, out=tmp_path / "bundle"))) == 2


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (LINE[:40], "not JSON"),
        ("[1]", "expected a JSON object"),
        (LINE.replace("f32", "f31"), "T cannot be 'f31'"),
        (LINE.replace('"T"', '"U"'), "nothing named U"),
        (LINE.replace("choices", "choice"), "no field 'choice'"),
        (LINE.replace("sm_90a", "hopper"), "not an architecture"),
        (LINE.replace('"op"', '"version": 2, "op"'), "Upgrade opspec"),
        ('{"op": "selective_step", "arch": "sm_80"}', "lacks STATE_DIM"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, complaint):
    (tmp_path / "calls").write_text(f"{LINE}\n\n{line}\n")
    status, printed = command("build", "--from", tmp_path / "calls", "--out", tmp_path / "bundle")
    assert (status, f"{tmp_path / 'calls'}:3: " in printed, complaint in printed) == (1, True, True), printed


def test_a_record_that_cannot_be_written_warns_and_the_call_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_RECORD", str(tmp_path))
    with pytest.warns(UserWarning, match="cannot write OPSPEC_RECORD"):
        assert copy_of_axpy(tmp_path / "ops")[1](np.ones(1, "f4"), np.ones(1, "f4")) == 2


@pytest.mark.parametrize("content", [b"#!/bin/sh\necho hi", b'{"op": "add", "path": "/a"}\n', bytes(range(256))])
def test_a_file_that_is_not_a_record_is_left_alone(tmp_path, monkeypatch, content):
    (tmp_path / "other").write_bytes(content)
    monkeypatch.setenv("OPSPEC_RECORD", str(tmp_path / "other"))
    with pytest.raises(Error, match="OPSPEC_RECORD names a file that is not a record"):
        copy_of_axpy(tmp_path / "ops")[1](np.ones(1, "f4"), np.ones(1, "f4"))
    assert (tmp_path / "other").read_bytes() == content


@pytest.mark.parametrize("room", [3, 60])
def test_a_disk_that_fills_while_recording_warns_and_the_whole_lines_build(tmp_path, monkeypatch, room):
    record, (_, axpy), x = tmp_path / "calls", copy_of_axpy(tmp_path / "ops"), np.ones(1, "f4")
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    axpy(x, x)
    record.write_text(f"{LINE}\n")
    monkeypatch.setenv("OPSPEC_RECORD", str(record))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot write OPSPEC_RECORD"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (record.stat().st_size + room, limits[1]))
        try:
            axpy(x, x)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    axpy.specialize(BLOCK_DIM=256)(x, x)
    status, printed = command("build", "--from", record, "--out", tmp_path / "bundle")
    assert (status, f"Warning: {record}:2: this line was cut short" in printed) == (0, True)
    assert [entry[0] for entry in built(tmp_path / "bundle")] == ["axpy", "block_dequant"]
