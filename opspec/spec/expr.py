"""Symbolic integers and conditions: one expression is evaluated, printed as code, stored and shown in errors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from typing import Any, TypeAlias

from opspec.errors import SpecError


def _binary(op: str, swap: bool = False) -> Callable[[Expr, Size], Expr]:
    def method(self: Expr, other: Size) -> Expr:
        operands = (as_size(other), self) if swap else (self, as_size(other))
        return Node(op, tuple(map(_condition, operands)) if op in ("and", "or") else operands)

    return method


def _condition(size: Size) -> Size:
    """`N & 31` looks like a mask, but would be read as `N and 31`."""
    if type(size) is int or (isinstance(size, Node) and size.op in ("+", "-", "*", "//", "%", "ceil_div")):
        raise SpecError(
            f"&, | and ~ join conditions, but `{size}` is a number. Put each comparison in brackets, "
            "and write % and // in place of masks."
        )
    return size


class Expr:
    """An integer or a condition whose value is known only when an op is called."""

    __add__, __radd__ = _binary("+"), _binary("+", swap=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", swap=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swap=True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", swap=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", swap=True)
    __and__, __rand__ = _binary("and"), _binary("and", swap=True)
    __or__, __ror__ = _binary("or"), _binary("or", swap=True)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __hash__ = object.__hash__

    def __eq__(self, other: Size) -> Expr:  # type: ignore[override]
        return Node("==", (self, as_size(other))) if isinstance(other, Expr | Integral) else NotImplemented

    def __ne__(self, other: Size) -> Expr:  # type: ignore[override]
        return Node("!=", (self, as_size(other))) if isinstance(other, Expr | Integral) else NotImplemented

    def __invert__(self) -> Expr:
        return Node("not", (_condition(self),))

    def __neg__(self) -> Expr:
        return 0 - self

    def __truediv__(self, other: object) -> Expr:
        raise SpecError(f"Sizes are integers, so `{self} / {other}` has no meaning: use // or ceil_div.")

    def __bool__(self) -> bool:
        raise SpecError(
            f"`{self}` has no value until the op is called. Write &, |, ~, where, minimum and maximum "
            "in place of and, or, not, if, min and max, and put each comparison in brackets."
        )

    def __repr__(self) -> str:
        return show(self)


Size: TypeAlias = int | Expr


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Expr):
    """A leaf that takes its value from the call."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Node(Expr):
    op: str
    args: tuple[Size, ...]


# Each operator's meaning and its Python spelling. `and`, `or` and `where` are evaluated lazily.
_OPERATORS: dict[str, tuple[Callable[..., Any], str]] = {
    "+": (operator.add, "{} + {}"),
    "-": (operator.sub, "{} - {}"),
    "*": (operator.mul, "{} * {}"),
    "//": (operator.floordiv, "{} // {}"),
    "%": (operator.mod, "{} % {}"),
    "<": (operator.lt, "{} < {}"),
    "<=": (operator.le, "{} <= {}"),
    ">": (operator.gt, "{} > {}"),
    ">=": (operator.ge, "{} >= {}"),
    "==": (operator.eq, "{} == {}"),
    "!=": (operator.ne, "{} != {}"),
    "bit_or": (operator.or_, "{} | {}"),  # only lowering makes this one
    "and": (lambda a, b: a and b, "{} and {}"),
    "or": (lambda a, b: a or b, "{} or {}"),
    "not": (operator.not_, "not {}"),
    "ceil_div": (lambda a, b: -(-a // b), "-(-{} // {})"),
    "minimum": (min, "min({}, {})"),
    "maximum": (max, "max({}, {})"),
    "where": (lambda c, a, b: a if c else b, "{1} if {0} else {2}"),
}
PYTHON = {op: spelling for op, (_, spelling) in _OPERATORS.items()}
_TEXT = PYTHON | {"ceil_div": "ceil_div({}, {})", "where": "where({}, {}, {})"}


def as_size(value: object) -> Size:
    if isinstance(value, Expr | bool):
        return value
    if isinstance(value, Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise SpecError(f"{value} does not fit the 64 bits that a size has.")
        return int(value)
    raise SpecError(f"Expected an integer or an expression of Dims and Params, got {value!r}.")


def ceil_div(a: Size, b: Size) -> Size:
    """`a / b`, rounded up."""
    return substitute(Node("ceil_div", (as_size(a), as_size(b))), {})


def minimum(*sizes: Size) -> Size:
    """The smallest of the sizes."""
    return substitute(reduce(lambda a, b: Node("minimum", (a, b)), map(as_size, sizes)), {})


def maximum(*sizes: Size) -> Size:
    """The largest of the sizes."""
    return substitute(reduce(lambda a, b: Node("maximum", (a, b)), map(as_size, sizes)), {})


def where(condition: Size, a: Size, b: Size) -> Size:
    """`a` if the condition holds, otherwise `b`."""
    return substitute(Node("where", (as_size(condition), as_size(a), as_size(b))), {})


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, Symbol):
        return values[size.name]
    assert isinstance(size, Node)
    first = evaluate(size.args[0], values)
    if size.op == "where":
        return evaluate(size.args[1 if first else 2], values)
    if (size.op == "and" and not first) or (size.op == "or" and first):
        return first
    if size.op == "not":
        return not first
    return _OPERATORS[size.op][0](first, evaluate(size.args[1], values))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Put in the values that are known, and fold whatever becomes constant. A shared part stays shared."""
    done: dict[int, Size] = {}

    def visit(part: Size) -> Size:
        if not isinstance(part, Node):
            return values.get(part.name, part) if isinstance(part, Symbol) else part
        if id(part) not in done:
            done[id(part)] = _folded(part, visit)
        return done[id(part)]

    return visit(size)


def _folded(node: Node, visit: Callable[[Size], Size]) -> Size:
    first = visit(node.args[0])
    if isinstance(first, int):
        if node.op == "where":
            return visit(node.args[1 if first else 2])
        if node.op in ("and", "or"):
            return visit(node.args[1]) if bool(first) == (node.op == "and") else first
    args = (first, *map(visit, node.args[1:]))
    if node.op in ("and", "or") and isinstance(args[1], int):
        return first if bool(args[1]) == (node.op == "and") else args[1]
    if not all(isinstance(arg, int) for arg in args):
        return node if all(map(operator.is_, args, node.args)) else Node(node.op, args)
    try:
        return _OPERATORS[node.op][0](*args)
    except ZeroDivisionError:
        return Node(node.op, args)  # it may sit in a branch that is never taken


def walk(size: Size) -> Iterator[Size]:
    """Yield the expression and everything inside it. An operation that several others share comes once."""
    pending, seen = [size], set[int]()
    while pending:
        if not isinstance(part := pending.pop(), Node):
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += part.args[::-1]


def conjuncts(condition: Size) -> list[Size]:
    """The conditions that `&` joins in this one."""
    if isinstance(condition, Node) and condition.op == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [condition]


def symbols(*sizes: Size) -> list[Symbol]:
    return [part for size in sizes for part in walk(size) if isinstance(part, Symbol)]


def spell(size: Size, spellings: Mapping[str, str], name: Callable[[str], str]) -> str:
    """Print in some language, fully bracketed: `spellings` has a format per operator, and `name` renames symbols."""
    if isinstance(size, Symbol):
        return name(size.name)
    if isinstance(size, Node):
        return "(" + spellings[size.op].format(*(spell(arg, spellings, name) for arg in size.args)) + ")"
    assert isinstance(size, int)
    return f"({size})" if size < 0 else str(int(size))


def show(size: Size) -> str:
    """Print for people."""
    if not isinstance(size, Node):
        return size.name if isinstance(size, Symbol) else str(size)

    def operand(arg: Size) -> str:
        bare = not isinstance(arg, Node) or _TEXT[arg.op].endswith(")") or _TEXT[size.op].endswith(")")
        return show(arg) if bare or _binds_tighter(arg, size) else f"({show(arg)})"

    return _TEXT[size.op].format(*map(operand, size.args))


def _binds_tighter(inner: Size, outer: Node) -> bool:
    levels = (("or",), ("and",), ("not",), ("<", "<=", ">", ">=", "==", "!="), ("+", "-"), ("*", "//", "%"))
    level = {op: index for index, ops in enumerate(levels) for op in ops}
    assert isinstance(inner, Node)
    return level[inner.op] > level[outer.op] or (inner.op == outer.op and inner.op in ("and", "or", "+", "*"))


def to_json(size: Size) -> Any:
    """An integer stays one, a symbol becomes its name, and an operation the list `[operator, *operands]`."""
    if isinstance(size, Node):
        return [size.op, *map(to_json, size.args)]
    return size.name if isinstance(size, Symbol) else size


def from_json(data: Any) -> Size:
    if isinstance(data, int):
        return data
    if isinstance(data, str):
        return Symbol(data)
    if (
        isinstance(data, list)
        and data
        and isinstance(data[0], str)
        and PYTHON.get(data[0], "").count("{") == len(data) - 1 > 0
    ):
        return Node(data[0], tuple(map(from_json, data[1:])))
    raise ValueError(f"{data!r} is not an expression")
