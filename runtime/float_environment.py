"""XLA's threads flush subnormal numbers to zero, as does `torch.set_flush_denormal`. A GPU's arithmetic does not."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_LIBM = ctypes.CDLL("libm.so.6")
_FE_DFL_ENV = ctypes.c_void_p(-1)
_FENV_BYTES = 64  # more than fenv_t takes on x86-64 or Arm


@contextmanager
def default_float_environment() -> Iterator[None]:
    """Give this thread IEEE 754's default arithmetic for a while."""
    before = ctypes.create_string_buffer(_FENV_BYTES)
    _LIBM.fegetenv(before)
    _LIBM.fesetenv(_FE_DFL_ENV)
    try:
        yield
    finally:
        _LIBM.fesetenv(before)
