"""The opening of a launcher: see that a call has its signature, and read the arguments that are not arrays."""

import functools
import math
from collections.abc import Collection, Mapping

from opspec.codegen.lowering.signature import Signature
from opspec.codegen.lowering.steps import Read, ReadScalar
from opspec.codegen.python.printer import Printer, Text, indented
from opspec.codegen.python.snippets import Services, Snippets
from opspec.spec.arguments import Flag, Seed
from opspec.spec.formats import FORMATS, find_format
from opspec.spec.symbols import Dim, DType

STRUCT_CODES = {"f64": "d", "f32": "f", "bool": "?"} | {
    f"{sign}{bits}": code.upper() if sign == "u" else code
    for sign in "iu"
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
_MISSES_BEFORE_FORGETTING = 32

Types = Mapping[str, Collection[type]]  # those that each array, or each item of a list, may have


def miss_if(*conditions: str) -> list[str]:
    real = [condition for condition in conditions if condition]
    return [f"if {' or '.join(real)}:", "    return MISS"] if real else []


class Arguments:
    """Inputs are called a0, a1, …, and the caller's outputs o0, o1, …."""

    def __init__(
        self, signature: Signature, printer: Printer, snippets: Snippets, services: Services, types: Types
    ) -> None:
        self.signature, self.op, self.printer = signature, signature.op, printer
        self.snippets, self.services, self.types = snippets, services, types
        self.variables = {name: f"a{index}" for index, name in enumerate(self.op.inputs)}
        self.parameters = ", ".join([*self.variables.values(), "out", "stream"])
        self.variables |= {name: f"o{index}" for index, name in enumerate(self.op.outputs)}
        self.packed: dict[str, tuple[str, str]] = {}  # a struct code and its values, for each scalar and seed
        self._facts: dict[tuple[str, str, int], str] = {}
        # What settled values are computed from: pairs of code that asks, and the pattern that unpacks its answer.
        self._counts: list[tuple[str, str]] = []
        self._layouts: list[tuple[str, str]] = []
        self._asked: list[str] = []  # the arrays that the library's quick test vouches for
        self._listing: list[str] = []
        self._vetting = miss_if(snippets.is_tracing)
        self.opening = [*miss_if(snippets.is_watching), *self._outputs()]
        for name in self.op.inputs:
            self.opening += self._setting(name)
        for name in signature.ranks:
            self._array(name)

    def _outputs(self) -> list[str]:
        if not self.op.outputs.keys() & self.signature.ranks.keys():
            return miss_if("out is not None")
        outputs = ", ".join(self.variables[name] for name in self.op.outputs)
        return [*miss_if("out is None"), f"[{outputs}] = out if type(out) is tuple or type(out) is list else (out,)"]

    def _setting(self, name: str) -> list[str]:
        kind, variable, choices = self.op.inputs[name], self.variables[name], self.signature.choices
        constant, services = self.printer.constant, self.services
        if isinstance(kind, Flag):
            convert = constant(functools.partial(services.flag, name))
            return miss_if(f"{variable} is not {choices[name]} and {convert}({variable}) is not {choices[name]}")
        if name in self.op.switches:
            return miss_if(f"{variable} is {'' if choices[name] else 'not '}None")
        if isinstance(kind, DType):
            format = FORMATS[str(choices[kind.name])]
            known = constant([format, format.name, self.snippets.native_dtype(format)])
            is_known = " or ".join(f"{variable} is {known}[{index}]" for index in range(3))
            return miss_if(f"not ({is_known} or {constant(find_format)}({variable}) is {known}[0])")
        if isinstance(kind, Dim):
            self._facts["integer", name, 0] = slot = self.printer.variable("s")
            self._counts.append((f"n{variable}", slot))
            convert = constant(functools.partial(services.integer, name))
            is_plain = f"type({variable}) is int and 0 <= {variable} < {2**63}"
            return [f"n{variable} = {variable} if {is_plain} else {convert}({variable})"]
        if isinstance(kind, Seed):
            self.packed[name] = ("QQ", f"*w{variable}")
            is_plain = f"type({variable}) is int and 0 <= {variable} < {2**64}"
            convert = constant(functools.partial(services.seed, name))
            words = f"({variable}, 0) if {is_plain} else {convert}({variable})"
            return [f"w{variable} = None if {variable} is None else {words}"]
        return []

    def _unfit(self, array: str, name: str) -> list[str]:
        snippets, format = self.snippets, self.signature.format(name)
        dtype, expected = snippets.dtype.format(array), self.printer.constant(snippets.native_dtype(format))
        return [
            f"type({array}) not in {self.printer.constant(frozenset(self.types[name]))}",
            f"{dtype} is not {expected} and {dtype} != {expected}",
            snippets.is_unfit.format(array),
            snippets.is_unfit_float.format(array) if format.kind == "float" else "",
            snippets.is_unwritable.format(array) if name in self.signature.written else "",
        ]

    def _array(self, name: str) -> None:
        variable, is_list = self.variables[name], name == self.signature.listed
        axes = range(is_list, self.signature.ranks[name])
        array = f"{variable}[0]" if is_list else variable
        for fact, question in {"shape": f"{array}.shape", "stride": self.snippets.strides.format(array)}.items():
            self._facts |= {(fact, name, axis): self.printer.variable("s") for axis in axes}
            self._layouts.append((question, f"[{', '.join(self._facts[fact, name, axis] for axis in axes)}]"))
        self._asked.append(f"*{variable}" if is_list else variable)
        if not is_list:
            self._vetting += miss_if(*self._unfit(array, name))
            return
        self._facts["shape", name, 0], self._item_strides = self.printer.variable("s"), self.printer.variable("s")
        self._counts.append((f"len({variable})", self._facts["shape", name, 0]))
        self._layouts[-1] = (
            f"tuple([{self.snippets.strides.format('item')} for item in {variable}])",
            self._item_strides,
        )
        self.opening += miss_if(f"type({variable}) is not list and type({variable}) is not tuple", f"not {variable}")
        unfit = miss_if(*self._unfit("item", name), f"item.shape != {array}.shape")
        self._vetting += [f"for item in {variable}:", *indented(unfit)]
        self._listing = [f"addresses = [{self.snippets.address.format('item')} for item in {variable}]"]
        if is_freed := self.snippets.is_freed.format(array="item", address="address"):
            self._listing += [f"for item, address in zip({variable}, addresses):", *indented(miss_if(is_freed))]

    def settling(self, answers: list[str]) -> list[str]:
        """The function that computes the settled values, and keeps them under the shapes and strides."""
        patterns = ", ".join(pattern for _, pattern in (*self._counts, *self._layouts))
        ending = [
            "if len(settled) >= 256:",
            "    settled.pop(next(iter(settled)), None)",
            f"settled[key] = answers = [{', '.join(answers)}]",
        ]
        return [
            "def settle(key):",
            *indented([f"[{patterns}] = key", *self.printer.settling, *ending, "return answers"]),
        ]

    def recalling(self, answers: list[str]) -> list[str]:
        """Vet the arrays, and get the settled values.

        Asking a tensor anything is slow. Where the library has a quick test that arrays are like earlier ones, the
        values for those are at hand, and are replaced once a run of calls has failed the test.
        """
        counts, layouts = ("".join(f"{code}, " for code, _ in pairs) for pairs in (self._counts, self._layouts))
        asking = [*self._vetting, f"key = ({counts}{layouts})", "answers = settled.get(key) or settle(key)"]
        asking += miss_if("answers is MISS")
        unpacking = f"[{', '.join(answers)}] = answers"
        if self.snippets.remember is None or not self._asked:
            return [*asking, unpacking, *self._listing]
        memory = self.printer.constant([(lambda *_: False, (), ()), _MISSES_BEFORE_FORGETTING])  # then the misses
        arrays, remember = ", ".join(self._asked), self.printer.constant(self.snippets.remember)
        asking += [f"{memory}[1] += 1", f"if {memory}[1] > {_MISSES_BEFORE_FORGETTING}:"]
        asking += [f"    {memory}[:] = ({remember}({arrays}), ({counts}), answers), 0"]
        is_like = f"counts == ({counts}) and " * bool(counts) + f"is_like({arrays})"
        recall = [f"is_like, counts, answers = {memory}[0]", f"if {is_like}:", f"    {memory}[1] = 0", "else:"]
        return [*recall, *indented(asking), unpacking, *self._listing]

    def read(self, step: Read, lines: list[str]) -> Text:
        if step.fact == "pointer" and step.item is None:
            array, address = self.variables[step.argument], self.printer.variable("p")
            lines.append(f"{address} = {self.snippets.address.format(array)}")
            lines += miss_if(self.snippets.is_freed.format(array=array, address=address))
            return Text(address, False)
        if step.item is None:
            text = Text(self._facts[step.fact, step.argument, step.axis], True)
        else:
            item = self.printer.code(step.item)
            listed = "addresses" if step.fact == "pointer" else self._item_strides
            text = Text(f"{listed}[{item}]" + f"[{step.axis - 1}]" * (step.fact == "stride"), False)
        if step.fact == "stride" and not self.snippets.strides_in_bytes:
            return text._replace(code=f"({text.code} * {self.signature.format(step.argument).size})")
        return text

    def read_scalar(self, step: ReadScalar) -> list[str]:
        """A plain number within the limits needs no converting, since rounding cannot take it past them."""
        constant, format, count = self.printer.constant, step.format, step.kind.count
        argument, value = self.variables[step.argument], self.printer.variable("n")
        convert = f"{constant(functools.partial(self.services.scalar, step))}({argument})"
        if format.name not in STRUCT_CODES or step.through:
            self.packed[step.slot] = (f"{(count or 1) * format.size}s", value)
            return [f"{value} = {convert}.tobytes()"]
        low, high = step.limits or (-math.inf, math.inf)
        is_float, bounds = format.kind == "float", (constant(max(low, format.min)), constant(min(high, format.max)))

        def is_plain(item: str) -> str:
            infinite = f" or {item} == {constant(math.inf)}" if is_float and high == math.inf else ""
            return (
                f"type({item}) is {'float' if is_float else 'int'} and ({bounds[0]} <= {item} <= {bounds[1]}{infinite})"
            )

        fits = is_plain(argument)
        if count is not None:
            items = " and ".join(is_plain(f"{argument}[{index}]") for index in range(count))
            fits = f"type({argument}) is tuple and len({argument}) == {count} and {items}"
        self.packed[step.slot] = (f"{count or 1}{STRUCT_CODES[format.name]}", f"*{value}" if count else value)
        return [f"{value} = {argument} if {fits} else {convert}.tolist()"]
