"""Run a reference so that each intermediate result passes through a hook, which may change it.

The default bound uses this to round every step as a kernel would, and to find steps that overflow. NumPy is traced
through an ndarray subclass, and torch through a function mode. A step that neither sees is left as it is.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Step:
    """name: the function's, as NumPy or torch has it. method: a ufunc's, such as `reduce`, or none."""

    name: str
    operands: Sequence[Any]
    method: str = ""
    again: Callable[..., Any] | None = None  # repeats the step on other operands


Hook = Callable[[Step, np.ndarray], np.ndarray]

_hook: ContextVar[Hook] = ContextVar("hook")
_LIBRARIES = ("numpy", "scipy", "math")


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, Traced) else value


def traced(value: Any) -> Any:
    """Integer scalars stay as they are, since references use them as indices and keys."""
    if type(value) is tuple:
        return tuple(map(traced, value))
    if type(value) is np.ndarray or isinstance(value, np.floating):
        return np.asarray(value).view(Traced)
    return value


def _hooked(step: Step, result: Any) -> Any:
    if (hook := _hook.get(None)) is None or not isinstance(result, np.ndarray | np.generic):
        return result
    array = np.asarray(result)
    changed = hook(step, array)
    return result if changed is array else np.asarray(changed, array.dtype)


def _result_of(function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
    """A function counts as one step, unless its own steps were traced."""
    if isinstance(result, Traced):
        return result
    again = None if "out" in kwargs else functools.partial(function, **kwargs)
    return traced(_hooked(Step(getattr(function, "__name__", ""), [*map(_plain, args)], again=again), result))


class Traced(np.ndarray):
    """It remembers enough of its making to tell a sigmoid's division and a softmax's from any other.

    made_by: the step that gave the array, with `1 + exp(...)` told apart.
    logits: for `x - m` and `exp(x - m)`, the m; for any other `exp(x)`, the x.
    """

    made_by = ""
    logits: Any = None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out, operands = options.pop("out", None), [_plain(value) for value in inputs]
        function = functools.partial(getattr(ufunc, method), **{name: _plain(v) for name, v in options.items()})
        name, makers = ufunc.__name__, [getattr(value, "made_by", "") for value in inputs]
        step = Step(name, operands, method, function)
        if name == "divide" and makers[-1] == "1 + exp":
            step = Step("logistic", operands)
        elif name == "divide" and makers[0] == "exp" and method == "__call__":
            step = Step("softmax", [inputs[0].logits])
        if out is None:
            result = traced(_hooked(step, function(*operands)))
        else:
            function(*operands, out=tuple(map(_plain, out)))
            if ufunc.nout == 1 and (changed := _hooked(step, plain := _plain(out[0]))) is not plain:
                plain[...] = changed
            result = out[0] if len(out) == 1 else out
        if isinstance(result, Traced):
            shifted = name == "exp" and makers[0] == "subtract"
            result.logits = inputs[0].logits if shifted else operands[-1] if name in ("subtract", "exp") else None
            result.made_by = "1 + exp" if (name, method) == ("add", "__call__") and "exp" in makers else name
        return result

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return _result_of(function, args, kwargs, super().__array_function__(function, types, args, kwargs))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        plain = _plain(self)
        return traced(_hooked(Step("astype", [plain]), plain.astype(*args, **kwargs)))


class _Library:
    """Stands in for NumPy, SciPy or `math`, so that `np.asarray(x)` and `np.zeros(n)` give traced arrays too."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := _stand_in(getattr(self._module, name)))
        return found


def _stand_in(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return _Library(value) if value.__name__.split(".")[0] in _LIBRARIES else value
    origin = str(getattr(value, "__module__", "")).split(".")[0]
    if origin not in _LIBRARIES or not callable(value) or isinstance(value, type | np.ufunc):
        return value

    def call(*args: Any, **kwargs: Any) -> Any:
        return _result_of(value, args, kwargs, value(*args, **kwargs))

    def call_on_numbers(*args: Any, **kwargs: Any) -> Any:
        result = value(*args, **kwargs)
        if type(result) is not float or all(isinstance(number, int) for number in args):  # as in `math.log2(size)`
            return result
        return float(_hooked(Step(value.__name__, [*map(_plain, args)]), np.float64(result)))

    return call_on_numbers if origin == "math" else call


def rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function in which it, and the helpers in its module, see the stand-ins for the libraries."""
    original, namespace = function.__globals__, dict[str, Any]()

    def copy(helper: Any) -> FunctionType:
        twin = FunctionType(helper.__code__, namespace, helper.__name__, helper.__defaults__, helper.__closure__)
        twin.__kwdefaults__ = helper.__kwdefaults__
        return twin

    for name, value in list(original.items()):
        own = isinstance(value, FunctionType) and value.__globals__ is original
        namespace[name] = copy(value) if own else _stand_in(value)
    return copy(function)


@contextlib.contextmanager
def tracing(hook: Hook) -> Iterator[None]:
    token = _hook.set(hook)
    try:
        with _torch_mode()() if "torch" in sys.modules else contextlib.nullcontext():
            yield
    finally:
        _hook.reset(token)


@functools.cache
def _torch_mode() -> Any:
    import torch

    def as_numpy(value: Any) -> Any:
        kept = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
        readable = isinstance(value, torch.Tensor) and value.dtype in kept and value.device.type == "cpu"
        return value.detach().resolve_neg().numpy() if readable else value

    def normalised(x: Any, rows: int, eps: float, weight: Any, bias: Any, trailing: int = 0) -> Any:
        centred = x.reshape(rows, -1) - x.reshape(rows, -1).mean(-1, keepdim=True)
        y = (centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + eps)).reshape(x.shape)
        y = y if weight is None else y * weight[(..., *[None] * trailing)]
        return y if bias is None else y + bias[(..., *[None] * trailing)]

    def layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
        return normalised(x, x.shape[: x.ndim - len(shape)].numel(), eps, weight, bias)

    def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
        return normalised(x, len(x) * groups, eps, weight, bias, x.ndim - 2)

    # These are traced step by step: a rounded mean moves a whole row, as no change to the inputs does.
    spelled_out: dict[Any, Any] = {
        torch.nn.functional.layer_norm: layer_norm,
        torch.nn.functional.group_norm: group_norm,
    }

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            def again(*arrays: Any) -> Any:
                tensors = (torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in arrays)
                return as_numpy(function(*tensors, **(kwargs or {})))

            if function in spelled_out and args[0].numel():
                with self:
                    return spelled_out[function](*args, **(kwargs or {}))
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and isinstance(array := as_numpy(result), np.ndarray):
                name = getattr(function, "__name__", "").strip("_").removeprefix("special_")
                if (changed := _hooked(Step(name, [*map(as_numpy, args)], again=again), array)) is not array:
                    array[...] = changed
            return result

    return Mode
