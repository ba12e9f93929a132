import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opspec
import opspec.ops
from opspec import Dim, Kernel, Param, Tensor, Variant, ceil_div, f32
from opspec.codegen.lowering.tuned import Winner
from opspec.runtime.call import host_calls
from opspec.runtime.call.checks import check_call
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import device as gpu
from opspec.runtime.store import tuning
from opspec.runtime.tuner import search
from opspec.testing import Case
from opspec.testing.targets import library
from tests.commands import ROOT, build, command

N = Dim("N")
BLOCK_DIM = Param("BLOCK_DIM", (32, 64, 128, 2048), default=32)
STYLE = Param("STYLE", (0, 1, 2, 3))  # see the template
KERNELS = [Kernel("increment.cu.j2", grid=ceil_div(N, BLOCK_DIM), block=BLOCK_DIM)]


@opspec.op(
    inputs={"x": Tensor(f32, N, inplace=True)},
    outputs={"before": Tensor(f32, N)},
    variants=[Variant("even", KERNELS, when=N % 2 == 0, params=[STYLE]), Variant("portable", KERNELS, params=[STYLE])],
)
def increment(x):
    before = x.copy()
    x += 1
    return before


class SimulatedBench:
    """Stands in for the GPU, with times from a formula."""

    card, arch, sm_count = "a simulator", "sm_90a", 8

    def __init__(self, size, cost):
        self.call, self.cost = self.fresh(size), cost

    def fresh(self, size):
        return check_call(increment._declaration, {"x": np.arange(size, dtype="f4")}, np.zeros(size, "f4"))

    def run(self, selector):
        call = self.fresh(self.call.match.sizes["N"])
        host_calls.run(call, selector, host_calls.Simulator(self.arch))
        return {name: call.views[name][0].numpy() for name in call.written}

    def time(self, selector):
        return self.cost(**selector.pins)

    def check_health(self): ...


def larger_and_wronger_is_faster(variant, BLOCK_DIM, STYLE):
    return 1000 / BLOCK_DIM / (1 + STYLE)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_TUNING", str(tmp_path / "tuned.json"))
    increment._runner.selector.forget()
    return tmp_path / "tuned.json"


def chosen(size, sm_count=8, arch="sm_90a", selector=increment._runner.selector):
    plan = selector.select({}, arch, {"N": size, "SM_COUNT": sm_count}).program.plan
    return plan.variant, plan.choices["BLOCK_DIM"]


def test_the_fastest_right_candidate_wins_and_the_others_are_explained():
    result = search.Search(SimulatedBench(100, larger_and_wronger_is_faster), {"variant": ["even"]}).run()
    assert result.best.pins == {"variant": "even", "BLOCK_DIM": 128, "STYLE": 0}
    problems = {(c.pins["BLOCK_DIM"], c.pins["STYLE"]): c.problem for c in result.candidates}
    assert "expected" in problems[128, 1] and "before" in problems[128, 2] and "did not compile" in problems[128, 3]
    assert problems[2048, 0] is not None


def test_with_no_reference_a_candidate_must_agree_with_the_default():
    bench = SimulatedBench(100, larger_and_wronger_is_faster)
    bench.call = dataclasses.replace(
        bench.call, op=dataclasses.replace(bench.call.op, reference=lambda x: NotImplemented)
    )
    result = search.Search(bench, {"variant": ["even"]}).run()
    assert result.best.pins == {"variant": "even", "BLOCK_DIM": 128, "STYLE": 0}
    problems = {(c.pins["BLOCK_DIM"], c.pins["STYLE"]): c.problem for c in result.candidates}
    assert "differs from variant=even" in problems[128, 1]


def test_the_default_stays_unless_it_loses_by_more_than_noise():
    result = search.Search(SimulatedBench(100, lambda BLOCK_DIM, **_: 50 - BLOCK_DIM / 100), {"STYLE": [0]}).run()
    assert result.best.pins == result.default.pins == {"variant": "even", "BLOCK_DIM": 32, "STYLE": 0}


def test_a_large_space_is_climbed_one_param_at_a_time(monkeypatch):
    monkeypatch.setattr(search, "_EXHAUSTIVE", 1)
    result = search.Search(SimulatedBench(101, larger_and_wronger_is_faster), {}).run()
    assert (result.best.pins["BLOCK_DIM"], len(result.candidates)) == (128, 10)


def test_a_long_axis_does_not_hide_a_wrong_result():
    bench = SimulatedBench(2**19, lambda BLOCK_DIM, **_: 1000 / BLOCK_DIM)
    x = bench.call.arguments["x"]
    bench.run = lambda selector: {
        "before": x,
        "x": (x + 1) * np.float32(1.02 if selector.pins["BLOCK_DIM"] == 128 else 1),
    }
    assert search.Search(bench, {"STYLE": [0], "BLOCK_DIM": [64, 128]}).run().best.pins["BLOCK_DIM"] == 64


def test_when_every_candidate_is_wrong_nothing_wins():
    with pytest.raises(opspec.KernelFault, match="no candidate passed"):
        search.Search(SimulatedBench(100, larger_and_wronger_is_faster), {"STYLE": [1], "BLOCK_DIM": [128]}).run()


def test_a_winner_serves_its_card_and_size_class_and_the_calls_of_the_variant_that_it_beat(file, tmp_path, monkeypatch):
    assert chosen(101) == ("portable", 32)
    search.save(search.Search(SimulatedBench(101, larger_and_wronger_is_faster), {"STYLE": [0]}).run())

    def assert_tuned(**more):
        assert [chosen(size, **more)[1] for size in (63, 65, 127, 129)] == [32, 128, 128, 32]
        assert chosen(100, **more) == ("even", 32)
        assert chosen(101, sm_count=132, **more) == ("portable", 32)

    assert_tuned()
    assert chosen(101, arch="sm_80") == chosen(101, selector=Selector(increment._declaration, {"STYLE": 0}))
    bundle = build(f"{__file__}:increment", "--arch", "sm_90a", out=tmp_path / "bundle")
    file.write_text("the bundle needs no tuning file")
    monkeypatch.setenv("OPSPEC_BUNDLE", str(bundle))
    assert_tuned(selector=Selector(increment._declaration, {}))


def test_writers_keep_each_others_entries_and_replace_their_own(file):
    def save(size):
        tuning.save(file, Winner("increment", "sm_90a", 8, {}, {"N": tuning.size_class(size)}, None, {}))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(65)))
    classes = sorted(entry["sizes"]["N"] for entry in json.loads(file.read_text())["entries"])
    assert classes == [[0, 1], [2, 2], [3, 4], [5, 8], [9, 16], [17, 32], [33, 64]]


BY_HAND = """{"format": "opspec-tuning", "version": 1, "entries": [
  {"op": "other", "arch": "sm_80", "use": {}},
  {"op": "increment", "arch": "sm_90", "sizes": {"N": [10, 20]}, "use": {"BLOCK_DIM": 64}, "note": "café, ]"},
]}"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_hand_written_file_is_read(file, encoding):
    file.write_bytes(BY_HAND.replace("\n", "\r\n").encode(encoding))
    assert [chosen(size) for size in (10, 11, 21)] == [("even", 64), ("portable", 64), ("portable", 32)]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("20]},", "20]}", r":3: not JSON"),
        ("[10, 20]", "10", r", entry 2: the size N is 10, expected \[least, most\]"),
        ('"sizes"', '"size"', ", entry 2: there is no field 'size'"),
        ('"sm_90"', "90", ', entry 2: "arch" is 90, expected a string'),
        ('"note"', '"op"', ": 'op' is given twice in .*sm_90"),
        ('"version": 1', '"version": 2', ": this is version 2"),
        ("opspec-tuning", "other", ": this is not a tuning file"),
    ],
)
def test_a_damaged_file_is_named_with_its_place_and_not_overwritten(file, old, new, complaint):
    file.write_text(BY_HAND.replace(old, new))
    for action in (lambda: chosen(10), lambda: tuning.save(file, Winner("a", "sm_80", 1, {}, {}, None, {}))):
        with pytest.raises(opspec.Error, match=rf"tuned\.json{complaint}"):
            action()
    assert file.read_text() == BY_HAND.replace(old, new)


@pytest.mark.parametrize(("old", "new"), [(": 64", ": 65"), ("BLOCK_DIM", "TILE"), ('"N"', '"M"')])
def test_an_entry_that_no_longer_fits_its_op_is_named_and_passed_over(file, old, new):
    file.write_text(BY_HAND.replace(old, new))
    with pytest.warns(UserWarning, match=r"tuned\.json, entry 2: this entry is not used"):
        assert chosen(10) == ("even", 32)


@pytest.mark.parametrize("name", ["INCREMENT", "incremnet"])
def test_an_entry_for_a_misspelt_op_names_the_near_miss(file, name):
    file.write_text(BY_HAND.replace("increment", name).replace(', "note": "café, ]"', ""))
    with pytest.warns(UserWarning, match=f'entry 2: "{name}" is no op. Did you mean "increment"'):
        assert chosen(10) == ("even", 32)


@pytest.mark.filterwarnings("error")
def test_what_was_tuned_for_an_op_of_a_similar_name_is_let_be(file):
    file.write_text(BY_HAND.replace("increment", "increment2"))
    assert chosen(10) == ("even", 32)


@pytest.mark.parametrize("name", ["tune", "bench"])
def test_the_commands_refuse_a_wrong_size_before_they_look_for_a_gpu(name):
    status, printed = command(name, "block_dequant", "--set", "M=many")
    assert (status, "M must be a whole number" in printed) == (2, True)


@pytest.mark.gpu
def test_tuning_on_the_gpu_leaves_the_arrays_alone_and_changes_the_next_call(file):
    torch = pytest.importorskip("torch")
    x, out = torch.arange(2**22, dtype=torch.float32, device="cuda"), torch.zeros(2**22, device="cuda")
    original = x.clone()
    increment(x.clone(), out=out.clone())
    result = increment.tune(x, out=out)
    assert torch.equal(x, original) and not out.any()
    assert result.best.pins["STYLE"] == 0 and result.best.pins["BLOCK_DIM"] in (64, 128)
    assert {c.pins["STYLE"] for c in result.candidates if c.problem is None} == {0}
    assert not increment._runner.launchers._known
    for size in (2**22, 2**22, 100, 100):  # the launcher of one size class must not take the other
        assert torch.equal(increment(x[:size].clone()), original[:size])
    blocks = [key[1].plan.choices["BLOCK_DIM"] for key in increment._runner.launchers._known]
    assert blocks == [result.best.pins["BLOCK_DIM"], 32]
    assert tuning.load(file)[0].multiprocessors == gpu.get(0).sm_count


@pytest.mark.gpu
def test_bench_times_what_tune_saved():
    arguments = (ROOT / "examples/axpy/axpy.py", "--set", f"N={2**22}", "--set", "T=f16", "--json")
    (tuned,), report = (json.loads(command(name, *arguments)[1]) for name in ("tune", "bench"))
    (timed,) = report["results"]
    assert (timed["pins"], timed["tuned"], timed["bytes"]) == (tuned["best"]["pins"], True, 6 * 2**22)
    assert timed["shares"]["copy"] == pytest.approx(
        timed["bytes"] / timed["microseconds"] * 1e6 / report["limits"]["copy"]
    )


@pytest.mark.filterwarnings("error")
def test_each_shipped_entry_is_chosen_for_a_call_in_its_size_class():
    ops = {op.__name__: op for op in library()}
    files = Path(opspec.ops.__file__).parent.rglob(tuning.DEFAULTS)
    entries = [entry for path in files for entry in tuning.load(path)]
    assert entries
    for entry in entries:
        op = ops[entry.op]._declaration
        sizes = {name: most for name, (_, most) in entry.sizes.items()}
        arguments = Case(None, entry.choices, sizes).arguments(ops[entry.op])
        call = check_call(op, {name: arguments[name] for name in op.inputs})
        values = call.values | {"SM_COUNT": entry.multiprocessors}
        plan = Selector(op, {}).select(call.match.choices, entry.arch, values).program.plan
        assert plan.tuned and plan.variant == entry.use["variant"], entry
