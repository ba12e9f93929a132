"""Turn the arguments of `@op` into a checked Declaration."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opspec.errors import SpecError
from opspec.spec.accuracy import Accuracy, Exact, Sensitivity
from opspec.spec.arguments import Argument, Tensor
from opspec.spec.declaration import GRAD, Declaration
from opspec.spec.expr import Size, as_size, conjuncts, symbols
from opspec.spec.formats import f32, f64
from opspec.spec.forms import as_optional, form
from opspec.spec.gradients import check_backward, saving
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Param, formats_of
from opspec.spec.validation import check_written_array, validate


def declare(
    reference: Callable[..., Any],
    *,
    inputs: Mapping[str, Argument],
    outputs: Mapping[str, Tensor],
    kernels: Sequence[Kernel] | None,
    variants: Sequence[Variant] | None,
    scratch: Mapping[str, Tensor] | None,
    params: Sequence[Param],
    requires: Sequence[Size | tuple[Size, str]],
    compare: Accuracy | Mapping[str, Accuracy] | None,
    flops: Size | None,
    bytes_moved: Size | None,
    example: Mapping[str, int] | None,
    backward: object = None,
    saved: Mapping[str, Tensor] | None = None,
    arrays: str = "numpy",
) -> Declaration:
    if not inspect.isfunction(reference):
        raise SpecError(f"@op goes above a plain Python function, not {reference!r}.")
    try:
        ordered = _in_signature_order(reference, inputs)
        _check_kinds(ordered, outputs, scratch or {})
        every_output = _with_saved(outputs, {} if saved is None else saved)
        for name, value in (("params", params), ("requires", requires)):
            if not isinstance(value, list | tuple):
                raise SpecError(f"{name} must be a list, got {value!r}.")
        if arrays not in ("numpy", "torch"):
            raise SpecError(f'arrays must be "numpy" or "torch", got {arrays!r}.')
        if not isinstance(example, Mapping | None) or not all(type(n) is int for n in (example or {}).values()):
            raise SpecError(f"example must be a dict from the names of Dims to integers, got {example!r}.")
        required = _sorted_requirements(requires)
        source = Path(inspect.unwrap(reference).__code__.co_filename)
        written = Declaration(
            name=reference.__name__,
            reference=reference,
            folder=source.resolve().parent
            if source.is_file() and source.parent.name[:9] != "ipykernel"
            else Path.cwd(),
            inputs=ordered,
            outputs=every_output,
            variants=_variants(kernels, variants, scratch or {}, params),
            requires=required["sizes"],
            requires_arch=required["arch"],
            requires_aligned=required["aligned"],
            compare=_accuracies(ordered, outputs, compare)
            | {name: _default_accuracy(tensor) for name, tensor in (saved or {}).items()},
            flops=None if flops is None else as_size(flops),
            bytes_moved=None if bytes_moved is None else as_size(bytes_moved),
            example=dict(example or {}),
            backward=_backward(backward),
            saved=dict(saved or {}),
            arrays=arrays,
        )
        declaration = form(written, outputs)
        for each in dict.fromkeys((declaration, saving(declaration))):
            validate(each)
        check_backward(declaration)
    except SpecError as error:
        raise SpecError(f"{reference.__name__}: {error}") from None
    return declaration


def _with_saved(outputs: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A saved array is an optional output, which only a call that needs gradients asks for."""
    if not isinstance(saved, Mapping) or not all(type(tensor) is Tensor for tensor in saved.values()):
        raise SpecError(f"saved must be a dict from names to Tensors, got {saved!r}.")
    for name, tensor in {**outputs, **saved}.items():
        if name in outputs and name in saved:
            raise SpecError(f"{name} is both an output and saved. A backward can take an output as it is.")
        if name in saved or not name.startswith(GRAD):
            check_written_array(f"{'saved' if name in saved else 'output'} {name}", tensor)
    return {**outputs, **{name: as_optional(tensor) for name, tensor in saved.items()}}


def _backward(backward: object) -> Declaration | None:
    declaration = getattr(backward, "_declaration", None)
    if backward is not None and not isinstance(declaration, Declaration):
        raise SpecError(f"backward must be an op, declared with @op, got {backward!r}.")
    if getattr(backward, "_pins", None):
        raise SpecError(
            f"backward must be an op with nothing pinned, got {backward!r}. Change its defaults, or tune it."
        )
    return declaration


def _sorted_requirements(requires: Sequence[Size | tuple[Size, str]]) -> dict[str, tuple[tuple[Size, str], ...]]:
    """Sort the conditions by what they are about, since each sort is checked at another stage of a call."""
    found: dict[str, tuple[tuple[Size, str], ...]] = {"sizes": (), "arch": (), "aligned": ()}
    for condition, reason in map(_requirement, requires):
        for part in conjuncts(condition) if _subjects(condition) else [condition]:
            if len(subjects := _subjects(part)) > 1:
                raise SpecError(f"requires has `{part}`, which ties alignment to the architecture. Use variants.")
            found[min(subjects, default="sizes")] += ((part, reason),)
    return found


def _subjects(condition: Size) -> set[str]:
    names = [symbol.name for symbol in symbols(condition)]
    about = {"arch": "ARCH" in names or "SHARED_LIMIT" in names, "aligned": any(".address" in n for n in names)}
    return {subject for subject, is_mentioned in about.items() if is_mentioned}


def _requirement(stated: Size | tuple[Size, str]) -> tuple[Size, str]:
    if not isinstance(stated, tuple):
        return as_size(stated), ""
    if len(stated) != 2 or not isinstance(stated[1], str):
        raise SpecError(f'requires holds {stated!r}, expected a condition or (condition, "a sentence").')
    return as_size(stated[0]), stated[1]


def _in_signature_order(reference: Callable[..., Any], inputs: Mapping[str, Argument]) -> dict[str, Argument]:
    if not isinstance(inputs, Mapping):
        raise SpecError(f"inputs must be a dict from names to kinds, got {inputs!r}.")
    parameters = inspect.signature(reference).parameters
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise SpecError(f"the reference cannot take {parameter}: name each argument.")
        if name not in inputs:
            raise SpecError(f"the reference takes {name}, but inputs does not declare it.")
    for name in inputs:
        if name not in parameters:
            raise SpecError(f"inputs declares {name}, but the reference has no such argument.")
    return {name: inputs[name] for name in parameters}


def _check_kinds(inputs: Mapping[str, Argument], outputs: Mapping[str, Tensor], scratch: Mapping[str, Tensor]) -> None:
    for name, kind in inputs.items():
        if not isinstance(kind, Argument):
            raise SpecError(
                f"input {name} must be a Tensor, TensorList, Scalar, Flag, Seed, Dim or DType, got {kind!r}."
            )
    for role, tensors in (("outputs", outputs), ("scratch", scratch)):
        if not isinstance(tensors, Mapping) or not all(type(tensor) is Tensor for tensor in tensors.values()):
            raise SpecError(f"{role} must be a dict from names to Tensors, got {tensors!r}.")


def _variants(
    kernels: Sequence[Kernel] | None,
    variants: Sequence[Variant] | None,
    scratch: Mapping[str, Tensor],
    params: Sequence[Param],
) -> tuple[Variant, ...]:
    if (kernels is None) == (variants is None):
        raise SpecError("give either kernels or variants.")
    if kernels is not None:
        variants = [Variant("portable", kernels)]
    if not isinstance(variants, list | tuple) or not variants or not all(isinstance(v, Variant) for v in variants):
        raise SpecError(f"variants must be a list of one or more Variants, got {variants!r}.")
    for variant in variants:
        _check_kinds({}, {}, variant.scratch)
        if twice := scratch.keys() & variant.scratch.keys():
            raise SpecError(f"scratch {min(twice)} is declared for the op and again for variant {variant.name}.")
    return tuple(
        dataclasses.replace(v, scratch={**scratch, **v.scratch}, params=(*params, *v.params)) for v in variants
    )


def _accuracies(
    inputs: Mapping[str, Argument], outputs: Mapping[str, Tensor], compare: Accuracy | Mapping[str, Accuracy] | None
) -> dict[str, Accuracy]:
    written = {**outputs, **{name: kind for name, kind in inputs.items() if isinstance(kind, Tensor) and kind.inplace}}
    if not written:
        raise SpecError("it has no output and updates no input in place.")
    stated = compare if isinstance(compare, Mapping) else dict.fromkeys(written, compare) if compare else {}
    for name, accuracy in stated.items():
        if name not in written:
            raise SpecError(f"compare names {name}, which is neither an output nor an in-place input.")
        if not isinstance(accuracy, Accuracy):
            raise SpecError(f"compare takes Exact(), Within, Sensitivity or Predicate, got {accuracy!r}.")
    return {name: stated.get(name) or _default_accuracy(tensor) for name, tensor in written.items()}


def _default_accuracy(tensor: Tensor) -> Accuracy:
    formats = formats_of(tensor.dtype)
    if all(format.kind != "float" for format in formats):
        return Exact()
    return Sensitivity(f64 if formats == (f64,) else f32)
