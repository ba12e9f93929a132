"""PTX text to `syntax.Program`. Names are resolved here, so nothing later knows about scopes."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from opspec.runtime.sim.ptx.syntax import (
    DTYPES,
    RAW,
    Address,
    Function,
    Immediate,
    Instruction,
    Label,
    Location,
    Operand,
    Program,
    Register,
    Symbol,
    Variable,
    Vector,
)
from opspec.runtime.sim.reports import NotSimulated

_WAIVER = re.compile(r"^// opspec: ignore\[(.*?)\] at (.*):(\d+)$", re.M)  # the compiler appends these
_NOISE = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/|\.section\s[^{]*\{[^}]*\}', re.S)
_STATEMENT = re.compile(
    r"""\s*(?:
        \.loc\s(?P<loc>[^\n]*)
      | \.target\s+(?P<target>\w+)[^\n]*
      | (?P<ignored>\.(?:version|address_size|file)\s[^\n]*)
      | (?P<brace>[{}])
      | (?P<label>[\w$%]+)\s*:
      | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*[{;])
      | (?P<directive>\.[^;]*);
      | (?:@(?P<guard>!?\s*[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);
      | (?P<empty>;|\Z)
      | (?P<unknown>[^\n]+)
    )""",
    re.X,
)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.S)
_LOC = re.compile(r"\s*(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")
_OPERAND = re.compile(r"\{[^}]*\}(?:\s*\|[^,]*)?|\[[^\]]*\]|\([^)]*\)(?=\s*(?:,|$))|[^,\s][^,]*")
_QUALIFIERS = re.compile(r"(?:\s*\.(?:align\s+\d+|attribute\([^)]*\)|\w+))+")
_NAME = re.compile(r"(?:generic\()?([A-Za-z_$%][\w$.]*)\)?\s*([+-].*)?", re.S)
_NUMBERED = re.compile(r"(.*?)(\d+)")
_SPACES = ("reg", "param", "local", "shared", "const", "global")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


def parse(ptx: str) -> Program:
    text = _NOISE.sub(lambda match: match[1] or "", ptx.rstrip("\0"))
    parser = _Parser({number: name.lstrip("/") for number, name in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)})
    for match in _STATEMENT.finditer(text):
        try:
            parser.read(match)
        except (ValueError, LookupError, SyntaxError) as error:
            statement = " ".join(match[0].split())[:200]
            raise NotSimulated(f"{parser.location}: the simulator cannot read the PTX `{statement}`") from error
    for kinds, file, line in _WAIVER.findall(ptx):
        parser.program.waivers[file.lstrip("/"), int(line)] = frozenset(kinds.split(","))
    return parser.program


def _evaluate(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError("not a constant")


def _number(text: str) -> Any:
    try:
        return int(text, 0)
    except ValueError:
        text = re.sub(r"\b0(?=\d+\b)(?<!\.0)", "0o", re.sub(r"(?<=\w)U\b", "", text.strip()))
        return _evaluate(ast.parse(text, mode="eval").body)


class _Scope:
    def __init__(self, outer: _Scope | None) -> None:
        self.outer = outer
        self.operands: dict[str, Operand] = {}  # by their text: declared names, and whatever was parsed before
        self.families: dict[str, tuple[str, int]] = {}  # `%r<9>` as prefix -> type and count
        self.labels: dict[str, Label] = {}

    def label(self, name: str) -> Label:
        return self.labels[name] if name in self.labels or not self.outer else self.outer.label(name)


class _Parser:
    def __init__(self, files: dict[str, str]) -> None:
        self.program = Program()
        self.files = files
        self.scope = self.top = _Scope(None)
        for number in (
            0,
            1,
        ):  # the driver's own part of shared memory, where cooperative groups keep large tiles' state
            name = f"%reserved_smem_offset_{number}"
            self.top.operands[name] = Symbol(Variable(name, "shared", 1024, 16, "b8"))
        self.function = Function("", False, [], [], {})
        self.location = Location("PTX", 1)
        self.merged = False
        self.locations: dict[tuple[str, ...], Location] = {}
        self.label = Label()
        self.branches: list[tuple[Instruction, _Scope, str]] = []
        self.tables: list[tuple[Label, _Scope, list[str]]] = []

    def read(self, match: re.Match[str]) -> None:
        kind = match.lastgroup
        if kind == "operands":
            self._instruction(match["opcode"], match["operands"], match["guard"])
        elif kind == "loc":
            self._loc(match["loc"])
        elif kind == "label":
            self.label = self.scope.labels[match["label"]] = Label(len(self.function.body))
        elif kind == "brace":
            self.scope = _Scope(self.scope) if match["brace"] == "{" else self.scope.outer or self.top
            if self.scope is self.top:
                self._finish_function()
        elif kind == "directive":
            self._directive(match["directive"])
        elif kind == "header" and match["header"].endswith("{"):
            self._start_function(match["header"])
        elif kind == "target":
            self.program.target = match["target"]
        elif kind == "unknown":
            raise ValueError("not a statement")

    def _loc(self, text: str) -> None:
        fields = _match(_LOC, text).groups()
        caller = None
        if fields[3]:
            caller = self.locations.get(fields[3:]) or Location(self.files[fields[3]], int(fields[4]))
        location = self.locations[fields[:3]] = Location(self.files[fields[0]], int(fields[1]), caller)
        self.merged = not location.line
        if location.line:
            self.location = location

    def _start_function(self, header: str) -> None:
        kind, results, name, params, rest = _match(
            _HEADER, header[header.index(".entry" if ".entry" in header else ".func") :]
        ).groups()
        directives = {
            word: tuple(map(int, re.findall(r"\d+", values))) for word, values in re.findall(r"\.(\w+)([\d\s,]*)", rest)
        }
        self.scope = _Scope(self.top)
        self.function = self.program.functions[name] = Function(name, kind == "entry", [], [], directives)
        for declared, text in ((self.function.results, results), (self.function.params, params)):
            for item in _OPERAND.findall(text or ""):
                declared += self._declare(item)

    def _finish_function(self) -> None:
        self.function.body.append(Instruction("ret", (), None, self.location, merged=True))
        for label, scope, names in self.tables:
            label.table = tuple(scope.label(name.strip()) for name in names)
        for instruction, scope, name in self.branches:
            instruction.label = scope.label(name.strip())
        self.tables, self.branches = [], []

    def _directive(self, text: str) -> None:
        if text.startswith(".branchtargets"):
            self.tables.append((self.label, self.scope, text.removeprefix(".branchtargets").split(",")))
        elif not text.startswith((".pragma", ".callprototype", ".calltargets")):
            self.program.variables += [item for item in self._declare(text) if item.space in ("global", "const")]

    def _declare(self, text: str) -> list[Variable]:
        qualifiers = _match(_QUALIFIERS, text)[0]
        words = re.findall(r"\.(\w+)", qualifiers)
        space, type_name = [w for w in words if w in _SPACES][0], [w for w in words if w in DTYPES][0]  # noqa: RUF015
        names, _, initial = text[len(qualifiers) :].partition("=")
        itemsize = DTYPES[type_name].itemsize * (4 if "v4" in words else 2 if "v2" in words else 1)
        variables = []
        for declarator in names.split(","):
            name, count = _match(r"\s*([\w$%]+)\s*(?:<(\d+)>)?", declarator).groups()
            if space != "reg":
                items = tuple(self._operand(item) for item in _OPERAND.findall(re.sub("[{}]", "", initial)))
                extents = [int(extent or len(items)) for extent in re.findall(r"\[(\d*)\]", declarator)]
                align = re.search(r"\.align\s+(\d+)", qualifiers)
                size, alignment = itemsize * math.prod(extents), int(align[1]) if align else itemsize
                variables.append(Variable(name, space, size, alignment, type_name, items, "extern" in words))
                self.scope.operands[name] = Symbol(variables[-1])
            elif count:
                self.scope.families[name] = type_name, int(count)
            else:
                self.scope.operands[name] = self._register(type_name)
        return variables

    def _register(self, type_name: str) -> Register:
        dtype = DTYPES[type_name]
        self.function.registers.append(dtype if type_name == "pred" else RAW[dtype.itemsize])
        return Register(len(self.function.registers) - 1, self.function.registers[-1])

    def _instruction(self, opcode: str, text: str, guard: str | None) -> None:
        texts = _OPERAND.findall(text)
        label = texts.pop() if opcode.startswith(("bra", "brx")) else None
        predicate = self._operand(guard) if guard else None
        if predicate is not None and not isinstance(predicate, Register):
            raise ValueError("the guard is not a register")
        instruction = Instruction(opcode, tuple(map(self._operand, texts)), predicate, self.location, self.merged)
        if label:
            self.branches.append((instruction, self.scope, label))
        self.function.body.append(instruction)

    def _operand(self, text: str) -> Operand:
        found = self.scope.operands.get(text)
        if found is None:
            found = self.scope.operands[text] = self._parse_operand(text.strip())
        if type(found) is Symbol and isinstance(found.target, Variable) and found.target.space == "shared":
            self.function.shared.append(found.target)
        return found

    def _parse_operand(self, text: str) -> Operand:
        if name := _NAME.fullmatch(text):
            found = self._lookup(name[1])
            if name[2] and isinstance(found, Symbol):
                return Symbol(found.target, _number(name[2]))
            return Address(found, _number(name[2])) if name[2] else found
        if text[0] == "[":
            first, _, rest = text[1:-1].partition(",")
            base = self._operand(first)
            coordinates = tuple(map(self._operand, _OPERAND.findall(re.sub("[{}]", "", rest))))
            if isinstance(base, Symbol):
                return Address(Symbol(base.target), base.offset, coordinates)
            return (
                base._replace(coordinates=coordinates) if isinstance(base, Address) else Address(base, 0, coordinates)
            )
        if text[0] == "!" and isinstance(register := self._operand(text[1:]), Register):
            return register._replace(negated=True)
        if text[:2] in ("0f", "0F", "0d", "0D"):
            return Immediate(int(text[2:], 16), 32 if text[1] in "fF" else 64)
        if re.match(r"\(*\s*[-+~\d]", text):
            return Immediate(_number(text))
        if "|" in text:
            return Vector(tuple(map(self._operand, text.split("|"))))
        if text[0] in "{(":
            return Vector(tuple(map(self._operand, _OPERAND.findall(text[1:-1]))))
        raise ValueError("not an operand")

    def _lookup(self, name: str) -> Operand:
        numbered = _NUMBERED.fullmatch(name)
        scope: _Scope | None = self.scope
        while scope:
            if name in scope.operands:
                return scope.operands[name]
            if numbered and numbered[1] in scope.families and int(numbered[2]) < scope.families[numbered[1]][1]:
                scope.operands[name] = self._register(scope.families[numbered[1]][0])
                return scope.operands[name]
            scope = scope.outer
        return Immediate(32) if name == "WARP_SZ" else Symbol(name)


def _match(pattern: str | re.Pattern[str], text: str) -> re.Match[str]:
    if match := re.match(pattern, text):
        return match
    raise ValueError(f"{text!r} does not match {pattern}")
