"""The interpreter, the launchers and the exported C refuse the same calls, and issue the same commands for the rest."""

import dataclasses
import math
import random
import re
import subprocess
from pathlib import Path

import pytest

from opspec import Scalar
from opspec.codegen.c.released import released
from opspec.testing.targets import find, library
from tests.codegen.c import calling
from tests.codegen.c.consumers import SM_COUNT, Consumers, on_device
from tests.commands import ROOT
from tests.runtime.gpu.fake_driver import Launched
from tests.samples.ops import histogram, reverse, update

pytestmark = calling.needs_cc

OPS = [*library(), update, histogram, reverse, *find([f"{ROOT}/examples/hopper_matmul/matmul.py"])]


@pytest.fixture(scope="module")
def consumers(tmp_path_factory):
    contents = [entry for op in OPS for entry in calling.two_specialisations(op, "sm_90a")]
    with pytest.MonkeyPatch.context() as patch:
        yield Consumers(tmp_path_factory.mktemp("export"), contents, patch)


def spoiled(call, pick):
    """The call with one thing changed that C can say too: an address, a stride or a scalar. It may still be valid."""
    op, arguments = call.op, {name: on_device(value) for name, value in call.arguments.items()}
    arrays = {name: on_device(array) for name, array in call.out.items()} | {n: arguments[n] for n in op.tensors}
    arrays = {name: view for name, view in arrays.items() if view is not None}
    scalars = [name for name, kind in op.inputs.items() if isinstance(kind, Scalar) and arguments[name] is not None]
    name = pick([*arrays, *call.written, *scalars])
    if name in scalars:
        is_float = isinstance(call.scalars[name].ravel().tolist()[0], float)
        value = pick([-1.0, 0.0, math.nan, math.inf, 1e30] if is_float else [0, 1, 2**31 - 1, 2**62])
        arguments[name] = (value,) * op.inputs[name].count if op.inputs[name].count else value
    else:
        view, other = (
            group[-1] if isinstance(group, list) else group for group in (arrays[name], pick([*arrays.values()]))
        )
        shift = view.format.size
        changes = [
            {"address": a} for a in (0, view.address + 1, view.address + shift, other.address, other.span[1] - shift)
        ]
        if name in op.tensors and op.tensors[name].strided and len(view.shape) > 1:
            first, *rest = view.strides
            changes += [{"strides": (stride, *rest)} for stride in (0, shift, -first, first + shift)]
        view = dataclasses.replace(view, **pick(changes))
        arrays[name] = [*arrays[name][:-1], view] if isinstance(arrays[name], list) else view
    return arguments | {n: arrays[n] for n in op.tensors if n in arrays}, [arrays[name] for name in call.out] or None


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_all_three_refuse_the_same_calls_and_issue_the_same_commands(consumers, op):
    pick, outcomes = random.Random(0).choice, []
    for case in calling.cases(op, consumers.contents, SM_COUNT, each=2):
        drawn = case.arguments(op)  # in any layout, some of which need a copy
        out = drawn.pop(op._declaration.out_keyword)
        assert consumers.in_python(op._declaration, drawn, out) is not None
        call = calling.call_of(op, case)
        outcomes.append(consumers.agree(call.op, call.arguments, list(call.out.values()) or None))
        assert outcomes[-1] is not None
        outcomes += [consumers.agree(call.op, *spoiled(call, pick), like=call) for _ in range(4)]
    assert None in outcomes and any(isinstance(one, Launched) for commands in outcomes for one in commands or ())


def test_every_released_function_is_declared_as_it_was(consumers):
    source, folder = Path(__file__).with_name("released.c"), Path(consumers.library._name).parent
    result = subprocess.run(["cc", "-fsyntax-only", f"-I{folder}", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(hasattr(consumers.library, name) for name in re.findall(r"int (\w+)\(", source.read_text()))


@pytest.mark.parametrize("op", [op for op in OPS if released(op._declaration)], ids=lambda op: op.__name__)
def test_a_released_function_does_what_python_does_without_the_newer_arguments(consumers, monkeypatch, op):
    plain = next(entry for entry in consumers.contents if entry.op is op._declaration)  # it has every option off
    call, earlier = calling.call_of(op, next(calling.cases(op, [plain], SM_COUNT, each=1))), released(op._declaration)
    expected, arguments = consumers.in_python(call.op, call.arguments, [*call.out.values()]), calling.c_arguments(call)
    monkeypatch.setattr(calling, "function_name", lambda _: earlier.name)
    assert consumers.in_c(call.op, {a.name: arguments[a.name] for a in earlier.arguments}, expected) == ("OK", expected)
