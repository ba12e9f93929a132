"""Call a declaration's own functions, such as a Predicate or an `unused` mask, with the values that they name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from opspec.errors import SpecError


def check_names(what: str, function: Callable[..., Any], known: Collection[str], leading: int = 0) -> None:
    """The first `leading` parameters are passed by position."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    if len(parameters) < leading:
        raise SpecError(f"{what} must take got and expected as its first two parameters.")
    for parameter in parameters[leading:]:
        if parameter.name not in known and parameter.default is parameter.empty:
            raise SpecError(f"{what} takes {parameter.name}, which is not one of: {', '.join(known)}.")


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any], *leading: Any) -> Any:
    parameters = list(inspect.signature(function).parameters.values())
    taken = {parameter.name for parameter in parameters[: len(leading)]}
    wanted = values if any(p.kind == p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]
    return function(*leading, **copies({name: values[name] for name in wanted if name in values.keys() - taken}))


def copies(values: Mapping[str, Any]) -> dict[str, Any]:
    """What a user's function gets, so that it cannot spoil the arrays for the next."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in values.items()}


def unused_mask(name: str, unused: Callable[..., Any], shape: tuple[int, ...], values: Mapping[str, Any]) -> np.ndarray:
    mask = np.asarray(call_by_name(unused, values))
    try:
        if mask.dtype == bool:
            return np.broadcast_to(mask, shape)
    except ValueError:
        pass
    raise SpecError(
        f"unused of {name} returned {mask.dtype}{list(mask.shape)}, expected bools that broadcast to {list(shape)}."
    )
