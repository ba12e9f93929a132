import errno
import logging
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from examples.axpy.axpy import axpy
from opspec import CompileError, Operation
from opspec.codegen.cuda import nvrtc
from opspec.runtime.store import registry
from opspec.runtime.store.disk_cache import DiskCache
from tests.samples.user_op import X, declared_in, template

FILES = {
    "k.cu.j2": template("{{ factor() }} * x[i] + ZERO", '{% from "m.j2" import factor %}{% include "outer.cuh" %}'),
    "m.j2": "{% macro factor() %}2{% endmacro %}",
    "outer.cuh": '{% include "inner.cuh" %}\n#include "plain.h"\n',
    "inner.cuh": "constexpr int ZERO = 0;\n",
    "plain.h": "\n",
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    declared_in(tmp_path, FILES)
    return tmp_path / "cache"


def compiles(folder, expected=2 * X, **pins):
    """How many compiles a new process would need to run the op."""
    registry._registry.cache_clear()
    assert (declared_in(folder).specialize(**pins)(X) == expected).all()
    return registry.current().compiles


def test_a_kernel_is_compiled_once_wherever_its_templates_lie(cache, tmp_path):
    declared_in(tmp_path / "elsewhere", FILES)
    assert [compiles(tmp_path), compiles(tmp_path), compiles(tmp_path / "elsewhere")] == [1, 0, 0]
    (entry,) = cache.iterdir()
    assert str(tmp_path).encode() not in entry.read_bytes() and str(Path.cwd()).encode() not in entry.read_bytes()
    assert cache.stat().st_mode & 0o077 == 0


def test_anything_that_decides_the_binary_is_a_miss(cache, tmp_path, monkeypatch):
    assert compiles(tmp_path) == 1
    declared_in(tmp_path, {"inner.cuh": "constexpr int ZERO = 1;\n"})
    assert compiles(tmp_path, 2 * X + 1) == 1
    declared_in(tmp_path, {"m.j2": "{% macro factor() %}3{% endmacro %}"})
    assert compiles(tmp_path, 3 * X + 1) == 1
    declared_in(tmp_path, {"plain.h": "#define ZERO 5\n"})
    assert compiles(tmp_path, 3 * X + 5) == 1
    assert compiles(tmp_path, 3 * X + 5, BLOCK_DIM=64) == 1
    for change in (
        lambda: monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "--fmad=false")),
        lambda: monkeypatch.setattr(nvrtc, "identity", lambda: "99.0"),
        lambda: monkeypatch.setenv("OPSPEC_SIM_ARCH", "sm_80"),
    ):
        change()
        assert [compiles(tmp_path, 3 * X + 5), compiles(tmp_path, 3 * X + 5)] == [1, 0]


def test_an_op_declared_again_sees_an_edited_include(cache, tmp_path):
    declared_in(tmp_path)(X)
    assert (declared_in(tmp_path, {"inner.cuh": "constexpr int ZERO = 1;\n"})(X) == 2 * X + 1).all()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
)
def test_a_damaged_entry_is_rebuilt_and_replaced(cache, tmp_path, damage, caplog):
    compiles(tmp_path)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with caplog.at_level(logging.INFO, "opspec"):
        assert [compiles(tmp_path), compiles(tmp_path)] == [1, 0]
    assert "compiled double[" in caplog.text and "ms: its cache entry was damaged" in caplog.text


@pytest.mark.parametrize(
    "step, code", [("mkdir", errno.EACCES), ("write_bytes", errno.ENOSPC), ("replace", errno.ESTALE)]
)
def test_a_cache_that_cannot_be_written_warns_once_and_works_from_memory(cache, tmp_path, monkeypatch, step, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, step, fail)
    with pytest.warns(UserWarning, match="cannot write its cache") as warned:
        for block in (32, 64, 32):
            assert (declared_in(tmp_path).specialize(BLOCK_DIM=block)(X) == 2 * X).all()
    assert len(warned) == 1 and registry.current().compiles == 2 and not list(cache.glob("*"))


def test_an_entry_that_stays_invisible_does_no_harm(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "replace", lambda source, target: None)
    assert compiles(tmp_path) == 1


def test_the_least_recently_used_entries_go_and_other_files_stay(cache, tmp_path):
    compiles(tmp_path)
    (first,) = DiskCache(cache, 0).entries()
    disk = DiskCache(cache, int(3.5 * first.size))
    (cache / "notes.txt").write_text("mine")
    for age, key in enumerate(("a" * 64, "b" * 64)):
        disk.write(key, *disk.read(first.key))
        os.utime(cache / f"{key}.kernel", (0, 100 + age))
    os.utime(first.path, (0, 50))
    assert compiles(tmp_path) == 0  # which makes the oldest the newest
    disk.write("c" * 64, *disk.read(first.key))
    assert {entry.key for entry in disk.entries()} == {first.key, "b" * 64, "c" * 64}
    disk.clear()
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]


def test_threads_that_want_one_kernel_compile_it_once(cache, tmp_path):
    before = registry.current()
    with ThreadPoolExecutor(8) as pool:
        assert all((result == 2 * X).all() for result in pool.map(lambda _: declared_in(tmp_path)(X), range(8)))
    assert before.compiles == 1


def _compile_in_child(folder, die):
    def half_written(path, data):
        with path.open("wb", buffering=0) as file:
            file.write(data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

    if die:
        Path.write_bytes = half_written
    else:
        time.sleep(0.05)
    compiles(folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sixteen_processes_share_a_cache_though_some_are_killed_while_writing(cache, tmp_path):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_compile_in_child, args=(tmp_path, index < 4)) for index in range(16)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children[4:]] == [0] * 12
    assert -signal.SIGKILL in [child.exitcode for child in children[:4]]
    assert len(list(cache.glob("*.kernel"))) == 1 and compiles(tmp_path) == 0


def test_an_interrupted_compile_leaves_nothing_broken(cache, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    op = declared_in(tmp_path)
    for owner, step in ((nvrtc, "compile_cuda"), (Path, "replace")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, step, interrupt)
            op(X)
    assert not list(cache.glob("*")) and (op(X) == 2 * X).all()


def test_lengths_from_1_to_300_need_one_compile(cache):
    op, x = Operation(axpy._declaration), X.repeat(60)
    assert all((op(x[:n], x[:n]) == 2 * x[:n]).all() for n in range(1, 301))
    assert registry.current().compiles == 1


def test_compiling_can_be_forbidden(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_JIT", "0")
    with pytest.raises(CompileError, match="OPSPEC_JIT=0"):
        declared_in(tmp_path)(X)
