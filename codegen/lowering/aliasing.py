"""The rules for memory: every array has some, and one that is written has it to itself."""

from collections.abc import Iterator

from opspec.codegen.lowering.arithmetic import all_of, any_of, negation, total
from opspec.codegen.lowering.layouts import ITEM, Layouts, elements_are_distinct, is_empty
from opspec.codegen.lowering.signature import label
from opspec.codegen.lowering.steps import Layout, Let, Message, Require, RequireApart, Slots, Step
from opspec.spec.expr import Size, Symbol, maximum, minimum


def reach(layout: Layout) -> tuple[Size, Size]:
    """The offsets of the lowest byte of an array that is not empty, and of the one past its highest."""
    reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return total(minimum(r, 0) for r in reaches), total([*(maximum(r, 0) for r in reaches), layout.format.size])


def _span(name: str, layout: Layout) -> list[Step]:
    below, above = reach(layout)
    return [Let(f"{name}.low", total([layout.address, below])), Let(f"{name}.high", total([layout.address, above]))]


def _spans_meet(first: str, second: str) -> Size:
    meet = [Symbol(f"{a}.low") < Symbol(f"{b}.high") for a, b in ((first, second), (second, first))]
    return all_of([*meet, negation(any_of([is_empty(first), is_empty(second)]))])


def lower_aliasing(layouts: Layouts) -> Iterator[Step]:
    signature = layouts.signature

    def message(text: str, *names: str) -> Message:
        def labelled(name: str, slots: Slots) -> str:
            return f"{name}[{slots[ITEM.name]}]" if name == signature.listed else label(signature.op, name)

        return lambda slots: text.format(*(labelled(name, slots) for name in names))

    done: list[str] = []
    for name in dict.fromkeys([*signature.written, *signature.ranks]):
        layout = layouts.given(name)
        has_memory = any_of([layout.address != 0, is_empty(name)])
        steps: list[Step] = [Require(has_memory, "BAD_POINTER", message("{} has no memory: its address is 0.", name))]
        if name in signature.written:
            is_distinct = any_of(
                [is_empty(name), elements_are_distinct(layout.shape, layout.strides, layout.format.size)]
            )
            text = "{} is written, but its elements share memory, as in a broadcast. Pass a copy."
            steps.append(Require(is_distinct, "BAD_POINTER", message(text, name)))
        steps += _span(name, layout) if signature.written else []
        for other in done:
            text = "{} is written, but overlaps {}. Give it memory of its own."
            steps.append(
                RequireApart(_spans_meet(other, name), layouts.given(other), layout, message(text, other, name))
            )
        yield from layouts.for_each(name, steps)
        done += [name] if name in signature.written else []


def lower_lent_workspace(layouts: Layouts, workspace: Layout) -> Iterator[Step]:
    """A caller who supplies the workspace, as C's does, must keep it apart from the arrays."""
    yield Let(is_empty("call.workspace").name, workspace.shape[0] == 0)
    yield from _span("call.workspace", workspace)
    for name in layouts.signature.ranks:
        layout = layouts.given(name)
        apart = RequireApart(_spans_meet("call.workspace", name), workspace, layout, lambda _: "the scratch overlaps.")
        yield from layouts.for_each(name, [*_span(name, layout), apart])
