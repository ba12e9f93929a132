"""How library ops have changed since a release, so that stored bundles, records and tuning files still find them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Former:
    """An op as release 0.1.0 had it.

    now: today's name. arguments: today's name for each argument that was renamed.
    split_dtypes: each DType that it has gained, with the one that those arrays had until then.
    freed_dtypes: each DType that it has gained for arrays whose dtype was fixed, with that dtype.
    """

    now: str
    arguments: Mapping[str, str] = field(default_factory=dict)
    split_dtypes: Mapping[str, str] = field(default_factory=dict)
    freed_dtypes: Mapping[str, str] = field(default_factory=dict)


FORMER = {
    "ssd_scan": Former("ssd_scan", freed_dtypes={"STATE": "f32"}),
    "ssd_step": Former("ssd_step", split_dtypes={"BC": "T"}),
    "scaled_dots": Former("unchecked_logits", split_dtypes={"Q": "F"}),
    "normalised_exponentials": Former("unchecked_softmax"),
    "weighted_values": Former("unchecked_aggregation"),
    "attention_figures": Former(
        "attention_metrics", {"figures": "metrics"}, {"DECODED_KEY": "F", "DECODED_VALUE": "F"}
    ),
}


def current_name(name: str) -> str:
    """What a library op that a file names is called today."""
    return FORMER[name].now if name in FORMER else name


def current_choices(name: str, choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices of a stored call of a library op, with the dtypes that they implied."""
    former = FORMER.get(name, Former(name))
    split = {new: choices[old] for new, old in former.split_dtypes.items() if old in choices}
    return {**former.freed_dtypes, **split, **choices}


def current_specialisation(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """An entry of a bundle's manifest, in today's names."""
    if not entry["library"] or (former := FORMER.get(entry["op"])) is None:
        return entry

    def kernel(data: Mapping[str, Any]) -> dict[str, Any]:
        parameters = [p | {"name": former.arguments.get(p["name"], p["name"])} for p in data["parameters"]]
        return {**data, "parameters": parameters}

    plans = [plan | {"kernels": [*map(kernel, plan["kernels"])]} for plan in entry["plans"]]
    return {**entry, "op": former.now, "choices": current_choices(entry["op"], entry["choices"]), "plans": plans}
