"""What compressing a KV cache does to attention, stage by stage, with the metrics that fib-quant reports.

Leading axes are batch axes. Sums are in f64 and in a fixed order, and each stage's result is rounded to f32.
To a command such as `opspec build softmax`, a function stands for the ops that this module imports.
"""

import math
from numbers import Integral
from typing import Any

import numpy as np

from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.ops.composition import on_behalf
from opspec.ops.kv_quality.checks import is_grouped, nonfinite_in, require_finite, require_lengths_within
from opspec.ops.kv_quality.metrics import attention_metrics
from opspec.ops.kv_quality.nonfinite import find_nonfinite, find_nonfinite_tokens  # noqa: F401
from opspec.ops.kv_quality.readback import allowing_f64, fetch, obstacle_to_waiting, shape_of, with_axis
from opspec.ops.kv_quality.report import FIELDS, AttentionReport
from opspec.ops.kv_quality.stages import (
    grouped_aggregation,
    grouped_logits,
    unchecked_aggregation,
    unchecked_logits,
    unchecked_softmax,
)
from opspec.runtime.call import scalars


def attention_logits(query: Any, keys: Any, *, check_finite: bool = True, lengths: Any = None) -> Any:
    """Return `query · key / sqrt(D)` for each key: `[..., D]` and `[..., T, D]` give f32 `[..., T]`.

    If G queries share a head, `[..., G, D]` gives `[..., G, T]`. `lengths` says how many leading keys each query sees;
    its other logits are -inf. `check_finite` synchronises, and raises ArgumentError on NaN or infinity.
    """
    stages = (unchecked_logits, grouped_logits)
    return on_behalf("attention_logits", _stage, stages, check_finite, lengths, query=query, keys=keys)


def softmax(logits: Any, *, check_finite: bool = True, lengths: Any = None) -> Any:
    """Return the softmax over the last axis, as f32. The largest logit is subtracted in f32.

    `lengths` says how many leading logits of each row count; the others get 0. `check_finite` synchronises, and raises
    ArgumentError on NaN or infinity.
    """
    return on_behalf("softmax", _stage, (unchecked_softmax,), check_finite, lengths, logits=logits)


def value_aggregation(probabilities: Any, values: Any, *, check_finite: bool = True, lengths: Any = None) -> Any:
    """Return the weighted sum of the values: `[..., T]` and `[..., T, D]` give f32 `[..., D]`.

    If G queries share a head, `[..., G, T]` gives `[..., G, D]`. `lengths` says how many leading tokens each query
    sees. `check_finite` synchronises, and raises ArgumentError on NaN or infinity.
    """
    stages, inputs = (unchecked_aggregation, grouped_aggregation), {"probabilities": probabilities, "values": values}
    return on_behalf("value_aggregation", _stage, stages, check_finite, lengths, **inputs)


def compare_attention(
    query: Any,
    raw_keys: Any,
    decoded_keys: Any,
    raw_values: Any,
    decoded_values: Any,
    top_k: int,
    *,
    lengths: Any = None,
) -> AttentionReport:
    """Attend with `query` to a raw and to a decoded cache, and report how far the results differ.

    The caches are `[..., T, D]`, and each is read once. `query` is `[..., D]`, or `[..., G, D]` if G queries share a
    head. `lengths` says how many leading tokens each query sees, and `top_k` is clamped to between 1 and that. It
    synchronises, and raises ArgumentError on NaN or infinity.
    """
    keys = {"raw_keys": raw_keys, "decoded_keys": decoded_keys}
    values = {"raw_values": raw_values, "decoded_values": decoded_values}
    report: AttentionReport = on_behalf("compare_attention", _compare, top_k, lengths, query=query, **keys, **values)
    return report


def _rank(name: str, array: Any) -> int:
    return array.ndim if hasattr(array, "ndim") else len(shape_of(name, array))


def _stage(stages: tuple[Operation[...], ...], check_finite: bool, lengths: Any, **inputs: Any) -> Any:
    """`stages` holds the op for one query of each head and, if there is a cache, the op for grouped queries."""
    stage = stages[0]
    if len(stages) > 1:
        rows, cache = inputs.items()
        stage = stages[1] if _rank(*rows) == _rank(*cache) else stage
    if not scalars.flag("check_finite", check_finite):
        return stage(*inputs.values(), lengths)
    if obstacle := obstacle_to_waiting(*inputs.values(), lengths):
        raise ArgumentError(f"check_finite waits for the device, so it cannot be {obstacle}. Pass check_finite=False.")
    result, weighs = stage(*inputs.values(), lengths), "values" in inputs
    if lengths is not None:
        tokens = shape_of("probabilities", inputs["probabilities"] if weighs else result)[-1]
        require_lengths_within(lengths, 0, tokens)
    # NaN or infinity in a factor reaches the sum, so a finite result clears the inputs without a second reading.
    if stage is unchecked_softmax or not math.prod(result.shape):
        require_finite(inputs, lengths)
    elif nonfinite_in("aggregates" if weighs else "logits", result, lengths):
        require_finite(inputs, lengths)
        raise ArgumentError(f"{' and '.join(inputs)} are finite, but so large that the result overflows f32.")
    return result


def _compare(top_k: Any, lengths: Any, **inputs: Any) -> AttentionReport:
    if obstacle := obstacle_to_waiting(*inputs.values(), lengths):
        raise ArgumentError(f"it waits for the device to make its report, so it cannot be {obstacle}.")
    queries, keys = shape_of("query", inputs["query"]), shape_of("raw_keys", inputs["raw_keys"])
    grouped = is_grouped(queries, keys)
    if isinstance(top_k, Integral):
        top_k = min(max(int(top_k), 1), 2**31)
    arrays = inputs if grouped else inputs | {"query": with_axis(inputs["query"], -2)}
    if lengths is not None:
        if (shape := shape_of("lengths", lengths)) != queries[:-1]:
            raise ArgumentError(f"lengths has shape {shape}, expected {queries[:-1]}: one for each query.")
        arrays = arrays | {"lengths": lengths if grouped else with_axis(lengths, -1)}
    with allowing_f64():
        metrics = fetch(attention_metrics(**arrays, top_k=top_k))
    if not (metrics.size and np.isfinite(metrics).all()):
        if lengths is not None:
            require_lengths_within(lengths, 1, keys[-2])
        require_finite(inputs, lengths)
        _explain(metrics, lengths is not None)
    columns = (metrics if grouped else metrics[..., 0, :]).T
    return AttentionReport(**{name: columns[i].T for i, name in enumerate(FIELDS)}, grouped=grouped)


def _explain(metrics: np.ndarray, padded: bool) -> None:
    """Raise if finite inputs gave metrics that are not finite."""
    for name, norms in (("raw_keys", metrics[..., -2]), ("decoded_keys", metrics[..., -1])):
        if not norms.all():
            head, reach = np.argwhere(norms == 0)[0, :-1].tolist(), " as far as one query sees" if padded else ""
            raise ArgumentError(f"{name}{head or ''} is all zeros{reach}, so the keys have no cosine similarity.")
    if not np.isfinite(metrics[..., FIELDS.index("key_logit_mse")]).all():
        raise ArgumentError("query and the keys are finite, but so large that a logit overflows f32.")
    if not np.isfinite(metrics).all():
        raise ArgumentError("the values are finite, but so large that their weighted sum overflows f32.")
