"""Building over an earlier bundle: edits, kills, and processes that serve from it."""

import multiprocessing
import os
import shutil
import sys

import numpy as np
import pytest

from opspec import CompileError
from opspec.codegen.bundle import destination
from opspec.codegen.bundle.reader import Bundle
from tests.commands import build, command, copy_of_axpy

OLD, NEW = (("--arch", "sm_90a", "--emit", "c", "--set", f"T={dtype}") for dtype in ("f32", "f16"))


@pytest.fixture
def file(tmp_path):
    return copy_of_axpy(tmp_path / "ops")[0]


@pytest.fixture
def bundle(file, tmp_path):
    return build(file, *OLD, out=tmp_path / "out" / "bundle")


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_an_edited_export_is_kept_by_a_build_without_it_and_refuses_a_build_with_it(file, bundle):
    edited = (bundle / "CMakeLists.txt").read_text() + "# mine\n"
    (bundle / "CMakeLists.txt").write_text(edited)
    before = contents(bundle)
    status, printed = command("build", file, *NEW, "--out", bundle)
    assert (status, "CMakeLists.txt has changed since it was built" in printed, contents(bundle)) == (2, True, before)
    status, printed = command("build", file, "--arch", "sm_90a", "--set", "T=f16", "--out", bundle)
    assert (status, f"Kept {bundle / 'CMakeLists.txt'}" in printed) == (0, True)
    assert (bundle / "CMakeLists.txt").read_text() == edited and not (bundle / "opspec.c").exists()


def test_other_line_endings_are_no_edit(file, bundle):
    (bundle / "opspec.h").write_bytes((bundle / "opspec.h").read_bytes().replace(b"\n", b"\r\n"))
    Bundle(bundle).verify()
    build(file, *NEW, out=bundle)


@pytest.mark.parametrize("name", ["opspec.c", "opspec.h"])
def test_check_names_a_truncated_export(file, bundle, monkeypatch, name):
    os.truncate(bundle / name, 500)
    monkeypatch.setenv("OPSPEC_BUNDLE", str(bundle))
    status, printed = command("check", file, "--backend", "sim")
    assert (status, f"{name} does not match its checksum" in printed) == (1, True)


@pytest.mark.parametrize("length", [0, 20, 600])
def test_a_bundle_whose_manifest_was_cut_is_built_again_and_loses_no_edit(file, bundle, length):
    edited = (bundle / "CMakeLists.txt").read_bytes() + b"# mine\n"
    (bundle / "CMakeLists.txt").write_bytes(edited)
    os.truncate(bundle / "manifest.json", length)
    Bundle(build(file, *NEW, out=bundle)).verify()
    assert edited in contents(bundle).values()


def _replace_until_killed(folder, files, steps):
    countdown = iter(range(steps))

    def kill(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
        if (changes or (event == "open" and arguments[1] == "w")) and next(countdown, None) is None:
            os._exit(9)

    sys.addaudithook(kill)
    destination.replace(folder, *files)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("situation", ["first build", "rebuild", "rebuild where folders cannot be swapped"])
def test_a_build_killed_at_any_step_leaves_the_old_bundle_or_the_new(file, bundle, tmp_path, monkeypatch, situation):
    (bundle / "notes.txt").write_text("mine")
    old, new = contents(bundle), contents(build(file, *NEW, out=tmp_path / "new"))
    kernels = {name: data for name, data in new.items() if name.startswith("kernels/")}
    files = kernels, new["manifest.json"], {name: new[name] for name in ("opspec.h", "opspec.c", "CMakeLists.txt")}
    old, new = ({}, new) if situation == "first build" else (old, new | {"notes.txt": b"mine"})
    if "cannot" in situation:
        monkeypatch.setattr(destination, "_swap", lambda *_: False)
    for steps in range(100):
        folder = tmp_path / str(steps) / "bundle"
        if old:
            shutil.copytree(bundle, folder)
        child = multiprocessing.get_context("fork").Process(target=_replace_until_killed, args=(folder, files, steps))
        child.start()
        child.join()
        left = {name: data for name, data in contents(folder).items() if not name.startswith(".")}
        if "cannot" in situation:  # the kernels of one bundle are whole, and no C file of the other is there
            whole = old if left["manifest.json"] == old["manifest.json"] else new
            assert all(left[name] == whole[name] for name in whole if name in left or name not in files[2])
        else:
            assert left in (old, new)
        destination.replace(folder, *files)
        assert contents(folder.parent) == {f"bundle/{name}": data for name, data in new.items()}
        if child.exitcode == 0:
            break
    assert 10 < steps < 99


def test_the_working_folder_and_folders_of_the_users_stay_where_they_are(file, bundle, monkeypatch):
    (bundle / "build").mkdir()
    monkeypatch.chdir(bundle / "build")
    Bundle(build(file, *NEW, out=bundle)).verify()
    assert (bundle / "build").samefile(".")


def test_a_process_serves_on_from_a_rebuilt_bundle_or_says_that_it_was_replaced(tmp_path, monkeypatch):
    file, axpy = copy_of_axpy(tmp_path / "ops")
    bundle, x = build(file, "--arch", "sm_90a", out=tmp_path / "bundle"), np.ones(2, "f4")
    monkeypatch.setenv("OPSPEC_BUNDLE", str(bundle))
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    axpy(x, x)
    build(file, "--arch", "sm_90a", "--set", "T=bf16", out=bundle)
    assert (axpy(x, x) == 2).all()
    with pytest.raises(CompileError, match="was replaced after this process opened it"):
        axpy(x.astype("f2"), x.astype("f2"))
