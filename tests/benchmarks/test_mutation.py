import dataclasses

import pytest

from benchmarks.mutation import included_lines, mutants, verdict
from opspec.ops import dispatch_probability


@pytest.fixture(scope="module")
def every_mutant():
    lines = included_lines(["dispatch_probability"], 0)
    return list(mutants({line: [host] for line, host in sorted(lines) if host[1] == "portable"}, seed=0))


def test_mutants_change_code_and_leave_comments_alone(every_mutant):
    assert {mutant.kind for mutant in every_mutant} == {"bound", "index", "operator", "constant"}
    assert all(mutant.before.split("//")[0] != mutant.after.split("//")[0] for mutant in every_mutant)


def test_a_mutant_that_does_not_compile_is_told_from_one_that_is_caught(every_mutant):
    mutant = next(mutant for mutant in every_mutant if "out[(i) + 1]" in mutant.after)
    assert verdict(mutant, [dispatch_probability], seed=0)[0] == "fault"
    assert verdict(dataclasses.replace(mutant, after="nonsense"), [dispatch_probability], seed=0)[0] == "compile"
