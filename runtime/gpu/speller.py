"""Sizes as Python for a launcher. The conditions that choose a variant share most of their parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opspec.spec.expr import PYTHON, Node, Size, Symbol, spell, substitute

_LONGEST_REPEATED = 60  # characters; a shorter part costs little to compute again


@dataclass
class Speller:
    """Each long part is computed once, ahead of its first use, unless it might divide by zero in a branch not taken.

    let: assigns an expression to a variable, and returns its name. positive: the symbols that are never 0.
    """

    let: Callable[[str], str]
    known: Mapping[str, int]
    positive: set[str]
    _named: dict[str, str] = field(default_factory=dict)

    def python(self, size: Size, symbols: Mapping[str, str]) -> str:
        return self._spell(substitute(size, self.known), symbols)[0]

    def _spell(self, size: Size, symbols: Mapping[str, str]) -> tuple[str, bool]:
        """The text, and whether it always has a value."""
        if not isinstance(size, Node):
            return spell(size, PYTHON, symbols.__getitem__), True
        texts, defined = zip(*(self._spell(arg, symbols) for arg in size.args), strict=True)
        text = f"({PYTHON[size.op].format(*texts)})"
        safe = all(defined) and (size.op not in ("//", "%", "ceil_div") or self._is_positive(size.args[1]))
        if not safe or len(text) <= _LONGEST_REPEATED:
            return text, safe
        if text not in self._named:
            self._named[text] = self.let(text)
        return self._named[text], True

    def _is_positive(self, size: Size) -> bool:
        if isinstance(size, Node):
            return size.op == "maximum" and any(map(self._is_positive, size.args))
        return size.name in self.positive if isinstance(size, Symbol) else bool(size > 0)
