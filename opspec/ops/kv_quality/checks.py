"""What the family's functions require of their arguments. The checks of values wait for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.ops.kv_quality.nonfinite import NAN_FOUND, find_nonfinite, find_nonfinite_tokens
from opspec.ops.kv_quality.readback import fetch, shape_of, with_axis


def is_grouped(query: tuple[int, ...], keys: tuple[int, ...]) -> bool:
    """Whether the query's shape has an axis for the queries that share a head."""
    if len(keys) < 2:
        raise ArgumentError(f"raw_keys has shape {keys}, expected (..., T, D).")
    heads, width = keys[:-2], keys[-1:]
    if query != heads + width and (len(query) != len(keys) or query[:-2] + query[-1:] != heads + width):
        with_group = ", ".join(map(str, (*heads, "G", *width)))
        raise ArgumentError(
            f"query has shape {query}, expected {heads + width} or ({with_group}), since raw_keys has shape {keys}."
        )
    return len(query) == len(keys)


def require_lengths_within(lengths: Any, least: int, most: int) -> None:
    values = fetch(lengths)
    if (wrong := (values < least) | (values > most)).any():
        place = np.argwhere(wrong)[0].tolist()
        raise ArgumentError(f"lengths{place or ''} is {values[tuple(place)]}, expected {least} to T = {most}.")


def nonfinite_in(name: str, array: Any, lengths: Any) -> int:
    """What `find_nonfinite` says of the argument or result with this name, apart from its padding."""
    if lengths is None or name in ("query", "aggregates"):
        return int(fetch(find_nonfinite(array))[0])
    if name in ("logits", "probabilities"):
        array = with_axis(array, -1)
    if len(shape_of("lengths", lengths)) == len(shape_of(name, array)) - 2:
        lengths = with_axis(lengths, -1)
    return int(fetch(find_nonfinite_tokens(array, lengths))[0])


def require_finite(inputs: Mapping[str, Any], lengths: Any) -> None:
    for name, array in inputs.items():
        if found := nonfinite_in(name, array, lengths):
            raise ArgumentError(f"{name} holds {'NaN' if found & NAN_FOUND else 'infinity'}, expected finite values.")
