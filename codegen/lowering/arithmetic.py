"""Build the expressions of a call program, leaving out the terms that change nothing."""

from collections.abc import Iterable, Sequence

from opspec.spec.expr import Node, Size, evaluate


def _folded(op: str, *operands: Size) -> Size:
    node = Node(op, operands)
    return evaluate(node, {}) if all(isinstance(operand, int) for operand in operands) else node


def _joined(op: str, parts: Iterable[Size], neutral: int) -> Size:
    kept = [part for part in parts if not (isinstance(part, int) and part == neutral)]
    if len(kept) < 2:
        return kept[0] if kept else neutral
    half = len(kept) // 2  # balanced, so that evaluating it takes little stack
    return _folded(op, _joined(op, kept[:half], neutral), _joined(op, kept[half:], neutral))


def total(parts: Iterable[Size]) -> Size:
    return _joined("+", parts, 0)


def product(parts: Iterable[Size]) -> Size:
    return _joined("*", parts, 1)


def bit_or(parts: Iterable[Size]) -> Size:
    return _joined("bit_or", parts, 0)


def all_of(conditions: Iterable[Size]) -> Size:
    listed = list(conditions)
    return not any(isinstance(part, int) and not part for part in listed) and _joined("and", listed, True)


def any_of(conditions: Iterable[Size]) -> Size:
    listed = list(conditions)
    return any(isinstance(part, int) and part for part in listed) or _joined("or", listed, False)


def negation(condition: Size) -> Size:
    return _folded("not", condition)


def round_up(size: Size, multiple: int) -> Size:
    return product([_folded("ceil_div", size, multiple), multiple])


def row_major(shape: Sequence[Size], itemsize: Size) -> tuple[Size, ...]:
    """The strides of a dense array."""
    return tuple(product([*shape[axis + 1 :], itemsize]) for axis in range(len(shape)))
