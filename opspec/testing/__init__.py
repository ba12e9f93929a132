"""Test an op against its reference, with nothing but its declaration."""

from opspec.testing.cases import Case
from opspec.testing.fuzzer import fuzz, replay

__all__ = ["Case", "fuzz", "replay"]
