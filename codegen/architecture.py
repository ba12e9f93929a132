"""GPU architectures: their names, and the limits that decide which kernels fit."""

import re

from opspec.errors import CompileError

OLDEST = 75
TESTED = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_120")

_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


def capability(arch: str) -> int:
    """Return 90 for `sm_90a`."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch) if isinstance(arch, str) else None
    if match is None:
        raise CompileError(f"{arch!r} is not an architecture. Write one like {', '.join(TESTED)}.")
    return int(match[1])


def canonical(arch: str) -> str:
    """Check the name. Hopper is always built as `sm_90a`, so that `ARCH == 90` implies wgmma."""
    if capability(arch) < OLDEST:
        raise CompileError(f"opspec needs sm_{OLDEST} or later, not {arch}.")
    name = "sm_90a" if capability(arch) == 90 else f"sm_{capability(arch)}"
    if arch not in (name, "sm_90"):  # no card would ask for it, so its bundle would serve none
        raise CompileError(f"opspec builds for this card as {name}, not as {arch}.")
    return name


def shared_limit(arch: str) -> int:
    """The most shared memory that one block can opt in to, in bytes. An unknown card gets the smallest recent size."""
    return 1024 * _SHARED_KIB.get(capability(arch), 99)
