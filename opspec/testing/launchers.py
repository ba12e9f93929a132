"""Send a case through a generated launcher. Its arrays are staged as they lie, so it makes the copies too."""

import dataclasses
import weakref
from typing import Any

from opspec.codegen.python.snippets import MISS
from opspec.errors import ArgumentError
from opspec.runtime.arrays import through_views
from opspec.runtime.arrays.foreign_arrays import Lent
from opspec.runtime.arrays.numpy_arrays import NUMPY, aligned_empty
from opspec.runtime.arrays.view import HOST, View
from opspec.runtime.call.checks import Call, check_call
from opspec.runtime.call.launchers import Launchers
from opspec.runtime.call.planning import Planned, Target
from opspec.runtime.call.runner import Runner
from opspec.runtime.call.staging import Staging
from opspec.spec.formats import u8

# Kept from case to case, since a launcher has to be right for other sizes than those that it was first wanted for.
_launchers: weakref.WeakKeyDictionary[Runner, dict[str, Launchers]] = weakref.WeakKeyDictionary()


def run_by_launcher(call: Call, runner: Runner, staging: Staging) -> dict[str, Any]:
    """Return the outputs by name."""
    op, device = call.op, staging.device
    outputs = dict(call.out) or {
        n: NUMPY.empty(o.shape, o.format, HOST, o.strides) for n, o in call.match.outputs.items()
    }
    call = check_call(op, call.arguments, list(outputs.values()) or None)
    planned = Planned(call.state, runner.selector, Target(staging.arch, staging.sm_count, device))
    launchers = _launchers.setdefault(runner, {}).setdefault(staging.arch, Launchers(op))
    launchers.add(planned, through_views.snippets(device.ordinal), dict.fromkeys(call.views, frozenset([View])))
    with staging.session() as session:

        def staged(name: str, view: View, role: str) -> View:
            """The view keeps its own strides: NumPy would change those of an empty array."""
            return dataclasses.replace(view, address=session.map(name, view.numpy(), role), device=device.ordinal)

        passed: dict[str, Any] = {}
        for name, views in call.views.items():
            role = "output" if name in outputs else "inout" if name in call.written else "input"
            group = [staged(name, view, role) for view in views]
            passed[name] = group if call.is_list(name) else group[0]
        workspace = staged("the scratch", NUMPY.view(aligned_empty((planned.workspace_bytes,), u8)), "scratch")
        out = [passed.pop(name) for name in outputs] or None
        place = through_views.Place(Lent(workspace), device.ordinal, 0)
        if launchers.try_all({**call.arguments, **passed}, out, place) is MISS:
            raise ArgumentError(
                "the generated launcher refused a call that the interpreter takes: a fault of opspec's."
            )
    return outputs
