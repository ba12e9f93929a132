"""The simulator: a backend that interprets PTX with NumPy, and a sanitizer."""

from opspec.runtime.sim.engine.module import Module, load
from opspec.runtime.sim.grid import Schedule, launch
from opspec.runtime.sim.ptx.tensor_map import encode_tensor_map
from opspec.runtime.sim.sanitizer.memory import Memory

__all__ = ["Memory", "Module", "Schedule", "encode_tensor_map", "launch", "load"]
