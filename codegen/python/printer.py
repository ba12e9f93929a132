"""Expressions as Python, in two stages.

Most of a call program depends only on shapes and strides, which seldom change from call to call. Such a value is
*settled*: it is computed by a function of its own, whose results a launcher keeps. The rest is computed on every call.
The text holds nothing from the declaration but integers: names are numbered, and other values are handed in as objects.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opspec.spec.expr import PYTHON, Node, Size, Symbol

_LONGEST_REPEATED = 60  # characters; a shorter part costs little to compute again
_VARIABLE = re.compile(r"\b[sv]\d+\b")  # s: settled. v: for one call. Other prefixes are never dropped as unused.


class Text(NamedTuple):
    code: str
    is_settled: bool
    is_total: bool = True  # it cannot divide by zero, so it may be computed ahead of a branch that guards it


class Printer:
    """`positive` names the slots that are never 0."""

    def __init__(self, positive: Iterable[str] = ()) -> None:
        self.positive = set(positive)
        self.names: dict[str, object] = {}
        self.slots: dict[str, Text] = {}
        self.settling: list[str] = []
        self._settled: dict[str, str] = {}
        self._numbers = itertools.count()

    def constant(self, value: object) -> str:
        name = next((name for name, known in self.names.items() if known is value), None) or self.variable("k")
        self.names[name] = value
        return name

    def variable(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def settle(self, code: str) -> str:
        """Return a name for a settled value."""
        if not code.isalnum() and code not in self._settled:
            self._settled[code] = self.variable("s")
            self.settling.append(f"{self._settled[code]} = {code}")
        return self._settled.get(code, code)

    def code(self, size: Size) -> str:
        """The value, for a place that is reached whatever the conditions."""
        text = self.text(size)
        return self.settle(text.code) if text.is_settled else text.code

    def text(self, size: Size) -> Text:
        if isinstance(size, Symbol):
            return self.slots[size.name]
        if not isinstance(size, Node):
            assert isinstance(size, int)
            return Text(f"({size})" if size < 0 else str(int(size)), True)
        is_total = size.op not in ("//", "%", "ceil_div") or self._is_positive(size.args[1])
        text = self.joined(f"({PYTHON[size.op]})", [self.text(arg) for arg in size.args], is_total)
        is_long = text.is_settled and text.is_total and len(text.code) > _LONGEST_REPEATED
        return Text(self.settle(text.code), True) if is_long else text

    def joined(self, pattern: str, parts: Sequence[Text], is_total: bool = True) -> Text:
        is_settled = all(part.is_settled for part in parts)
        codes = (self.settle(p.code) if p.is_settled and p.is_total and not is_settled else p.code for p in parts)
        return Text(pattern.format(*codes), is_settled, is_total and all(part.is_total for part in parts))

    def tupled(self, parts: Iterable[Size | Text]) -> Text:
        texts = [part if isinstance(part, Text) else self.text(part) for part in parts]
        return self.joined(f"({'{}, ' * len(texts)})", texts)

    def _is_positive(self, size: Size) -> bool:
        if isinstance(size, Node):
            return size.op == "maximum" and any(map(self._is_positive, size.args))
        return size.name in self.positive if isinstance(size, Symbol) else bool(size > 0)


def without_unused(lines: Sequence[str], needed: set[str]) -> list[str]:
    """Drop the assignments that nothing reads. `needed` has what later code reads, and gains what these lines read."""
    kept = []
    for line in reversed(lines):
        target = line.partition(" = ")[0]
        if target in needed or not _VARIABLE.fullmatch(target):
            needed.update(_VARIABLE.findall(line))
            kept.append(line)
    return kept[::-1]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
