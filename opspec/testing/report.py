"""What a run of cases found."""

import dataclasses
import keyword
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opspec.codegen.lowering.choices import describe
from opspec.operation import Operation
from opspec.testing.cases import Case
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.trial import Finding, Outcome

SHORT_RUN = "a short run: large sizes, extreme values and the bounds of register arrays were not tried"


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    specialisation: str
    case: Case
    reproduction: str

    @classmethod
    def of(cls, op: Operation, case: Case, fuzz_target: FuzzTarget, finding: Finding) -> "Failure":
        fuzz_target = FuzzTarget("sim", fuzz_target.arch) if case.simulated or case.far else fuzz_target
        choices = describe({"variant": case.variant or "any", **case.choices})
        reproduction = (
            f"from opspec.testing import Case, replay\n{_import_line(op)}\n"
            f"case = {case!r}\n"
            f"replay({op.__name__}, case, backend={fuzz_target.backend!r}, arch={fuzz_target.arch!r})"
            f"  # case.arguments({op.__name__}) gives its arrays"
        )
        name = case.specialized(op).__name__ if case.gradient else op.__name__
        return cls(finding.kind, finding.message, f"{name}[{choices}] on {fuzz_target}", case, reproduction)

    def __str__(self) -> str:
        layouts = (f"{name} {layout}" for name, layout in self.case.layouts.items())
        call = ", ".join(filter(None, (describe(self.case.sizes), f"{self.case.data} data", *layouts)))
        return f"{self.message}\n\n{self.specialisation} fails with {call}. To reproduce it:\n\n{self.reproduction}"


def _import_line(op: Operation) -> str:
    module = sys.modules.get(op.__module__)
    if getattr(getattr(module, op.__name__, None), "_declaration", None) is not op._declaration:
        return f"# {op.__name__} is the op, wherever you make it"
    if op.__module__.startswith("opspec.") or not getattr(module, "__file__", None):
        return f"from {op.__module__} import {op.__name__}"
    path = Path(op._declaration.reference.__code__.co_filename).resolve()
    parts = op.__module__.split(".") if "." in op.__module__ else [path.stem]
    root = path.parents[min(len(parts) - (path.stem != "__init__"), len(path.parents) - 1)]
    search = "" if root == Path.cwd() else f"import sys; sys.path.append({str(root)!r})\n"
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return f"{search}from {'.'.join(parts)} import {op.__name__}"
    return f"{search}import runpy; {op.__name__} = runpy.run_path({str(path)!r})[{op.__name__!r}]"


@dataclass
class Report:
    """variants: the cases that launched each. error: the largest share of its bound that any element used.

    identical: the cases in which both backends gave the same bits. unreached: template lines, by file.
    uncompared: the empty cases that the reference refused, which were checked only for faults.
    unchecked: what makes the verdict incomplete. unsimulated: whether that is a kernel which the simulator cannot run.
    short: whether the planned cases were left out, so that the verdict covers small sizes and usual values only.
    """

    op: str
    backend: str
    arch: str
    seed: int
    variants: dict[str, int]
    cases: int = 0
    uncompared: int = 0
    specialisations: int = 0
    seconds: float = 0.0
    error: float = 0.0
    identical: int | None = None
    unreached: dict[str, list[int]] | None = None
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    unsimulated: bool = False
    short: bool = False
    _plans: set[str] = field(default_factory=set, repr=False)
    _said: set[object] = field(default_factory=set, repr=False)
    _widths: Counter[tuple[str, bool]] = field(default_factory=Counter, repr=False)

    @property
    def verdict(self) -> str:
        return "fail" if self.failure else "incomplete" if self.unchecked else "ok"

    def passes(self, strict: bool = False) -> bool:
        return not (self.failure or self.unsimulated or (strict and (self.notes or self.unchecked)))

    @property
    def remarks(self) -> list[str]:
        return [*(f"not checked: {text}" for text in self.unchecked), *(f"note: {text}" for text in self.notes)]

    @property
    def unreached_variants(self) -> list[str]:
        return [name for name, count in self.variants.items() if not count]

    def note(self, key: object, text: str) -> None:
        """Only the first with each key is kept."""
        self._say(self.notes, key, text)

    def leave_unchecked(self, key: object, text: str) -> None:
        self._say(self.unchecked, key, text)

    def _say(self, texts: list[str], key: object, text: str) -> None:
        if key not in self._said:
            self._said.add(key)
            texts.append(text)

    def count(self, case: Case, outcome: Outcome, prefix: str = "") -> None:
        """`prefix` goes before the variant's name."""
        self.cases += 1
        self.uncompared += not outcome.compared
        self.error = max(self.error, outcome.error)
        self._widths.update(outcome.too_wide.items())
        for key, text in outcome.notes.items():
            self.note(key, text)
        for name in (name for name, too_wide in outcome.too_wide.items() if too_wide and case.data == "skewed"):
            self.note(
                ("wide", name), f"with {describe(case.sizes)}, the bound of {name} is too wide to test its values"
            )
        if outcome.lacking and not case.far:
            self.unsimulated = True
            self.leave_unchecked(outcome.lacking, outcome.lacking)
        if not outcome.has_reference:
            self.leave_unchecked("reference", "the values, since the op has no reference; only faults were looked for")
        if self.backend == "both" and not case.far:
            self.identical = (self.identical or 0) + outcome.identical
        if outcome.program is not None and outcome.launched:
            name = prefix + outcome.program.plan.variant
            self.variants[name] = self.variants.get(name, 0) + 1
            self._plans.add(str(outcome.program.plan))
            self.specialisations = len(self._plans)

    def close(self) -> None:
        """Say what only all of the cases together show."""
        for name in dict.fromkeys(name for name, _ in self._widths):
            wide, cases = self._widths[name, True], self._widths[name, True] + self._widths[name, False]
            text = f"the bound of {name} is too wide to test its values in {wide} of {cases} cases"
            if wide > 0.9 * cases:
                self.leave_unchecked(name, text)
            elif wide > cases / 2:
                self.note(name, text)

    def to_json(self) -> dict[str, Any]:
        public = (field.name for field in dataclasses.fields(self) if not field.name.startswith("_"))
        failure = self.failure and dataclasses.asdict(self.failure)
        return {name: getattr(self, name) for name in public} | {"failure": failure, "verdict": self.verdict}
