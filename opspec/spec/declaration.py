"""A whole op, as declared: everything else in opspec is derived from this."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from opspec.spec.accuracy import Accuracy
from opspec.spec.arguments import Argument, Flag, Scalar, Tensor, TensorList
from opspec.spec.domains import Indices, Offsets
from opspec.spec.expr import Size, as_size, symbols
from opspec.spec.kernels import Variant
from opspec.spec.symbols import Dim, DType, Param

GRAD = "grad_"  # before the name of an array, it names that array's gradient


@dataclass(frozen=True, eq=False)
class Declaration:
    name: str
    reference: Callable[..., Any]
    folder: Path  # where its templates are looked for first
    inputs: Mapping[str, Argument]  # in the order of the reference's signature
    outputs: Mapping[str, Tensor]
    variants: tuple[Variant, ...]
    requires: tuple[tuple[Size, str], ...]  # each condition, and what to say when it fails
    compare: Mapping[str, Accuracy]  # for each output and in-place input
    flops: Size | None
    bytes_moved: Size | None  # None: each array once, and an in-place one twice
    example: Mapping[str, int]  # typical sizes
    # The rest of `requires`: conditions on the architecture, and on addresses, which a copy can make true.
    requires_arch: tuple[tuple[Size, str], ...] = ()
    requires_aligned: tuple[tuple[Size, str], ...] = ()
    arrays: str = "numpy"  # what the reference takes: "numpy" or "torch"
    backward: "Declaration | None" = None
    saved: Mapping[str, Tensor] = field(default_factory=dict)  # what it writes for the backward alone
    written: "Declaration | None" = None  # of a form (see forms.py): the op as declared, with its optional outputs

    @property
    def declared_name(self) -> str:
        """The name that all of an op's forms share."""
        return (self.written or self).name

    @property
    def out_keyword(self) -> str:
        """The keyword under which a call passes its outputs. A backward may take the forward's `out` as an input."""
        return "grads" if "out" in self.inputs else "out"

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs that are arrays, or lists of them."""
        return {name: kind for name, kind in self.inputs.items() if isinstance(kind, Tensor)}

    @cached_property
    def list_input(self) -> str | None:
        return next((name for name, kind in self.inputs.items() if isinstance(kind, TensorList)), None)

    @cached_property
    def switches(self) -> tuple[str, ...]:
        """The flags and the optional inputs: each is on or off in a compiled kernel."""
        return tuple(
            name for name, kind in self.inputs.items() if isinstance(kind, Flag) or getattr(kind, "optional", False)
        )

    @cached_property
    def dims(self) -> dict[str, Dim]:
        return {symbol.name: symbol for symbol in symbols(*self.expressions()) if isinstance(symbol, Dim)}

    @cached_property
    def params(self) -> dict[str, Param]:
        return {name: param for variant in self.variants for name, param in self.params_of(variant).items()}

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        """The dtype variables, each after those that it refers to."""
        return {dtype.name: dtype for dtype in self.mentioned_dtypes()}

    def updated(self, arguments: Mapping[str, Any]) -> list[str]:
        """The inputs of this call that the op changes."""
        return [name for name, kind in self.tensors.items() if kind.inplace and arguments[name] is not None]

    def as_passed(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split every input's value into positional and keyword arguments."""
        by_keyword = [name for name, p in self.signature.parameters.items() if p.kind == p.KEYWORD_ONLY]
        positional = tuple(arguments[name] for name in self.inputs if name not in by_keyword)
        return positional, {name: arguments[name] for name in by_keyword}

    def params_of(self, variant: Variant) -> dict[str, Param]:
        return {symbol.name: symbol for symbol in symbols(*variant.expressions()) if isinstance(symbol, Param)}

    def mentioned_dtypes(self) -> Iterator[DType]:
        def nested(dtype: object) -> Iterator[DType]:
            if isinstance(dtype, DType):
                for option in dtype.options:
                    yield from nested(option)
                yield dtype

        scratch = (tensor for variant in self.variants for tensor in variant.scratch.values())
        for kind in (*self.inputs.values(), *self.outputs.values(), *scratch):
            yield from nested(kind.dtype if isinstance(kind, Tensor | Scalar) else kind)

    def interface_expressions(self) -> Iterator[Size]:
        """The expressions that say which calls are valid and what they return."""
        for kind in (*self.inputs.values(), *self.outputs.values()):
            if isinstance(kind, Dim):
                yield kind
            elif isinstance(kind, Tensor):
                yield from (*kind.sizes, *(kind.declared_strides or ()))
                if isinstance(kind.values, Indices | Offsets):
                    yield as_size(kind.values.below if isinstance(kind.values, Indices) else kind.values.end)
        yield from (condition for condition, _ in self.requires)

    def expressions(self) -> Iterator[Size]:
        yield from self.interface_expressions()
        yield from (condition for condition, _ in (*self.requires_arch, *self.requires_aligned))
        yield from (size for size in (self.flops, self.bytes_moved) if size is not None)
        yield from (size for variant in self.variants for size in variant.expressions())
