import gc
import os
import subprocess
import sys
import tracemalloc

import pytest

from examples.axpy.axpy import axpy
from opspec.ops import dispatch_probability

torch = pytest.importorskip("torch")


@pytest.mark.gpu
def test_a_million_calls_and_ten_thousand_shapes_leave_memory_flat():
    x, ids = torch.ones(30_000, device="cuda"), torch.zeros(64, dtype=torch.int32, device="cuda")
    table = torch.ones(1, 3, device="cuda"), ids[None, :3]

    def work(calls, sizes):
        for size in sizes:
            axpy(x[:size], x[:size])
            if size % 10 == 0:
                axpy(x[: 2 * size : 2], x[:size])  # with a dense copy
        for _ in range(calls):
            dispatch_probability(ids, *table)
        torch.cuda.synchronize()
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    # The first sizes fill the caches of layouts, which then keep their size.
    before, after = work(1000, range(300, 3300)), work(1_000_000, range(3300, 13_300))
    assert after[0] - before[0] < 500 and after[1:] == before[1:]


def test_distinct_shapes_leave_host_memory_flat_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKEND", "sim")
    x = torch.ones(400)
    axpy(x, x)
    tracemalloc.start()
    try:
        held = []
        for sizes in (range(1, 100), range(100, 400)):
            for size in sizes:
                axpy(x[:size], x[:size])
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 20_000


def test_two_ranks_under_torchrun_share_one_cache(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, pathlib, torch\n"
        "from examples.axpy.axpy import axpy\n"
        "rank, x = os.environ['RANK'], torch.ones(3, device='cuda' if torch.cuda.is_available() else 'cpu')\n"
        "pathlib.Path(__file__).with_name(rank).write_text(str(axpy(x, x, a=int(rank)).tolist()))\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(tmp_path / "rank.py")]
    environment = os.environ | {"OPSPEC_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": "."}
    subprocess.run(command, env=environment, check=True, capture_output=True, timeout=180)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["[1.0, 1.0, 1.0]", "[2.0, 2.0, 2.0]"]
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.gpu
def test_a_profiler_sees_the_ops_name():
    x = torch.ones(3, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        axpy(x, x)
        torch.cuda.synchronize()
    assert "axpy_kernel" in [event.name for event in profile.events()]
