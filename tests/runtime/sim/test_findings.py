"""Notes, waivers, what cannot be simulated, and the order of a report's lines."""

import numpy as np
import pytest

from opspec.runtime import sim
from tests.runtime.sim.kernels import fault, ints, notes, run

READ = "out[t] = *(volatile int*)s;"


@pytest.mark.parametrize(
    "body",
    [
        f"*s = n;\n{READ}",
        f"if (t < 32) *s = n; else for (int j = 0; j < n; ++j) *(volatile int*)s = 1, *s = n * n;\n{READ}",
        "if (t % 32 == 0) *s = n; __syncwarp();\nout[t] = *s;",
        "if (t == 0) *s = n; __syncthreads(); if (t == 40) *s = n * n;\nout[t] = s[n - 1];",
        "if (t == 0) *s = n; __syncthreads(); out[t] = s[n - 1];\nif (t == 40) *s = n * n;",
    ],
    ids=["at once", "in turn", "one lane for its warp", "read after", "read before"],
)
def test_a_race_that_changes_no_value_is_a_note(body):
    out = ints(64)
    found = notes(f"extern __shared__ int s[]; {body}", block=64, shared=4, out=out, n=np.int32(1))
    assert found and all("No value changed" in note for note in found)
    assert out.tolist() == [1] * 64


def test_equal_stores_do_not_excuse_a_reader_that_may_come_before_them_all():
    body = "extern __shared__ int s[]; if (t == 0) *s = 0; __syncthreads(); if (t < 32) *s = n;\nout[t] = s[n - 1];"
    assert fault(body, block=64, shared=4, out=ints(64), n=np.int32(1)).startswith("k.cu:2: race")


def test_checking_goes_on_after_a_note():
    found = []
    message = fault("*io = 1;\nio[t + 1] = 2;", schedule=sim.Schedule(notes=found), io=ints(32))
    assert message.startswith("k.cu:2: out of bounds")
    assert [(note.kind, note.file, note.line) for note in found] == [("race", "k.cu", 1)]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("io[t] = t + 1; %s\nio[32 + t] = io[t ^ n];", "race"),
        ("io[t] = t + 1;\nio[32 + t] = io[t ^ n]; %s", "race"),
        ("io[3 * t] = 1; %s", "bounds"),
        ("io[t] = *(int*)((char*)x + n); %s", "alignment"),
        ("io[t] = tmp[t]; %s", "unwritten"),
        ("atomicAdd(x, 1); %s", "read-only"),
        ("if (t < 16) io[t] = __shfl_down_sync(0xffff, t, 1); %s", "shuffle"),
        ("if (t < 16) __syncthreads(); %s\nio[t] = t;", "divergence"),
    ],
)
def test_a_fault_is_waived_by_its_kind_at_its_line(body, kind):
    arrays = {"x": ints(2), "io": ints(64), "tmp": ints(32), "n": np.int32(1)}
    assert f"[{kind}]" in fault(body % "// opspec: ignore[trap]", **arrays)
    assert notes(body % f"// opspec: ignore[trap, {kind}]", **arrays) == []
    assert arrays["x"].tolist() == [0, 0]


def test_a_waiver_covers_notes_and_inlined_code_but_no_other_line():
    body = "set(io); // opspec: ignore\nset(io + 1);"
    (note,) = notes(body, prelude='#line 1 "/lib/a.cuh"\nvoid set(int* p) { *p = 1; }', io=ints(2))
    assert note.startswith("k.cu:2: race")


def test_a_waived_access_out_of_bounds_touches_nothing():
    whole = ints(32)
    run("io[t] = 1; // opspec: ignore[bounds]", io=whole[:20])
    assert whole.tolist() == [1] * 20 + [0] * 12


def test_a_waived_fault_that_ends_the_launch_leaves_it_unchecked():
    with pytest.raises(sim.NotSimulated, match="waived, but the launch cannot go on"):
        run("if (n) __trap(); // opspec: ignore", n=np.int32(1))


def test_the_users_line_and_the_cause_come_before_frames_in_headers():
    prelude = '#line 1 "/lib/a.cuh"\nint get(int* p) { return *p; }\nint before(int* p) { return get(p - 1); }'
    first, _, *frames = fault("\nout[t] = before(x + t);", prelude=prelude, x=ints(32), out=ints(32)).splitlines()
    assert first.startswith("k.cu:1: out of bounds")
    assert frames == ["  inside lib/a.cuh:2", "  inside lib/a.cuh:1"]


def test_an_instruction_that_the_simulator_lacks_is_not_the_kernels_fault():
    body = 'if (n) asm volatile("tcgen05.fence::before_thread_sync;");'
    run(body, arch="sm_100a", n=np.int32(0))
    with pytest.raises(sim.NotSimulated, match=r"k.cu:1: the simulator lacks the instruction `tcgen05"):
        run(body, arch="sm_100a", n=np.int32(1))


SUM = (
    "int v = x[t];\nfor (int d = 16; d; d /= 2) { int other = __shfl_down_sync(~0u, v, d); %s }\nif (t == 0) *out = v;"
)


def test_a_shuffle_from_an_absent_lane_is_a_fault_only_when_its_value_is_used():
    x = np.arange(20, dtype=np.int32)
    assert run(SUM % "if (t + d < 20) v += other;", block=20, x=x, out=ints(1)) == x.sum()
    message = fault(SUM % "v += other;", block=20, x=x, out=ints(1))
    assert message.startswith("k.cu:2: undefined shuffle") and "is used at k.cu:3" in message
