"""The functions that the driver provides: `printf` and `assert`."""

from __future__ import annotations

import re
import struct
import sys

import numpy as np

from opspec.runtime.sim.engine.cohort import Cohort
from opspec.runtime.sim.engine.table import SYSTEM_CALLS
from opspec.runtime.sim.ptx.syntax import Instruction
from opspec.runtime.sim.sanitizer.access import locate

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t)?([diouxXcspfFeEgGaA%])")


def _read(thread: Cohort, site: Instruction, space: str, address: int, size: int) -> int:
    return int(locate(thread, site, space, np.array([address], np.uint64), size, "read")[0].peek()[0])


def _string(thread: Cohort, site: Instruction, address: int) -> str:
    text = bytearray()
    while byte := _read(thread, site, "", address + len(text), 1):
        text.append(byte)
    return text.decode(errors="replace")


def _format(thread: Cohort, site: Instruction, template: str, cursor: int) -> tuple[str, int]:
    count = 0

    def argument(size: int) -> int:
        nonlocal cursor, count
        cursor, count = -(-cursor // size) * size + size, count + 1
        return _read(thread, site, "", cursor - size, size)

    def signed(value: int, bits: int) -> int:
        return value - (value >> bits - 1 << bits)

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, length, kind = match.groups()
        if kind == "%":
            return "%"
        width, precision = (str(signed(argument(4), 32)) if item == "*" else item for item in (width, precision))
        padding = f"%{flags}{width}"
        spec = padding if precision is None or precision.startswith("-") else f"{padding}.{precision}"
        if kind in "fFeEgGaA":
            (number,) = struct.unpack("d", struct.pack("Q", argument(8)))
            if kind in "aA":
                text = re.sub(r"\.?0*p", "p", number.hex())
                return f"{padding}s" % (text if kind == "a" else text.upper())
            return (spec + kind) % number
        if kind in "sp":
            pointer = argument(8)
            return f"{spec}s" % (
                (_string(thread, site, pointer) if pointer else "(null)") if kind == "s" else hex(pointer)
            )
        bits = 8 if kind == "c" else {None: 32, "h": 16, "hh": 8}.get(length, 64)
        value = argument(max(bits // 8, 4)) % (1 << bits)
        return ((spec + kind) % (signed(value, bits) if kind in "di" else value)).replace("0o", "0")

    return _CONVERSION.sub(convert, template), count


def _printf(c: Cohort, site: Instruction, results: list[int], arguments: list[int]) -> None:
    templates: dict[int, str] = {}
    counts = np.zeros(c.size, np.uint32)
    for position in range(c.size):
        thread = c.subset(np.array([position]))
        template, values = (_read(thread, site, "local", address, 8) for address in arguments)
        if template not in templates:
            templates[template] = _string(thread, site, template)
        text, counts[position] = _format(thread, site, templates[template], values)
        sys.stdout.write(text)
    for address in results:
        locate(c, site, "local", np.array([address]), 4, "write")[0].write(counts)


def _assert_failed(c: Cohort, site: Instruction, results: list[int], arguments: list[int]) -> None:
    thread = c.subset(np.array([0]))
    raise c.fault(
        0, "trap", f"assertion failed: {_string(thread, site, _read(thread, site, 'local', arguments[0], 8))}"
    )


SYSTEM_CALLS.update(vprintf=_printf, __assertfail=_assert_failed)
