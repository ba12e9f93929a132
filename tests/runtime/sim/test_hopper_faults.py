"""Each test edits a correct kernel. A fault must be caught at the right lines, and a harmless edit must pass."""

from dataclasses import replace

import numpy as np
import pytest

from opspec.errors import KernelFault
from opspec.runtime import sim
from tests.probes import catalogue, launch

PROBES = {probe.name: probe for probe in catalogue.exact_probes()}
PIPELINE, BOX, PRODUCT = PROBES["pipeline"], PROBES["box-swizzle64"], PROBES["warpgroup_product-16-16"]

ACQUIRE, WAIT = "shared.pipeline.acquire(step, sizeof(shared.x[0]))", "shared.pipeline.wait(step);"
RELEASE, FINISH = "if (step > 0) shared.pipeline.release(step - 1);", "wgmma_wait<0>(d);"
LOAD, MULTIPLY, STORE, STAGE = "tma_load(shared.x", "wgmma(d,", "tma_store(out_map", "stmatrix("
FENCE, ANNOUNCE = "fence_proxy_async();", "pipeline.acquire("


def edited(probe, edits, folder):
    text = (launch.KERNELS / f"{probe.template}.cu.j2").read_text()
    for old, new in edits.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / f"{probe.template}.cu.j2").write_text(text)
    return text


def fault(name, edits, says, *lines, probe=PIPELINE):
    return pytest.param(probe, edits, says, lines, id=name)


def byte_count(size):
    return {ACQUIRE: f"shared.pipeline.acquire(step, {size})"}


FAULTS = [
    fault("no wait for a stage", {WAIT: ""}, "never written|not been waited for", MULTIPLY),
    fault("no wait for a later stage", {WAIT: f"if (step < 2) {WAIT}"}, "deadlock(?s:.*)missing wait", ANNOUNCE),
    fault("no wait for the last stage", {WAIT: f"if (step < 4) {WAIT}"}, "not been waited for", LOAD, MULTIPLY),
    fault("no wait for the bias", {"shared.bias_ready.wait(0);": ""}, "not been waited for", "bulk_load(", "bias[0]"),
    fault("wrong parity", {"bias_ready.wait(0)": "bias_ready.wait(1)"}, "not been waited for", "bulk_load(", "bias[0]"),
    fault("no wait for the product", {FINISH: ""}, "missing wait: read of an accumulator", MULTIPLY, "pack2"),
    fault("one group too few", {FINISH: "wgmma_wait<1>(d);"}, "read of an accumulator", MULTIPLY, "pack2"),
    fault("no commit", {"wgmma_commit();": ""}, "not been waited for", LOAD, MULTIPLY),
    fault("no wait for the store", {"tma_store_wait_read<0>();": ""}, "missing wait: the block ended", STORE),
    fault("store not committed", {"tma_store_commit();": ""}, "missing wait: the block ended", STORE),
    fault("store's source overwritten", {"tma_store_commit();": "*shared.result[group].at(0, 0) = 1.0f;"},
          "not been waited for", STORE, "= 1.0f"),
    fault("too few bytes", byte_count(8192), "wrong byte count.*expects 8192 .* bring 16384", ANNOUNCE, LOAD),
    fault("too many bytes", byte_count(16400), "wrong byte count.*expects 16400 .* bring 16384", ANNOUNCE, LOAD),
    fault("released too early", {RELEASE: "shared.pipeline.release(step);"}, "not been waited for", LOAD, MULTIPLY),
    fault("refilled too early", {ACQUIRE: "shared.pipeline.full[step % 2]; full.arrive_expect_tx(16384)"},
          "stage reused too early", "full.arrive_expect_tx", LOAD),
    fault("too few consumers", {"init(8)": "init(4)"}, "too many arrivals", "pipeline.release"),
    fault("too many consumers", {"init(8)": "init(9)"}, "deadlock(?s:.*)of its 9 arrivals", ANNOUNCE, WAIT),
    fault("no proxy fence before a store", {FENCE: ""}, "missing proxy fence", STAGE, STORE),
    fault("fence too early", {FENCE: "", FINISH: FINISH + FENCE}, "missing proxy fence", STAGE, STORE),
    fault("fence in one warp", {FENCE: f"if (warp == 0) {FENCE}"}, "missing proxy fence", STAGE, STORE),
    fault("no proxy fence before a product", {FENCE: ""}, "missing proxy fence", "<uint4*>", MULTIPLY, probe=PRODUCT),
    fault("no wgmma fence", {"wgmma_fence(d);": ""}, "missing wgmma.fence: the warpgroup's first", MULTIPLY),
    fault("one wgmma fence for all", {"wgmma_fence(d);": "if (step == 0) wgmma_fence(d); else d[0] *= 2;",
          "wgmma_wait<1>();": "wgmma_wait<0>(d);"}, "missing wgmma.fence: a register", MULTIPLY, "*= 2"),
    fault("no wgmma fence after zeroing", {"wgmma_wait<1>();": "wgmma_wait<0>(d);",
          "wgmma_fence(d);": "if (step == 0) wgmma_fence(d); else if (step == 3) for (float& v : d) v = 0;"},
          "missing wgmma.fence: a register", MULTIPLY),
    fault("accumulator changed in flight", {"wgmma_commit();": "wgmma_commit(); d[0] = step * 0.3f;"},
          "missing wait: write to an accumulator|a register", MULTIPLY),
    fault("fragment changed in flight", {"wgmma_wait<0>(d);": "wgmma_wait<1>();",
          "  float* rows": "wgmma_wait<0>(d); float* rows"},
          "write to a fragment of A", MULTIPLY, "ldmatrix", probe=PRODUCT),
    fault("no barrier after init", {"__syncthreads();": ""}, "race in shared memory", ".init("),
    fault("no init", {"shared.bias_ready.init(1);": ""}, "there is no mbarrier", "arrive_expect_tx"),
    fault("too many registers", {"<232>": "<240>"}, r"deadlock.*\[240, 240, 40\]"),
    fault("part of a warpgroup", {"grow_registers<232>();": "if (warp == 3) return;"}, "divergent warpgroup"),
    fault("descriptors differ", {"64 * group, k)": "8 * warp, k)"}, "different matrix descriptors", MULTIPLY),
    fault("wrong rank", {"full, 0, 64": "full, 0, 0, 64"}, "3 coordinates .* 2 axes", LOAD),
    fault("misaligned coordinate", {"64 * step)": "63 * step)"}, "misaligned copy: the last coordinate", LOAD),
    fault("misaligned box", {"offset = table[2]": "offset = 16"}, "the shared address", probe=BOX),
    fault("box past the end", {"offset = table[2]": "offset = 3968"}, "out of bounds", probe=BOX),
    fault("negative store", {"64 * group, 0);": "-8, 0);"}, "negative coordinate", STORE),
    fault("load abandoned", {"barrier.wait(0);": "return;"}, "nobody waited", "tma_load(", probe=BOX),
]  # fmt: skip


@pytest.mark.parametrize(("probe", "edits", "says", "lines"), FAULTS)
def test_a_fault_is_reported_with_its_lines(probe, edits, says, lines, tmp_path):
    text = edited(probe, edits, tmp_path).splitlines()
    with pytest.raises(KernelFault, match=says) as caught:
        launch.simulate(probe, tmp_path)
    for fragment in lines:
        places = [f"{probe.template}.cu.j2:{n}" for n, line in enumerate(text, 1) if fragment in line]
        assert any(place in str(caught.value) for place in places), fragment


CORRECT = {
    "one fence after the barrier": {FENCE: "", STORE: FENCE + STORE},
    "one thread releases for its warpgroup": {
        "init(8)": "init(2)",
        RELEASE: "if (step > 0 && threadIdx.x % 128 == 0) shared.pipeline.empty[(step - 1) % 2].arrive();",
    },
    "bytes announced after the copy": {
        ACQUIRE: "shared.pipeline.acquire(step)",
        "64 * step);": "64 * step); full.arrive_expect_tx(16384);",
    },
    "a peek before the wait": {WAIT: f"if (!shared.pipeline.full[step % 2].try_wait(step / 2 % 2)) {WAIT}"},
    "a wait that only the data makes certain": {
        "wgmma_wait<1>();": "if (step == steps - 1) wgmma_wait<0>(d); else wgmma_wait<1>();",
        "    }\n    " + FINISH: "    }\n",
    },
}


@pytest.mark.parametrize("edits", CORRECT.values(), ids=list(CORRECT))
def test_another_correct_pipeline_raises_no_alarm(edits, tmp_path):
    edited(PIPELINE, edits, tmp_path)
    assert (
        launch.simulate(PIPELINE, tmp_path, sim.Schedule(notes=(notes := []))).tobytes() == PIPELINE.expected.tobytes()
    )
    assert notes == []


@pytest.mark.parametrize(("release", "noted"), [("release", []), ("release_after_wgmma", ["proxy"])])
def test_a_stage_that_ordinary_loads_read_needs_a_proxy_fence_before_its_refill(release, noted, tmp_path):
    peek = "*(volatile short*)x.at(0, 0);"
    edited(PIPELINE, {"wgmma_commit();": "wgmma_commit();" + peek, "pipeline.release": f"pipeline.{release}"}, tmp_path)
    launch.simulate(PIPELINE, tmp_path, sim.Schedule(notes=(notes := [])))
    assert [note.kind for note in notes] == noted


def test_a_map_that_overstates_its_array_is_out_of_bounds():
    with pytest.raises(KernelFault, match=r"out of bounds.*the input `in`"):
        launch.simulate(replace(PIPELINE, data=np.zeros(1000, np.float16)))
