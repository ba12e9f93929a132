"""Read a call's arguments: each array's library, device and view, and from those the call's signature."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opspec.codegen.lowering.signature import Signature, choose_dtypes, either, label
from opspec.errors import ArgumentError
from opspec.runtime.arrays.detect import library_of
from opspec.runtime.arrays.foreign_arrays import FOREIGN
from opspec.runtime.arrays.library import Library, format_of_array, stream_handle
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.view import HOST, Shaped, View
from opspec.runtime.call import scalars
from opspec.spec.arguments import Flag
from opspec.spec.declaration import Declaration
from opspec.spec.formats import find_format
from opspec.spec.symbols import DType

Labelled = dict[str, dict[str, Any]]  # for each array argument, its arrays by what the caller calls them


@dataclass(frozen=True)
class Arrays:
    views: dict[str, list[View]]  # of the inputs that are present and of `out`; only a list has more than one
    library: Library  # that the results are to be of
    device: int
    stream: int
    native_library: Library | None  # the same, if it is one that opspec knows and every array is plainly its own


def named_outputs(op: Declaration, out: Any) -> dict[str, Any]:
    if out is None:
        return {}
    arrays = out if isinstance(out, tuple | list) else (out,)
    if len(arrays) != len(op.outputs):
        expected = f"expected {len(op.outputs)}: ({', '.join(op.outputs)})"
        raise ArgumentError(f"{op.out_keyword} holds {len(arrays)} arrays, {expected}.")
    return dict(zip(op.outputs, arrays, strict=True))


def is_list(op: Declaration, name: str | None, arguments: Mapping[str, Any]) -> bool:
    return name is not None and name == op.list_input and isinstance(arguments[name], list | tuple)


def labelled(op: Declaration, arguments: Mapping[str, Any], out: Any) -> Labelled:
    groups: Labelled = {}
    for name, tensor in op.tensors.items():
        if is_list(op, name, arguments):
            groups[name] = {f"{name}[{index}]": item for index, item in enumerate(arguments[name])}
            if not groups[name]:
                raise ArgumentError(f"{name} holds 0 arrays, expected 1 or more: an empty list has no shape or dtype.")
        elif arguments[name] is not None or not tensor.optional:
            groups[name] = {name: arguments[name]}
    return groups | {name: {label(op, name): array} for name, array in named_outputs(op, out).items()}


@contextmanager
def _about(label: str) -> Iterator[None]:
    """Libraries say what is wrong with an array, and leave its name to us."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{label} {error}.") from None


def read_shapes(op: Declaration, arguments: Mapping[str, Any], out: Any) -> dict[str, list[Shaped]]:
    """For arrays that have only shapes and dtypes, as a framework's do while it traces."""

    def shaped(label: str, array: Any) -> Shaped:
        with _about(label):
            if not (hasattr(array, "shape") and hasattr(array, "dtype")):
                raise ArgumentError(f"is {'None' if array is None else f'a {type(array).__name__}'}, expected an array")
            return Shaped(tuple(array.shape), format_of_array(array.dtype))

    return {name: [shaped(*pair) for pair in group.items()] for name, group in labelled(op, arguments, out).items()}


def read_arrays(op: Declaration, arguments: Mapping[str, Any], out: Any, stream: Any, is_bound: bool = False) -> Arrays:
    groups = labelled(op, arguments, out)
    libraries, library, device = _locate({label: array for group in groups.values() for label, array in group.items()})
    current = 0 if device == HOST else library.current_stream(device)
    handle = current if stream is None else stream_handle(stream)

    def view(name: str, label: str, array: Any) -> View:
        with _about(label):
            found = libraries[label].view(array, handle)
            if (name in op.outputs or op.tensors[name].inplace) and not found.writable:
                raise ArgumentError("is written, but is read-only. Pass a copy")
            if found.is_snapshot and (is_bound or (handle != current and libraries[label] is not FOREIGN)):
                where = "a bound call would not follow" if is_bound else "is not made on the stream that was given"
                raise ArgumentError(f"can be read only through a copy, as a negated view is, which {where}. Copy it")
            return found

    views = {name: [view(name, *pair) for pair in group.items()] for name, group in groups.items()}
    is_plain = not any(view.is_snapshot for group in views.values() for view in group)
    is_native = is_plain and library is not FOREIGN and all(other is library for other in libraries.values())
    return Arrays(views, library, device, handle, library if is_native else None)


def _locate(arrays: Mapping[str, Any]) -> tuple[dict[str, Library], Library, int]:
    """Return each array's library, the library that the results are to be of, and the device."""
    libraries, devices = {}, {}
    for name, array in arrays.items():
        with _about(name):
            libraries[name] = library_of(array)
            devices[name] = libraries[name].device(array)
    if not arrays:
        return {}, NUMPY, HOST
    first = next((name for name in arrays if libraries[name] is not FOREIGN), next(iter(arrays)))
    for name in arrays:
        if devices[name] != devices[first]:
            here, there = ("the host" if devices[n] == HOST else f"GPU {devices[n]}" for n in (name, first))
            raise ArgumentError(f"{name} is on {here}, but {first} is on {there}. Put all arrays on one device.")
        if devices[first] != HOST and libraries[name] not in (libraries[first], FOREIGN):
            raise ArgumentError(
                f"{name} is a {libraries[name].name} array, but {first} is a {libraries[first].name} array. "
                "Each library has its own stream and allocator: convert one with from_dlpack."
            )
    return libraries, libraries[first], devices[first]


def signature_of(
    op: Declaration, arguments: Mapping[str, Any], arrays: Mapping[str, Sequence[View | Shaped]]
) -> Signature:
    switches = {
        name: scalars.flag(name, arguments[name]) if isinstance(op.inputs[name], Flag) else arguments[name] is not None
        for name in op.switches
    }
    formats = {}
    for name, kind in op.inputs.items():
        if isinstance(kind, DType):
            if (format := find_format(arguments[name])) is None:
                raise ArgumentError(f"{name} is {arguments[name]!r}, expected a dtype: {either(kind.formats)}.")
            formats[name] = format
    for name, (first, *others) in arrays.items():
        formats[name] = first.format
        for index, other in enumerate(others, start=1):
            if (other.shape, other.format) != (first.shape, first.format):
                raise ArgumentError(
                    f"{name}[{index}] is {other.format}{list(other.shape)}, but {name}[0] is "
                    f"{first.format}{list(first.shape)}. The arrays of a list must have one shape and dtype."
                )
    ranks = tuple((name, len(items[0].shape) + is_list(op, name, arguments)) for name, items in arrays.items())
    choices = tuple(choose_dtypes(op, formats, switches).items())
    return Signature(op, choices, ranks, is_list(op, op.list_input, arguments))
