"""The library's modules as release 0.1.0 named them. Pickles, and the targets in records, name an op by its module."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from opspec.codegen.migrations import FORMER

_MOVED = {
    "attention": ["kv_quality.attention"],
    "attention_report": ["kv_quality.report"],
    "attention_stages": ["kv_quality.stages", "kv_quality.metrics", "kv_quality.nonfinite"],
    "dispatch": ["dispatch.probability"],
    "gumbel": ["token_merging.gumbel"],
    "linkage": ["token_merging.linkage"],
    "mamba": ["mamba.selective", "mamba.ssd_step"],
    "merge": ["token_merging.merge"],
    "merge_pipeline": ["token_merging.masses", "token_merging.pipeline"],
    "quant": ["fp8.blocks"],
    "similarity": ["token_merging.cosine", "token_merging.entropy"],
    "ssd": ["mamba.ssd"],
}


def keep_former_modules() -> None:
    """Make each former module importable, with what the modules that replaced it define."""
    for former, places in _MOVED.items():
        name = f"opspec.ops.{former}"
        module = sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))
        setattr(sys.modules["opspec.ops"], former, module)  # `import` does this only for a module that it loads
        namespace = vars(module)
        for place in (f"opspec.ops.{place}" for place in places):
            contents = vars(importlib.import_module(place))
            namespace |= {key: value for key, value in contents.items() if getattr(value, "__module__", "") == place}
        namespace |= {old: namespace[op.now] for old, op in FORMER.items() if op.now in namespace}
