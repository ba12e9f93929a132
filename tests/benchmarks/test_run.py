import os
from contextlib import closing
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from benchmarks import measuring, report, timing, worker  # noqa: E402
from benchmarks.cases import Case, Contest, all_cases  # noqa: E402
from benchmarks.measuring import Known  # noqa: E402
from benchmarks.peers import LessAccurateError, Peer, agrees_with, imported, require_close  # noqa: E402
from benchmarks.run import merged, without_failing_peers  # noqa: E402
from benchmarks.worker import Worker, WorkError  # noqa: E402


def results(copy, card="H100", **times):
    rows = [
        {"op": op, "case": "", "time": time, "clock": "device", "bytes": 100, "flops": 0} for op, time in times.items()
    ]
    return {"machine": {"card": card, "date": "today"}, "limits": {"copy": copy, "tensor": 1}, "cases": rows}


def test_merging_takes_each_cases_latest_row_and_judges_it_by_its_own_run():
    cases = [Case(op, "", "headline", prepare=None) for op in ("new", "kept", "never_run", "redone")]
    whole = merged([results(10, redone=1, kept=20, removed=1), results(20, redone=10, new=5)], cases)
    shares = [(row["op"], report.share_of_limit(row, whole["limits"])[1]) for row in whole["cases"]]
    assert shares == [("new", 1), ("kept", 0.5), ("redone", 0.5)]


def test_results_from_two_kinds_of_gpu_are_not_merged():
    with pytest.raises(ValueError, match="one A100 and one H100"):
        merged([results(1, "A100"), results(1)], [])


def test_each_case_has_a_name_of_its_own_and_a_table():
    cases, tabled = all_cases(), " ".join(report.TABLES.values()).split()
    assert len({case.name for case in cases}) == len(cases)
    assert {case.op for case in cases if case.clock == "device"} <= set(tabled)


class InThisProcess(Worker):
    """A worker that takes closures."""

    def _open(self):
        self._process = self
        worker._start(self._peer, self._setup)

    def submit(self, function, *arguments):
        self.result = partial(function, *arguments)
        return self

    def shutdown(self): ...


@pytest.fixture
def row_beside(monkeypatch):
    """Each function here returns its own time."""
    monkeypatch.setattr(worker, "_running_peer", None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "peak_memory", lambda _: 0)
    monkeypatch.setattr(timing, "least_time", lambda function: function())
    monkeypatch.setattr(timing, "device_times", lambda functions: {name: run() for name, run in functions.items()})

    def row_beside(shared=False, **peers):
        case = Case("op", "", "small", lambda: Contest(lambda: 1, lambda: None, peers, 0))
        return without_failing_peers(InThisProcess(int), partial(measuring.row_of, case), Known(), shared)

    return row_beside


def fail(error, *_):
    raise error


def is_even(function):
    assert function() % 2 == 0, "it is odd"


def test_a_missing_wrong_or_broken_peer_is_named_and_the_others_are_timed(row_beside):
    row = row_beside(
        missing=Peer(lambda: imported("no_such_peer", "scan"), is_even),
        wrong=Peer(lambda: [lambda: 2, lambda: 3], is_even),
        broken=Peer(partial(fail, RuntimeError("no kernel")), is_even),
        right=Peer(lambda: [lambda: 8, lambda: 4, lambda: 6], is_even),
    )
    assert (row["time"], row["peers"]) == (1, {"right": 4})
    reasons = {"missing": "No module named 'no_such_peer'", "wrong": "it is odd", "broken": "RuntimeError: no kernel"}
    assert all(reason in row["absent"][name] for name, reason in reasons.items())


def test_being_less_accurate_than_a_peer_fails_the_case(row_beside):
    with pytest.raises(WorkError, match="twice its error"):
        row_beside(better=Peer(lambda: int, partial(fail, LessAccurateError("twice its error"))))


def test_a_peer_is_not_blamed_for_memory_that_other_processes_hold(row_beside):
    with pytest.raises(WorkError):
        row_beside(shared=True, large=Peer(partial(fail, RuntimeError("CUDA out of memory")), is_even))


def test_a_crash_names_the_peer_and_the_work_goes_on_in_a_new_process():
    with closing(Worker(int)) as crashing:
        first = crashing.call(os.getpid)
        with pytest.raises(WorkError, match="it ended its process") as caught:
            crashing.call(exec, "import os; from benchmarks import worker; worker.blame('vLLM'); os._exit(1)")
        assert caught.value.peer == "vLLM" and crashing.call(os.getpid) != first


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_one_wrong_element_among_many_fails_a_peer(wrong):
    expected = torch.ones(10**5)
    require_close([1.01 * expected], [expected])
    with pytest.raises(AssertionError, match="in one element"):
        require_close([torch.cat([expected[1:], torch.tensor([wrong])])], [expected])


def test_a_peer_that_updates_a_state_starts_from_the_same_one_and_is_judged_by_it_too():
    state = torch.ones(4)
    check = agrees_with(lambda: state.mul_(2).sum(), state)
    check(lambda: state.add_(state).sum())
    with pytest.raises(AssertionError, match="result 1"):
        check(lambda: 2 * state.sum())
