"""The result of `compare_attention`."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.errors import ArgumentError

SCHEMA_VERSION = "fib_quant_kv_attention_quality_v1"
FIELDS = (
    "reconstruction_mse",
    "cosine_similarity",
    "key_logit_mse",
    "attention_tv",
    "attention_kl",
    "topk_attention_agreement",
    "value_aggregation_mse",
)


@dataclass(frozen=True, eq=False, repr=False)
class AttentionReport:
    """Seven metrics for each query, as f64 NumPy values with the shape of `query` less its last axis.

    `grouped` says that the last of those axes counts the queries that share a head.
    """

    reconstruction_mse: np.ndarray
    cosine_similarity: np.ndarray
    key_logit_mse: np.ndarray
    attention_tv: np.ndarray
    attention_kl: np.ndarray
    topk_attention_agreement: np.ndarray
    value_aggregation_mse: np.ndarray
    grouped: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return each metric's mean, and each head's metrics under `layer_head`."""
        if not self.attention_tv.size:
            raise ArgumentError("This report is of no queries, so it has no means.")
        summary = {"schema_version": SCHEMA_VERSION, **{name: float(getattr(self, name).mean()) for name in FIELDS}}
        heads = {name: getattr(self, name).mean(axis=-1) if self.grouped else getattr(self, name) for name in FIELDS}
        shape = heads["attention_tv"].shape
        entries = [
            _place(number, index, shape) | {name: float(heads[name][index]) for name in FIELDS}
            for number, index in enumerate(np.ndindex(shape))
        ]
        return summary | {"layer_head": entries}

    def to_json(self, indent: int | None = None) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=indent)

    def __repr__(self) -> str:
        if not self.attention_tv.size:
            return "A report of no queries."
        summary = self.to_dict()
        if not self.attention_tv.ndim:
            return "\n".join(f"{name:<26}{_spell(name, summary[name])}" for name in FIELDS)
        places = ["index"] if "index" in summary["layer_head"][0] else ["layer", "kv_head"]
        rows = [
            [""] * len(places) + [name.rpartition("_")[0] for name in FIELDS],
            places + [name.rpartition("_")[2] for name in FIELDS],
        ]
        for entry in (*summary["layer_head"], {places[0]: "mean", **summary}):
            rows.append([str(entry.get(key, "")) for key in places] + [_spell(name, entry[name]) for name in FIELDS])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _place(number: int, index: tuple[int, ...], shape: tuple[int, ...]) -> dict[str, Any]:
    """fib-quant's schema requires a layer and a head. The last axis counts as heads, and all before it as layers."""
    layer, head = divmod(number, shape[-1] if shape else 1)
    return {"layer": layer, "kv_head": head} | ({} if len(index) == 2 else {"index": list(index)})


def _spell(name: str, value: float) -> str:
    return format(value, {"cosine_similarity": ".7f", "topk_attention_agreement": ".3f"}.get(name, ".3e"))
