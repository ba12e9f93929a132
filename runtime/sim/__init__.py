"""The simulator: a backend that interprets PTX with NumPy, and a sanitizer."""

from opspec.runtime.sim.grid import Schedule, launch
from opspec.runtime.sim.memory import Memory
from opspec.runtime.sim.module import Module, load
from opspec.runtime.sim.tensor_map import encode_tensor_map

__all__ = ["Memory", "Module", "Schedule", "encode_tensor_map", "launch", "load"]
