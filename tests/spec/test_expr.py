import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opspec import Dim, SpecError, ceil_div, maximum, minimum, where
from opspec.spec.expr import PYTHON, evaluate, from_json, show, spell, substitute, to_json

A, B = Dim("A"), Dim("B")
FORMS = [
    (ceil_div(A, 4) * B - 1, lambda a, b: (a + 3) // 4 * b - 1),
    (7 - (A - B) % 3, lambda a, b: 7 - (a - b) % 3),
    (minimum(A, B, 9) + maximum(A, -2), lambda a, b: min(a, b, 9) + max(a, -2)),
    (where(B != 0, A // B, -A), lambda a, b: a // b if b else -a),
    ((B > 0) & (A % B == 0) | ~(A >= 3), lambda a, b: (b > 0 and a % b == 0) or a < 3),
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(FORMS), st.integers(0, 20), st.integers(0, 5))
def test_every_form_of_an_expression_has_one_value(form, a, b):
    size, expected = form[0], form[1](a, b)
    values = {"A": a, "B": b}
    assert evaluate(size, values) == expected
    assert substitute(substitute(size, {"B": b}), {"A": a}) == expected
    assert eval(spell(size, PYTHON, str), values.copy()) == expected
    assert evaluate(from_json(json.loads(json.dumps(to_json(size)))), values) == expected


def test_text_has_only_the_brackets_that_it_needs():
    assert show(ceil_div(A, B + 1) == (A + 1) * B % 4) == "ceil_div(A, B + 1) == ((A + 1) * B) % 4"
    assert show((A > 0) & (B > 0) & (A - (B - 1) < 9)) == "A > 0 and B > 0 and A - (B - 1) < 9"


@pytest.mark.parametrize("mistake", [lambda: A > 0 and B > 0, lambda: min(A, B), lambda: A / 2, lambda: A * 1.5])
def test_python_that_cannot_be_symbolic_is_refused(mistake):
    with pytest.raises(SpecError):
        mistake()


@pytest.mark.parametrize("data", [1.5, [], ["+", 1], ["exec", 1, 2], None])
def test_stored_text_that_is_no_expression_is_refused(data):
    with pytest.raises(ValueError, match="not an expression"):
        from_json(data)
