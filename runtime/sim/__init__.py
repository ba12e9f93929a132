"""The simulator: a backend that interprets PTX with NumPy, and a sanitizer."""

from opspec.runtime.sim import instructions  # noqa: F401 - fills the engine's table
from opspec.runtime.sim.engine.module import Module, load
from opspec.runtime.sim.launching import Schedule, launch
from opspec.runtime.sim.ptx.tensor_map import encode_tensor_map
from opspec.runtime.sim.reports import Fault, Note, NotSimulated
from opspec.runtime.sim.sanitizer.memory import Memory, sparse_array

__all__ = [
    "Fault",
    "Memory",
    "Module",
    "NotSimulated",
    "Note",
    "Schedule",
    "encode_tensor_map",
    "launch",
    "load",
    "sparse_array",
]
