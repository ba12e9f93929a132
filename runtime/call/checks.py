"""A checked call: its arrays as views, its scalars rounded, and where it is to run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opspec.codegen.lowering.choices import format_of
from opspec.codegen.lowering.plan import longest_list
from opspec.errors import ArgumentError
from opspec.runtime.arrays.detect import library_of, stream_handle
from opspec.runtime.arrays.foreign_arrays import FOREIGN
from opspec.runtime.arrays.library import Library
from opspec.runtime.arrays.numpy_arrays import NUMPY
from opspec.runtime.arrays.view import HOST, Shaped, View, dense_strides
from opspec.runtime.call import scalars
from opspec.runtime.call.matching import Match, match
from opspec.spec.arguments import MAX_LIST_LENGTH, Scalar, Seed, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.symbols import Maybe


@dataclass(frozen=True)
class Call:
    op: Declaration
    arguments: Mapping[str, Any]  # as they were passed
    out: Mapping[str, Any]  # the caller's own outputs: all of them, or none
    match: Match
    views: dict[str, list[View]]  # of the inputs that are present and of `out`; only a list has more than one
    scalars: dict[str, Any]  # an array of the declared format for each Scalar, an integer or None for each Seed
    library: Library
    device: int
    stream: int

    @cached_property
    def written(self) -> list[str]:
        """The caller's arrays that the op changes."""
        return [name for name in self.views if name in self.out or self.op.tensors[name].inplace]

    @property
    def written_arrays(self) -> list[Any]:
        return [self.out[name] if name in self.out else self.arguments[name] for name in self.written]

    def is_list(self, name: str) -> bool:
        return name == self.op.list_input and isinstance(self.arguments[name], list | tuple)

    def needs_copy(self, name: str, view: View) -> bool:
        """Whether the kernel has to get a dense copy in place of this view."""
        strided = name in self.op.tensors and self.op.tensors[name].strided
        return not (view.is_dense or (strided and view.has_dense_rows))

    @cached_property
    def values(self) -> dict[str, int]:
        """The value of each Dim, stride and address that an expression can mention. Fresh memory counts as aligned."""
        values = dict(self.match.sizes)
        for name, tensor in {**self.op.tensors, **self.op.outputs}.items():
            views = self.views.get(name, [])
            strides = self._strides(name, views[0]) if views and tensor.strides else [0] * len(tensor.shape)
            bits = 0
            for view in views:
                bits |= 0 if self.needs_copy(name, view) else view.address
            for axis in tensor.strides:
                values[f"{name}_stride{axis}"] = strides[axis] // views[0].format.size if views else 0
                bits |= strides[axis] if axis < len(tensor.shape) - 1 else 0
            if isinstance(tensor, TensorList) and not self.is_list(name) and views[0].shape[0] > 1:
                bits |= views[0].nbytes // views[0].shape[0]
            values[f"{name}.address"] = bits % 256
        return values

    def _strides(self, name: str, view: View) -> list[int]:
        strides = dense_strides(view.shape, view.format.size) if self.needs_copy(name, view) else view.strides
        found = [stride if size > 1 and view.nbytes else 0 for size, stride in zip(view.shape, strides, strict=True)]
        declared = self.op.tensors[name].shape
        if len(found) < len(declared):
            found.insert(next(index for index, axis in enumerate(declared) if isinstance(axis, Maybe)), 0)
        return found


def check_call(op: Declaration, arguments: Mapping[str, Any], out: Any = None, stream: Any = None) -> Call:
    """Check everything that can be checked without choosing a kernel. `arguments` has every input by name."""
    outputs = named_outputs(op, out)
    groups = {name: members(op, name, arguments[name]) for name in op.tensors if is_present(op, name, arguments)}
    groups |= {name: {op.out_keyword + f"[{i}]" * (len(outputs) > 1): outputs[name]} for i, name in enumerate(outputs)}
    arrays = {label: array for group in groups.values() for label, array in group.items()}
    libraries, library, device = _locate(arrays)
    handle = stream_handle(stream) if stream is not None else 0 if device == HOST else library.current_stream(device)
    labelled = {}
    for label, array in arrays.items():
        with _about(label):
            labelled[label] = libraries[label].view(array, handle)
    views = {name: [labelled[label] for label in group] for name, group in groups.items()}
    shaped = {name: stacked(name, views[name], name not in groups[name]) for name in op.tensors if name in views}
    matched = match(op, {**arguments, **shaped})
    for name in outputs:
        check_output(next(iter(groups[name])), views[name][0], matched.outputs[name])
    call = Call(op, arguments, outputs, matched, views, check_scalars(op, arguments, matched), library, device, handle)
    for name in call.written:
        _check_writable(next(iter(groups[name])), labelled)
    return call


@contextmanager
def _about(label: str) -> Iterator[None]:
    """Libraries say what is wrong with an array, and leave its name to us."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{label} {error}.") from None


def is_present(op: Declaration, name: str, arguments: Mapping[str, Any]) -> bool:
    return arguments[name] is not None or not op.tensors[name].optional


def named_outputs(op: Declaration, out: Any) -> dict[str, Any]:
    if out is None:
        return {}
    arrays = out if isinstance(out, tuple | list) else (out,)
    if len(arrays) != len(op.outputs):
        raise ArgumentError(f"out holds {len(arrays)} arrays, expected {len(op.outputs)}: ({', '.join(op.outputs)}).")
    return dict(zip(op.outputs, arrays, strict=True))


def members(op: Declaration, name: str, value: Any) -> dict[str, Any]:
    if name != op.list_input or not isinstance(value, list | tuple):
        return {name: value}
    limit = longest_list(op)
    if not 1 <= len(value) <= limit:
        advice = " Pass their stack." if limit < len(value) <= MAX_LIST_LENGTH else ""
        raise ArgumentError(f"{name} holds {len(value)} arrays, expected 1 to {limit}.{advice}")
    return {f"{name}[{index}]": item for index, item in enumerate(value)}


def _locate(arrays: Mapping[str, Any]) -> tuple[dict[str, Library], Library, int]:
    """Return each array's library, the library that the results are to be of, and the device."""
    libraries, devices = {}, {}
    for label, array in arrays.items():
        with _about(label):
            libraries[label] = library_of(array)
            devices[label] = libraries[label].device(array)
    if not arrays:
        return {}, NUMPY, HOST
    first = next((label for label in arrays if libraries[label] is not FOREIGN), next(iter(arrays)))
    for label in arrays:
        if devices[label] != devices[first]:
            here, there = ("the host" if devices[n] == HOST else f"GPU {devices[n]}" for n in (label, first))
            raise ArgumentError(f"{label} is on {here}, but {first} is on {there}. Put all arrays on one device.")
        if devices[first] != HOST and libraries[label] not in (libraries[first], FOREIGN):
            raise ArgumentError(
                f"{label} is a {libraries[label].name} array, but {first} is a {libraries[first].name} array. "
                "Each library has its own stream and allocator: convert one with from_dlpack."
            )
    return libraries, libraries[first], devices[first]


def stacked(name: str, views: Sequence[View | Shaped], is_list: bool) -> Shaped:
    first = views[0]
    for index, view in enumerate(views):
        if (view.shape, view.format) != (first.shape, first.format):
            raise ArgumentError(
                f"{name}[{index}] is {view.format}{list(view.shape)}, but {name}[0] is "
                f"{first.format}{list(first.shape)}. The arrays of a list must have one shape and dtype."
            )
    return Shaped((len(views), *first.shape) if is_list else first.shape, first.format)


def check_scalars(
    op: Declaration, arguments: Mapping[str, Any], matched: Match, skip: Sequence[str] = ()
) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, kind in op.inputs.items():
        if name in skip:
            continue
        if isinstance(kind, Seed):
            checked[name] = scalars.seed(name, arguments[name])
        elif isinstance(kind, Scalar) and (arguments[name] is not None or not kind.optional):
            checked[name] = scalars.scalar(name, arguments[name], kind, format_of(kind.dtype, matched.choices))
    return checked


def check_output(label: str, view: View | Shaped, expected: Shaped) -> None:
    if view.format is not expected.format:
        raise ArgumentError(f"{label} has dtype {view.format}, expected {expected.format}.")
    if view.shape != expected.shape:
        raise ArgumentError(f"{label} has shape {view.shape}, expected {expected.shape}.")


def _check_writable(label: str, views: Mapping[str, View]) -> None:
    view = views[label]
    if view.may_overlap_itself:
        raise ArgumentError(f"{label} is written, but its elements share memory, as in a broadcast. Pass a copy.")
    if not view.writable:
        raise ArgumentError(f"{label} is written, but is read-only. Pass a copy.")
    for other, other_view in views.items():
        if other != label and view.overlaps(other_view):
            raise ArgumentError(f"{label} is written, but overlaps {other}. Give it memory of its own.")
