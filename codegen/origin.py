"""Where an op was declared, and the command that builds it from there."""

import shlex
import sys

from opspec.codegen.lowering.choices import is_set
from opspec.codegen.lowering.plan import Plan
from opspec.spec.declaration import Declaration


def is_library(op: Declaration) -> bool:
    return (op.reference.__module__ or "").startswith("opspec.ops.")


def target_of(op: Declaration) -> str:
    """What the commands call this op. A module of a package goes by name, since it may import its neighbours."""
    if is_library(op):
        return op.declared_name
    module = sys.modules.get(op.reference.__module__)
    if (spec := getattr(module, "__spec__", None)) and spec.parent:
        return f"{spec.name}:{op.declared_name}"
    return f"{getattr(module, '__file__', None) or op.reference.__code__.co_filename}:{op.declared_name}"


def build_command(op: Declaration, plan: Plan) -> str:
    """Builds every variant of the plan's specialisation."""
    words = ["opspec", "build", target_of(op), "--arch", plan.arch]
    for name, value in plan.choices.items():
        implied = value == op.params[name].default if name in op.params else not is_set(op, name, plan.choices)
        if name in op.switches or not implied:
            words += ["--set", f"{name}={str(value).lower()}"]
    return shlex.join([*words, "--out", "DIR"])
