"""The simulator: a backend that interprets PTX with NumPy, and a sanitizer."""

from opspec.runtime.sim.grid import Schedule, launch
from opspec.runtime.sim.memory import Memory
from opspec.runtime.sim.module import Module, load

__all__ = ["Memory", "Module", "Schedule", "launch", "load"]
