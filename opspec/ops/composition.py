"""For the library's functions that are made of several ops."""

from collections.abc import Callable
from typing import Any

from opspec.errors import ArgumentError


def on_behalf(name: str, function: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    """Call `function`, and have its complaints name the function that the user called in place of a declared op."""
    try:
        return function(*args, **inputs)
    except ArgumentError as error:
        message = error.args[0]  # torch 2.11 can trace neither str(error) nor `raise ... from None`
    first, _, rest = message.partition(": ")
    raise ArgumentError(f"{name}: {rest if first.isidentifier() else message}")
