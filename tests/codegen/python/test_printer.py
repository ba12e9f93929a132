from opspec import Dim, maximum, where
from opspec.codegen.python.launcher import define
from opspec.codegen.python.printer import Printer, Text, indented, without_unused

N, M = Dim("N"), Dim("M")
LONG = sum(N * factor for factor in range(1, 11))  # 55 N


def function_for(size, m_is_settled=True):
    printer = Printer()
    printer.slots |= {"N": Text("n", True), "M": Text("m", m_is_settled)}
    code = printer.code(size)
    source = "\n".join(["def generated(n, m):", *indented([*printer.settling, f"return {code}"])])
    return define(source, {}), "\n".join(printer.settling), code


def test_a_long_part_is_computed_once():
    share = LONG // maximum(M, 1)
    function, settling, _ = function_for(share * share + share)
    assert function(2, 11) == 110 and settling.count("n * 1)") == 1


def test_a_division_by_zero_in_a_branch_not_taken_is_not_made():
    function, *_ = function_for(where(M > 0, LONG // M + LONG // M + LONG // M + LONG // M, -1))
    assert (function(2, 0), function(2, 11)) == (-1, 40)
    function, *_ = function_for(where(M > 0, 100 // N, -1), m_is_settled=False)
    assert (function(0, 0), function(5, 1)) == (-1, 20)


def test_only_what_changes_with_each_call_is_left_for_the_call():
    function, settling, code = function_for(M + N * N * 3, m_is_settled=False)
    assert function(2, 1) == 13 and "n" not in code and "m" not in settling


def test_unused_values_are_dropped():
    assert without_unused(["s1 = 1", "s2 = s1", "s3 = 3", "p4 = f()", "g(s2)"], set()) == [
        "s1 = 1",
        "s2 = s1",
        "p4 = f()",
        "g(s2)",
    ]
