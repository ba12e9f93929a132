"""Each kind of fault that drawn cases miss is found, and the same kernel without it passes."""

import re

import pytest

from opspec import ARCH, ArgumentError, Values, Within, aligned
from opspec.testing import fuzz, replay
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.search import Options, search
from tests.testing.samples import kinds

FAULTS = {
    kinds.capped_grid: "never written",
    kinds.large_variant: r"y\[\d+\] is .*expected",
    kinds.second_pass: r"y\[0\] is \d+, expected",
    kinds.empty_axis: "out of bounds",
    kinds.narrow_offset: r"(?s)^kinds.cu.j2:\d+: .*32-bit.*max.*M=\d{7}",
    kinds.large_values: r"(?s)is -50000.0, expected.*`scales`",
    kinds.wide_integers: r"expected -?\d{10}",
    kinds.index_from_nan: "out of bounds",
    kinds.unused_tail: "is nan",
    kinds.any_order: "predicate same_elements rejects kept",
}


def run(op, **options):
    return search(op, Options(FuzzTarget("sim", "sm_90a"), **{"examples": 32, "shrink": False} | options))


@pytest.mark.parametrize("kind", FAULTS, ids=lambda kind: kind.__name__)
def test_the_fault_is_found_and_replays(kind):
    report = run(op := kind(fault=True))
    assert report.verdict == "fail" and re.search(FAULTS[kind], report.failure.message)
    with pytest.raises(AssertionError, match="To reproduce it"):
        replay(op, report.failure.case, backend="sim")


@pytest.mark.parametrize("kind", FAULTS, ids=lambda kind: kind.__name__)
def test_without_the_fault_it_is_ok(kind):
    report = run(kind(fault=False))
    assert (report.failure, report.unchecked) == (None, [])


def test_a_large_case_is_shrunk_to_where_the_fault_starts():
    assert run(kinds.capped_grid(fault=True), shrink=True).failure.case.sizes == {"N": 300 * 64 + 1}


def test_a_declared_limit_or_range_is_kept_to():
    assert run(kinds.narrow_offset(fault=True, most_rows=2**21)).verdict == "ok"
    assert run(kinds.large_values(fault=True, values=Values(scales=(0.1, 1000)))).verdict == "ok"


def test_nan_that_is_handled_otherwise_is_a_note_which_fails_only_when_strict():
    op = kinds.large_values(fault=False)
    report = fuzz(op, examples=32, backend="sim")
    assert report.verdict == "ok" and re.search("NaN or infinity .* expected nan", *report.notes)
    with pytest.raises(AssertionError, match="note: NaN or infinity"):
        fuzz(op, examples=32, backend="sim", strict=True)


def test_a_size_that_is_refused_is_a_note_unless_it_is_the_example():
    assert re.search("refused from N=65536 on: the grid's y size", *run(kinds.rows_along_y()).notes)
    assert run(kinds.rows_along_y(example={"N": 70_000})).failure.kind == "refusal"


@pytest.mark.parametrize(
    ("op", "words", "passes"),
    [
        (kinds.large_variant(fault=True, start=2**33), "variant large: found no call", True),
        (kinds.plain(reference=kinds.no_reference), "no reference", True),
        (kinds.plain(compare=Within(rtol=1)), "bound of y is too wide", True),
        (kinds.plain("unknown_instruction"), "lacks the instruction `txq", False),
    ],
)
def test_what_could_not_be_checked_makes_the_verdict_incomplete(op, words, passes):
    report = run(op, examples=4)
    assert report.to_json()["verdict"] == "incomplete" and report.failure is None and words in report.unchecked[0]
    assert (report.passes(), report.passes(strict=True)) == (passes, False)


@pytest.mark.gpu
def test_where_the_default_is_a_gpu_a_race_that_it_gets_right_is_still_found(monkeypatch):
    monkeypatch.delenv("OPSPEC_BACKEND", raising=False)
    with pytest.raises(AssertionError, match=r"(?s)race in shared memory.*on the simulator"):
        fuzz(kinds.plain("unsynchronised"))


def test_a_run_without_the_planned_cases_says_that_it_is_short():
    assert [run(kinds.plain(), examples=count).to_json()["short"] for count in (4, 32)] == [True, False]


def test_a_time_limit_that_cuts_the_planned_cases_short_says_so():
    assert "the time ran out" in run(kinds.plain(), examples=None, seconds=0.01).unchecked[0]


def test_requirements_on_the_architecture_and_on_addresses_are_respected():
    op = kinds.plain(requires=[ARCH >= 90, aligned("x", 16)])
    assert run(op, examples=16).verdict == "ok"
    with pytest.raises(ArgumentError, match=r"on sm_80. It requires ARCH >= 90"):
        fuzz(op, backend="sim", arch="sm_80")
