import dataclasses

import pytest

from benchmarks.mutants import mutants
from benchmarks.mutation import hosts_by_line, hosts_of, verdict
from opspec.testing.targets import find

TARGET = ["token_mass"]


@pytest.fixture(scope="module")
def hosts():
    return hosts_by_line(hosts_of(TARGET, 0, seed=0))


def test_mutants_change_code_and_leave_comments_alone(hosts):
    every = list(mutants(hosts, seed=0))
    assert {mutant.kind for mutant in every} >= {"bound", "index", "operator", "constant"}
    assert all(mutant.before.split("//")[0] != mutant.after.split("//")[0] for mutant in every)


def test_a_mutant_that_is_caught_is_told_from_those_that_do_not_count(hosts):
    mutant = next(m for m in mutants(hosts, seed=0) if m.kind == "index" and not m.file.startswith("lib/"))

    def result(after):
        edited = dataclasses.replace(mutant, after=after)
        return verdict(edited, hosts[mutant.file, mutant.line], find(TARGET), seed=0, most=1)[0]

    assert [result(mutant.after), result("nonsense"), result(f"{mutant.before} ")] == ["fault", "compile", "same PTX"]


def test_the_headers_of_lib_are_edited_where_a_kernel_uses_them(hosts):
    assert any(mutant.file.startswith("lib/") for mutant in mutants(hosts, seed=0))
