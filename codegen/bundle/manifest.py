"""The manifest's format. Every later release has to read what an earlier one wrote.

A stored plan holds only what a launch needs, so that it outlives the templates, Params and variants that it came from.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.choices import Choices
from opspec.codegen.lowering.plan import Attributes, KernelPlan, MapLayout, Parameter, Plan, Scratch
from opspec.spec.expr import from_json, to_json
from opspec.spec.formats import FORMATS
from opspec.templates import ROOT

NAME, FORMAT, VERSION = "manifest.json", "opspec-bundle", 2

Json = Mapping[str, Any]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def matches(name: str, data: bytes, expected: str) -> bool:
    """Whether a file is as it was built. A checkout on Windows may have changed a text file's line endings."""
    is_text = not name.endswith(".cubin")
    return digest(data) == expected or (is_text and digest(data.replace(b"\r\n", b"\n")) == expected)


def checksum(document: Json) -> str:
    """Of the content, so that a checkout which changes line endings does no harm."""
    content = {name: value for name, value in document.items() if name != "checksum"}
    return digest(json.dumps(content, sort_keys=True).encode())


def recipe(plan: Plan) -> str:
    """A digest of all that the declaration puts into a plan, apart from when it is preferred."""
    kernels = [
        [
            kernel_to_json(k),
            k.launch_bounds,
            k.types,
            k.constants,
            k.switches,
            k.texts,
            [p.c_type for p in k.parameters],
            *([_own_code(k)] if k.entry or k.options or k.include or k.shared_type else []),
        ]
        for k in plan.kernels
    ]
    return checksum({"when": to_json(plan.when), "scratch": _scratch_to_json(plan), "kernels": kernels})


def _own_code(kernel: KernelPlan) -> list[object]:
    """What version 1 did not have, and so leaves out of the recipe of a kernel that does not use it."""
    found: list[object] = [kernel.shared_type, kernel.options, kernel.relative_include]
    if kernel.entry is not None:
        found += [kernel.entry.name, kernel.entry.count]
        for position, member, value in kernel.entry.leaves:
            found.append([position, member, _parameter_to_json(value) if isinstance(value, Parameter) else repr(value)])
    return found


def own_digests(sources: Sources, names: Iterable[str]) -> dict[str, str | None]:
    """A digest of each of the user's files, and None for each of opspec's, which an upgrade may change."""
    return {name: None if sources.path(name) == ROOT / name else sources.digest(name) for name in names}


def plan_to_json(plan: Plan, call: Choices) -> dict[str, Any]:
    return {
        "variant": plan.variant,
        "params": {name: value for name, value in plan.choices.items() if name not in call},
        "tuned": plan.tuned,
        "when": to_json(plan.when),
        "prefer": to_json(plan.prefer),
        "scratch": _scratch_to_json(plan),
    }


def _scratch_to_json(plan: Plan) -> list[Json]:
    """A fill is the bytes of one element: JSON has no infinity."""
    fills = [None if s.fill is None else s.format.round(s.fill).tobytes().hex() for s in plan.scratch]
    return [
        {"name": s.name, "format": s.format.name, "count": to_json(s.count), "fill": fill}
        for s, fill in zip(plan.scratch, fills, strict=True)
    ]


def kernel_to_json(kernel: KernelPlan) -> dict[str, Any]:
    return {
        "symbol": kernel.symbol,
        "template": kernel.template.rpartition("/")[2],
        "grid": [*map(to_json, kernel.grid)],
        "block": [*map(to_json, kernel.block)],
        "shared": to_json(kernel.shared),
        "parameters": [*map(_parameter_to_json, kernel.parameters)],
        **({} if kernel.attributes == Attributes() else {"attributes": kernel.attributes._asdict()}),  # from version 2
    }


def _parameter_to_json(parameter: Parameter) -> Json:
    return {"name": parameter.name, "kind": parameter.kind, **_details(parameter)}


def _details(parameter: Parameter) -> Json:
    if parameter.kind == "packed":  # from version 2
        fields = [{"offset": at, "place": field.c_type, **_parameter_to_json(field)} for at, field in parameter.fields]
        return {"bytes": parameter.count, "fields": fields}
    if parameter.kind == "size" and parameter.format is not None:
        return {"size": to_json(parameter.size), "format": parameter.format.name}
    if (layout := parameter.map) is not None:
        sizes = {"shape": [*map(to_json, layout.shape)], "strides": [*map(to_json, layout.strides)]}
        tile = {"box": list(layout.box), "swizzle": layout.swizzle}
        return {"array": layout.array, "format": layout.format.name, **sizes, **tile}
    if parameter.format is not None:
        return {"format": parameter.format.name, "count": parameter.count}
    return {"size": to_json(parameter.size)} if parameter.kind == "size" else {}


def plan_from_json(data: Json, op: str, arch: str, call: Choices) -> Plan:
    conditions = from_json(data["when"]), from_json(data["prefer"])
    scratch, kernels = tuple(map(_scratch, data["scratch"])), tuple(map(_kernel, data["kernels"]))
    return Plan(op, data["variant"], arch, {**call, **data["params"]}, *conditions, scratch, kernels, data["tuned"])


def _scratch(data: Json) -> Scratch:
    format = FORMATS[data["format"]]
    fill = None if data["fill"] is None else np.frombuffer(bytes.fromhex(data["fill"]), format.numpy)[0].item()
    return Scratch(data["name"], format, from_json(data["count"]), fill)


def _kernel(data: Json) -> KernelPlan:
    geometry = tuple(map(from_json, data["grid"])), tuple(map(from_json, data["block"])), from_json(data["shared"])
    parameters = tuple(map(_parameter, data["parameters"]))
    attributes = Attributes(**data.get("attributes", {}))
    attributes = attributes._replace(cluster=tuple(attributes.cluster))
    return KernelPlan(data["symbol"], data["template"], parameters, *geometry, (), {}, {}, {}, {}, attributes)


def _parameter(data: Json) -> Parameter:
    name, kind = data["name"], data["kind"]
    if kind == "packed":
        fields = tuple((field["offset"], _parameter(field)) for field in data["fields"])
        return Parameter(name, kind, "", count=data["bytes"], fields=fields)
    if kind == "map":
        shape, strides = (tuple(map(from_json, data[part])) for part in ("shape", "strides"))
        layout = MapLayout(data["array"], FORMATS[data["format"]], shape, strides, tuple(data["box"]), data["swizzle"])
        return Parameter(name, kind, "", map=layout)
    if kind == "scalar":
        return Parameter(name, kind, "", FORMATS[data["format"]], data["count"])
    format = FORMATS[data["format"]] if "format" in data else None
    return Parameter(name, kind, data.get("place", ""), format, size=from_json(data.get("size", 0)))
