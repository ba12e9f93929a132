"""GPU architectures: their names, which GPUs run a kernel built for each, and the limits that decide what fits."""

import re

from opspec.errors import CompileError

OLDEST = 75
TESTED = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a")

_NAME = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)", re.ASCII)
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}
_FAMILIES = {100: (100, 103), 120: (120, 121)}  # the GPUs that run an `f` build, where there is more than its own


def _parts(arch: str) -> tuple[int, str]:
    match = _NAME.fullmatch(arch.strip().lower()) if isinstance(arch, str) else None
    if match is None:
        raise CompileError(f"{arch!r} is not an architecture. Write one like {', '.join(TESTED)}.")
    return int(match[1] + match[2]), match[3]


def capability(arch: str) -> int:
    """Return 90 for `sm_90a`."""
    return _parts(arch)[0]


def canonical(arch: str) -> str:
    """Return `sm_90a` for `sm_90`, `SM_90`, `90` or `9.0`.

    From Hopper on, a GPU is built for with all of its own instructions (`a`), so that `ARCH == 90` implies wgmma.
    From Blackwell on, a build can instead be for a family of GPUs (`f`).
    """
    number, suffix = _parts(arch)
    if number < OLDEST:
        raise CompileError(f"opspec needs sm_{OLDEST} or later, not {arch}.")
    name = f"sm_{number}{'f' if suffix == 'f' and number >= 100 else 'a' if number >= 90 else ''}"
    if suffix and not name.endswith(suffix):
        raise CompileError(f"There is no architecture {arch}. This GPU is built for as {name}.")
    return name


def served(arch: str) -> tuple[int, ...]:
    """The capabilities of the GPUs that take a cubin built for `arch`."""
    number, suffix = _parts(arch)
    return _FAMILIES.get(number, (number,)) if suffix == "f" else (number,)


def serves(built: str, gpu: str) -> bool:
    return capability(gpu) in served(built)


def specific_first(arch: str) -> tuple[bool, int, str]:
    """A sort key: of the builds that serve one GPU, its own comes before its family's."""
    return arch.endswith("f"), len(served(arch)), arch


def shared_limit(arch: str) -> int:
    """The most shared memory that one block can opt in to, in bytes. An unknown GPU gets the smallest recent size."""
    return 1024 * _SHARED_KIB.get(capability(arch), 99)
