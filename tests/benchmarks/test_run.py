import pytest

pytest.importorskip("torch")

from benchmarks import report
from benchmarks.cases import Case, all_cases
from benchmarks.run import merged


def results(copy, card="H100", **times):
    rows = [
        {"op": op, "case": "", "time": time, "clock": "device", "bytes": 100, "flops": 0, "unit": "f32"}
        for op, time in times.items()
    ]
    return {"machine": {"card": card}, "limits": {"copy": copy, "f32": 1}, "cases": rows}


def test_merging_takes_each_cases_latest_row_and_judges_it_by_its_own_run():
    cases = [Case(op, "", "headline", prepare=None) for op in ("new", "kept", "never_run", "redone")]
    whole = merged([results(10, redone=1, kept=20, removed=1), results(20, redone=10, new=5)], cases)
    shares = [(row["op"], report.share_of_limit(row, whole["limits"])[1]) for row in whole["cases"]]
    assert shares == [("new", 1), ("kept", 0.5), ("redone", 0.5)]


def test_results_from_two_kinds_of_gpu_are_not_merged():
    with pytest.raises(ValueError, match="one A100 and one H100"):
        merged([results(1, "A100"), results(1)], [])


def test_no_two_cases_have_one_name():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)
