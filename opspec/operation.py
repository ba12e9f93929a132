"""The callable that joins a declaration to the runtime, which is not imported until an op is first used."""

import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, overload

from opspec.codegen.lowering.choices import Choice, Choices, describe
from opspec.errors import ArgumentError
from opspec.interop import routing
from opspec.spec.accuracy import Accuracy
from opspec.spec.arguments import Argument, Tensor
from opspec.spec.declaration import Declaration
from opspec.spec.declare import declare
from opspec.spec.expr import Size
from opspec.spec.kernels import Kernel, Variant
from opspec.spec.symbols import Param

if TYPE_CHECKING:
    from opspec.runtime.call.runner import Runner
    from opspec.runtime.tuner.search import Tuning

P = ParamSpec("P")


class Operation(Generic[P]):
    """A declared op. Call it with the arguments of its reference, and perhaps `out=` and `stream=`."""

    __name__: str

    def __init__(self, declaration: Declaration, pins: Choices | None = None) -> None:
        functools.update_wrapper(self, declaration.reference, updated=())
        keywords = (declaration.out_keyword, "stream")
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in keywords]
        self.__signature__ = inspect.Signature([*declaration.signature.parameters.values(), *extra])
        self._declaration = declaration
        self._pins = dict(pins or {})
        self._token = routing.enrol(self)
        self._specialised: dict[tuple[tuple[str, Choice], ...], Operation[P]] = {}

    @functools.cached_property
    def _runner(self) -> "Runner":
        from opspec.interop import dispatch
        from opspec.runtime.call.runner import Runner

        return Runner(self._declaration, self._pins, dispatch.run)

    @functools.cached_property
    def _entry(self) -> Callable[..., Any]:
        return self._runner.call

    def __repr__(self) -> str:
        return f"<op {self.__name__}{f' with {describe(self._pins)}' if self._pins else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """An op pickles as its name, as a function does."""
        place = (self.__module__, self._declaration.reference.__qualname__)
        try:
            found = _import_op(*place, {})._declaration
        except (ImportError, AttributeError):
            found = None
        if found is not self._declaration:
            raise pickle.PicklingError(f"{self!r} cannot be pickled: it is not found as {'.'.join(place)}.")
        return _import_op, (*place, self._pins)

    def __deepcopy__(self, memo: object) -> "Operation[P]":
        return self

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def __call__(self, *args: Any, out: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *args: Any, stream: Any, **kwargs: Any) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from opspec.interop.torch_ops import call_under_dynamo

            return call_under_dynamo(self._token, "_entry", args, kwargs)
        try:
            return self._entry(*args, **kwargs)
        except TypeError:
            self._name_arguments(args, kwargs, self.__signature__)
            raise

    def functional(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Change no argument: return the outputs, followed by the new value of each that the op would update."""
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from opspec.interop.torch_ops import call_under_dynamo

            return call_under_dynamo(self._token, "functional", args, kwargs)
        from opspec.interop import dispatch

        return dispatch.functional(self._runner, self._name_arguments(args, kwargs, self._declaration.signature))

    def _name_arguments(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], signature: inspect.Signature
    ) -> dict[str, Any]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{self.__name__}: {error}. Its arguments are ({', '.join(signature.parameters)})."
            ) from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def bind(self, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Check a call once, and return a function that only launches it and returns its outputs.

        The arrays are kept alive. Each launch uses the stream that is current then, unless `stream=` is given.
        """
        arguments = self._name_arguments(args, kwargs, self.__signature__)
        out, stream = arguments.pop(self._declaration.out_keyword), arguments.pop("stream")
        routing.check_bindable(self._declaration, arguments, out)
        return self._runner.bind(arguments, out, stream)

    def specialize(self, **pins: Choice) -> "Operation[P]":
        """Return the same op with Params pinned, or with `variant=` pinned by name."""
        options: dict[str, Sequence[Choice]] = {name: param.values for name, param in self._declaration.params.items()}
        options["variant"] = [variant.name for variant in self._declaration.variants]
        for name, value in pins.items():
            if name not in options:
                raise ArgumentError(f"{self.__name__}: {name} cannot be pinned. These can: {', '.join(options)}.")
            if value not in options[name]:
                raise ArgumentError(f"{self.__name__}: {name} is {value!r}, expected one of {tuple(options[name])}.")
        chosen = {name: options[name][options[name].index(value)] for name, value in pins.items()}
        key = tuple(sorted((self._pins | chosen).items()))
        if key not in self._specialised:
            self._specialised[key] = Operation(self._declaration, dict(key))
        return self._specialised[key]

    def reload(self) -> None:
        """Have later calls use the op's files as they are now. Only the kernels that an edit changed compile again.

        It holds for every specialisation of the op, and for its backward. A bound or captured call keeps its kernels.
        """
        from opspec.runtime.call.runner import Runner

        declared = [op.written or op for op in (self._declaration, self._declaration.backward) if op]
        for runner in list(Runner.living):
            if (runner.op.written or runner.op) in declared:  # training runs forms of both ops
                runner.forget()

    def tune(self, *args: Any, **kwargs: Any) -> "Tuning":
        """Time the variants and Params on copies of these arguments, and save the fastest that is right.

        Later calls in this size class on this kind of GPU use it. Whatever is pinned is not searched.
        """
        from opspec.runtime.call.checks import check_call
        from opspec.runtime.call.runner import naming
        from opspec.runtime.tuner import search, workbench

        arguments = self._name_arguments(args, kwargs, self.__signature__)
        out, stream = arguments.pop(self._declaration.out_keyword), arguments.pop("stream")
        with naming(self.__name__):
            bench = workbench.Workbench(check_call(self._declaration, arguments, out, stream))
            result = search.Search(bench, {name: [value] for name, value in self._pins.items()}).run()
        search.save(result)
        return result

    def reference(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run the NumPy reference. It returns NumPy arrays of the declared dtypes, and updates in-place arguments."""
        return self._runner.reference(self._name_arguments(args, kwargs, self._declaration.signature))

    def source(self, *args: Any, arch: str | None = None, **kwargs: Any) -> str:
        """Return the CUDA that this call would compile: for `arch`, or else for where the call would run."""
        arguments = self._name_arguments(args, kwargs, self.__signature__)
        out, stream = arguments.pop(self._declaration.out_keyword), arguments.pop("stream")
        return self._runner.source(arguments, out, stream, arch)


def _import_op(module: str, name: str, pins: Choices) -> Operation:
    found: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    return found.specialize(**pins) if pins else found


def op(
    *,
    inputs: Mapping[str, Argument],
    outputs: Mapping[str, Tensor],
    kernels: Sequence[Kernel] | None = None,
    variants: Sequence[Variant] | None = None,
    scratch: Mapping[str, Tensor] | None = None,
    params: Sequence[Param] = (),
    requires: Sequence[Size | tuple[Size, str]] = (),
    compare: Accuracy | Mapping[str, Accuracy] | None = None,
    flops: Size | None = None,
    bytes_moved: Size | None = None,
    example: Mapping[str, int] | None = None,
    backward: Operation | None = None,
    saved: Mapping[str, Tensor] | None = None,
    arrays: str = "numpy",
) -> Callable[[Callable[P, Any]], Operation[P]]:
    """Declare an op above its NumPy reference.

    inputs, outputs: the kind of each argument and result, by name.
    kernels: the launches, in order. Or variants: several such lists, each with a condition, the last for all calls.
    scratch: arrays that the kernels share. params: Params that no expression mentions.
    requires: conditions on Dims, each perhaps paired with a sentence for the error.
    compare: how close results must be to the reference, for all of them or by name.
    flops, bytes_moved: the least work of a call, for reports. example: typical values of the Dims.
    backward: the op that computes its gradients. saved: arrays that it writes only for that op.
    arrays: what the reference is written in, and gets its arrays as: "numpy" or "torch".
    """
    declared = locals().copy()
    return lambda reference: Operation(declare(reference, **declared))
