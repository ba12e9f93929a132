"""The rules for strides and addresses: which arrays need a dense copy, and what kernels are told about each."""

from collections.abc import Iterator, Sequence

from opspec.codegen.lowering.arithmetic import all_of, any_of, bit_or, negation, product, round_up, row_major, total
from opspec.codegen.lowering.shapes import Shapes, values_of
from opspec.codegen.lowering.signature import label
from opspec.codegen.lowering.steps import Layout, Let, Message, Read, Repeat, Require, Slots, Step
from opspec.spec.arguments import TensorList
from opspec.spec.expr import Size, Symbol, evaluate, maximum, show, substitute, symbols, where
from opspec.spec.symbols import Maybe

ALIGNMENT = 256  # of all fresh memory
ITEM = Symbol("list.item")  # the index in a loop over a list


def copied(name: str) -> Symbol:
    """The slot that says whether kernels get a copy in place of the caller's array."""
    return Symbol(f"{name}.copied")


def is_empty(name: str) -> Symbol:
    return Symbol(f"{name}.empty")


def elements_are_distinct(shape: Sequence[Size], strides: Sequence[Size], itemsize: int) -> Size:
    """Each axis steps over all that the axes with shorter strides cover."""
    axes = [(size, maximum(stride, -stride)) for size, stride in zip(shape, strides, strict=True)]

    def covered(index: int, limit: Size) -> Size:
        others = axes[:index] + axes[index + 1 :]
        return total([itemsize, *(where(stride <= limit, (size - 1) * stride, 0) for size, stride in others)])

    return all_of(any_of([size <= 1, stride >= covered(index, stride)]) for index, (size, stride) in enumerate(axes))


class Layouts:
    """The steps set `x_stride0` and `x.address`, which a plan's expressions use. Fresh memory counts as aligned."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.signature, self.op = shapes, shapes.signature, shapes.op
        self.steps: list[Step] = list(self._lower())

    @property
    def branches(self) -> list[str]:
        """The slots that say which way a call goes. With their values known, little is left to ask of an address."""
        passed = self.signature.ranks
        fitting = [f"{name}.fits" for name in passed if name != self.signature.listed]
        return [
            *(is_empty(name).name for name in self.shapes.shapes),
            *fitting,
            *(copied(name).name for name in passed),
        ]

    def given(self, name: str) -> Layout:
        """The caller's array; for a list, the item that `reading` has read."""
        shape, first = self.shapes.shapes[name], int(name == self.signature.listed)
        strides = tuple(Symbol(f"{name}.step{axis}") for axis in range(first, len(shape)))
        return Layout(Symbol(f"{name}.pointer"), shape[first:], strides, self.signature.format(name))

    def reading(self, name: str) -> list[Step]:
        item = ITEM if name == self.signature.listed else None
        axes = range(item is not None, len(self.shapes.shapes[name]))
        return [
            Read(f"{name}.pointer", "pointer", name, item=item),
            *(Read(f"{name}.step{axis}", "stride", name, axis, item) for axis in axes),
        ]

    def for_each(self, name: str, steps: Sequence[Step], when: Size = True) -> Sequence[Step]:
        """Take these steps for the caller's array, or for each item of its list."""
        if name != self.signature.listed:
            return steps
        return [Repeat(ITEM.name, where(when, self.shapes.shapes[name][0], 0), (*self.reading(name), *steps))]

    def fresh(self, name: str, address: Size = 0) -> Layout:
        """An output that we allocate, or a copy. Each item of a copied list or stack is aligned."""
        shape, format = self.shapes.shapes[name], self.signature.format(name)
        strides = row_major(shape, format.size)
        if name in self.shapes.strides:
            strides = tuple(stride * format.size for stride in self.shapes.strides[name])
        elif name == self.op.list_input:
            strides = (round_up(strides[0], ALIGNMENT), *strides[1:])
        return Layout(address, shape, strides, format)

    def why_copied(self, name: str) -> Message:
        def message(slots: Slots) -> str:
            tensor, format, called = self.signature.arrays[name], self.signature.format(name), label(self.op, name)
            if not slots[f"{name}.fits"]:
                wanted = "a dense last axis" if tensor.strided else "dense, row-major elements"
                if name in self.shapes.strides:
                    wanted = f"the strides {values_of(self.shapes.strides[name], slots)}"
                if name == self.signature.listed:
                    return f"{called} is copied: the kernel needs {wanted}, which some of its arrays lack"
                strides = tuple(stride // format.size for stride in values_of(self.given(name).strides, slots))
                return f"{called} is copied: it has the strides {strides}, and the kernel needs {wanted}"
            unmet = [show(c) for c, as_given in self._alignments(name) if not evaluate(as_given, slots)]
            need = f"the op requires {unmet[0]}" if unmet else f"its elements need a multiple of {format.size} bytes"
            return f"{called} is copied: it is misaligned, and {need}"

        return message

    def _lower(self) -> Iterator[Step]:
        passed = self.signature.ranks
        for name, shape in self.shapes.shapes.items():
            yield Let(is_empty(name).name, any_of(size == 0 for size in shape))
        for name in passed:
            yield from self._inspect(name)
        for name in passed:
            is_usable = all_of([Symbol(f"{name}.fits"), Symbol(f"{name}.bits") % self.signature.format(name).size == 0])
            is_aligned = all_of(condition for _, condition in self._alignments(name))
            yield Let(copied(name).name, negation(all_of([any_of([is_empty(name), is_usable]), is_aligned])))
        for name, tensor in self.signature.arrays.items():
            strides = self._strides(name, copied(name)) if name in passed else [0] * len(tensor.shape)
            yield from (Let(f"{name}_stride{axis}", strides[axis]) for axis in tensor.strides)
            yield Let(f"{name}.address", self._low_bits(name, copied(name)) if name in passed else 0)
        for condition, reason in self.op.requires_aligned:
            even = f"{reason.rstrip('.') or 'even a dense copy is misaligned'}"
            yield Require(
                substitute(condition, self.signature.facts), "BAD_POINTER", self.shapes.needs(condition, even)
            )
        yield from map(self._declared_strides, self.shapes.strides)

    def _inspect(self, name: str) -> Iterator[Step]:
        """Find whether the strides are ones that the kernel takes, and join the bits of the addresses."""
        given, fits, bits = self.given(name), Symbol(f"{name}.fits"), Symbol(f"{name}.bits")
        itemsize = given.format.size
        if (tensor := self.signature.arrays[name]).strided:
            lacks_last = len(given.shape) < len(tensor.shape) and isinstance(tensor.shape[-1], Maybe)
            outer = len(given.shape) - (not lacks_last)
            rules = [(stride >= 0) & (stride % itemsize == 0) for stride in given.strides[:outer]]
            rules += [stride == itemsize for stride in given.strides[outer:]]
        else:
            wanted = self.fresh(name).strides if name in self.shapes.strides else row_major(given.shape, itemsize)
            rules = [stride == expected for stride, expected in zip(given.strides, wanted, strict=True)]
        holds = all_of(any_of([size <= 1, rule]) for size, rule in zip(given.shape, rules, strict=True))
        if name == self.signature.listed:
            yield from (Let(fits.name, True), Let(bits.name, 0))
            joining = [Let(fits.name, all_of([fits, holds])), Let(bits.name, bit_or([bits, given.address]))]
            yield from self.for_each(name, joining)
        else:
            yield from (*self.reading(name), Let(fits.name, holds), Let(bits.name, given.address))

    def _alignments(self, name: str) -> Iterator[tuple[Size, Size]]:
        """Each required condition that is about this array's address, and the same for the arrays as they came."""
        for condition, _ in self.op.requires_aligned:
            arrays = [s.name.removesuffix(".address") for s in symbols(condition) if s.name.endswith(".address")]
            if name in arrays:
                bits = {f"{a}.address": self._low_bits(a, False) if a in self.signature.ranks else 0 for a in arrays}
                yield condition, substitute(condition, {**self.signature.facts, **bits})

    def _strides(self, name: str, is_copy: Size) -> list[Size]:
        """In elements, for each declared axis: 0 for one that is never stepped along."""
        tensor, given = self.signature.arrays[name], self.given(name)
        if not tensor.strides:
            return []
        found = [
            where(all_of([size > 1, negation(is_empty(name))]), where(is_copy, dense, stride // given.format.size), 0)
            for size, stride, dense in zip(given.shape, given.strides, row_major(given.shape, 1), strict=True)
        ]
        if len(found) < len(tensor.shape):
            found.insert(next(index for index, axis in enumerate(tensor.shape) if isinstance(axis, Maybe)), 0)
        return found

    def _low_bits(self, name: str, is_copy: Size) -> Size:
        """The low bits that an array's address and the strides that the kernel gets have between them."""
        shape, itemsize = self.shapes.shapes[name], self.signature.format(name).size
        strides = [product([bit_or(self._strides(name, is_copy)[:-1]), itemsize])]
        if isinstance(self.signature.arrays[name], TensorList) and not self.signature.is_list:
            strides = [where(all_of([shape[0] > 1, negation(is_copy)]), product([*shape[1:], itemsize]), 0)]
        return bit_or([where(is_copy, 0, Symbol(f"{name}.bits")), *strides]) % ALIGNMENT

    def _declared_strides(self, name: str) -> Require:
        shape, strides = self.shapes.shapes[name], self.shapes.strides[name]
        is_sound = all_of([*(stride >= 0 for stride in strides), elements_are_distinct(shape, strides, 1)])
        return Require(
            any_of([is_empty(name), is_sound]),
            "BAD_SIZE",
            lambda slots: (
                f"the strides that are declared for {name}, {values_of(strides, slots)}, are negative or make "
                f"elements share memory at the shape {values_of(shape, slots)}."
            ),
        )
