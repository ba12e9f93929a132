"""Check a call whose arrays have only shapes and dtypes, as a framework's are while it traces."""

from collections.abc import Mapping
from typing import Any

from opspec.errors import ArgumentError
from opspec.runtime.arrays.view import Shaped
from opspec.runtime.call.checks import is_present, members, stacked
from opspec.runtime.call.matching import Match, match
from opspec.spec.declaration import Declaration
from opspec.spec.formats import find_format


def shaped(label: str, array: Any) -> Shaped:
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise ArgumentError(
            f"{label} is {'None' if array is None else f'a {type(array).__name__}'}, expected an array."
        )
    format = find_format(array.dtype)
    if format is None:
        raise ArgumentError(f"{label} has dtype {array.dtype}, which opspec has no format for.")
    return Shaped(tuple(array.shape), format)


def input_shapes(op: Declaration, arguments: Mapping[str, Any]) -> dict[str, Shaped]:
    groups = {name: members(op, name, arguments[name]) for name in op.tensors if is_present(op, name, arguments)}
    return {
        name: stacked(name, [shaped(label, array) for label, array in group.items()], name not in group)
        for name, group in groups.items()
    }


def match_shapes(op: Declaration, arguments: Mapping[str, Any]) -> Match:
    return match(op, {**arguments, **input_shapes(op, arguments)})
