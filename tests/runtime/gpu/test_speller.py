from opspec import Dim, maximum, where
from opspec.runtime.gpu.launcher_checks import Script
from opspec.runtime.gpu.speller import Speller

N, M = Dim("N"), Dim("M")
LONG = sum(N * factor for factor in range(1, 11))  # 55 N


def launcher_for(size):
    script = Script()
    script.add(f"return {Speller(script.let, {}, set()).python(size, {'N': 'n', 'M': 'm'})}")
    return script.define("(n, m)"), "\n".join(script.lines)


def test_a_long_part_is_computed_once():
    share = LONG // maximum(M, 1)
    function, source = launcher_for(share * share + share)
    assert function(2, 11) == 110 and source.count("n * 1)") == 1


def test_a_division_by_zero_in_a_branch_not_taken_is_not_made():
    function, _ = launcher_for(where(M > 0, LONG // M + LONG // M + LONG // M + LONG // M, -1))
    assert (function(2, 0), function(2, 11)) == (-1, 40)
