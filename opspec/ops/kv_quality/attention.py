"""What compressing a KV cache does to attention, stage by stage, with the metrics that fib-quant reports.

Leading axes are batch axes. Sums are in f64 and in a fixed order, and each stage's result is rounded to f32.
"""

import math
from numbers import Integral
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.ops.composition import on_behalf
from opspec.ops.kv_quality.readback import allowing_f64, as_single_rows, fetch, obstacle_to_waiting, shape_of
from opspec.ops.kv_quality.report import FIELDS, AttentionReport
from opspec.ops.kv_quality.stages import (
    NAN_FOUND,
    attention_metrics,
    find_nonfinite,
    unchecked_aggregation,
    unchecked_logits,
    unchecked_softmax,
)
from opspec.runtime.call import scalars


def attention_logits(query: Any, keys: Any, *, check_finite: bool = True) -> Any:
    """Return `query · key / sqrt(D)` for each key: `[..., D]` and `[..., T, D]` give f32 `[..., T]`.

    `check_finite` synchronises, and raises ArgumentError on NaN or infinity.
    """
    return on_behalf("attention_logits", _stage, unchecked_logits, check_finite, query=query, keys=keys)


def softmax(logits: Any, *, check_finite: bool = True) -> Any:
    """Return the softmax over the last axis, as f32. The largest logit is subtracted in f32.

    `check_finite` synchronises, and raises ArgumentError on NaN or infinity.
    """
    return on_behalf("softmax", _stage, unchecked_softmax, check_finite, logits=logits)


def value_aggregation(probabilities: Any, values: Any, *, check_finite: bool = True) -> Any:
    """Return the weighted sum of the values: `[..., T]` and `[..., T, D]` give f32 `[..., D]`.

    `check_finite` synchronises, and raises ArgumentError on NaN or infinity.
    """
    inputs = {"probabilities": probabilities, "values": values}
    return on_behalf("value_aggregation", _stage, unchecked_aggregation, check_finite, **inputs)


def compare_attention(
    query: Any, raw_keys: Any, decoded_keys: Any, raw_values: Any, decoded_values: Any, top_k: int
) -> AttentionReport:
    """Attend with `query` to a raw and to a decoded cache, and report how far the results differ.

    The caches are `[..., T, D]`, and each is read once. `query` is `[..., D]`, or `[..., G, D]` if G queries share a
    head. `top_k` is clamped to `[1, T]`. It synchronises, and raises ArgumentError on NaN or infinity.
    """
    keys = {"raw_keys": raw_keys, "decoded_keys": decoded_keys}
    values = {"raw_values": raw_values, "decoded_values": decoded_values}
    report: AttentionReport = on_behalf("compare_attention", _compare, top_k, query=query, **keys, **values)
    return report


def _stage(stage: Operation[...], check_finite: bool, **inputs: Any) -> Any:
    if not scalars.flag("check_finite", check_finite):
        return stage(**inputs)
    if obstacle := obstacle_to_waiting(*inputs.values()):
        raise ArgumentError(f"check_finite waits for the device, so it cannot be {obstacle}. Pass check_finite=False.")
    result = stage(**inputs)
    # NaN or infinity in a factor reaches the sum, so a finite result clears the inputs without a second reading.
    if stage is unchecked_softmax or not math.prod(result.shape):
        _require_finite(inputs)
    elif fetch(find_nonfinite(result))[0]:
        _require_finite(inputs)
        raise ArgumentError(f"{' and '.join(inputs)} are finite, but so large that the result overflows f32.")
    return result


def _compare(top_k: Any, **inputs: Any) -> AttentionReport:
    if obstacle := obstacle_to_waiting(*inputs.values()):
        raise ArgumentError(f"it waits for the device to make its report, so it cannot be {obstacle}.")
    query = inputs["query"]
    grouped = _is_grouped(shape_of("query", query), shape_of("raw_keys", inputs["raw_keys"]))
    if isinstance(top_k, Integral):
        top_k = min(max(int(top_k), 1), 2**31)
    arrays = inputs | {"query": query if grouped else as_single_rows(query)}
    with allowing_f64():
        metrics = fetch(attention_metrics(**arrays, top_k=top_k))
    if not (metrics.size and np.isfinite(metrics).all()):
        _require_finite(inputs)
        _explain(metrics)
    columns = (metrics if grouped else metrics[..., 0, :]).T
    return AttentionReport(**{name: columns[i].T for i, name in enumerate(FIELDS)}, grouped=grouped)


def _is_grouped(query: tuple[int, ...], keys: tuple[int, ...]) -> bool:
    if len(keys) < 2:
        raise ArgumentError(f"raw_keys has shape {keys}, expected (..., T, D).")
    heads, width = keys[:-2], keys[-1:]
    if query != heads + width and (len(query) != len(keys) or query[:-2] + query[-1:] != heads + width):
        with_group = ", ".join(map(str, (*heads, "G", *width)))
        raise ArgumentError(
            f"query has shape {query}, expected {heads + width} or ({with_group}), since raw_keys has shape {keys}."
        )
    return len(query) == len(keys)


def _require_finite(inputs: dict[str, Any]) -> None:
    for name, array in inputs.items():
        if found := fetch(find_nonfinite(array))[0]:
            raise ArgumentError(f"{name} holds {'NaN' if found & NAN_FOUND else 'infinity'}, expected finite values.")


def _explain(metrics: np.ndarray) -> None:
    """Raise if finite inputs gave metrics that are not finite."""
    for name, norms in (("raw_keys", metrics[..., -2]), ("decoded_keys", metrics[..., -1])):
        if not norms.all():
            head = np.argwhere(norms == 0)[0, :-1].tolist()
            raise ArgumentError(f"{name}{head or ''} is all zeros, so the keys have no cosine similarity.")
    if not np.isfinite(metrics[..., FIELDS.index("key_logit_mse")]).all():
        raise ArgumentError("query and the keys are finite, but so large that a logit overflows f32.")
    if not np.isfinite(metrics).all():
        raise ArgumentError("the values are finite, but so large that their weighted sum overflows f32.")
