"""What a run of cases found."""

import dataclasses
import keyword
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opspec.codegen.lowering.choices import describe
from opspec.operation import Operation
from opspec.testing.cases import Case
from opspec.testing.trial import Finding, Outcome, Venue


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    specialisation: str
    case: Case
    reproduction: str

    @classmethod
    def of(cls, op: Operation, case: Case, venue: Venue, finding: Finding) -> "Failure":
        choices = describe({"variant": case.variant or "any", **case.choices})
        reproduction = (
            f"from opspec.testing import Case, replay\n{_import_line(op)}\n"
            f"case = {case!r}\n"
            f"replay({op.__name__}, case, backend={venue.backend!r}, arch={venue.arch!r})"
            f"  # case.arguments({op.__name__}) gives its arrays"
        )
        return cls(finding.kind, finding.message, f"{op.__name__}[{choices}] on {venue}", case, reproduction)

    def __str__(self) -> str:
        layouts = (f"{name} {layout}" for name, layout in self.case.layouts.items())
        call = ", ".join(filter(None, (describe(self.case.sizes), f"{self.case.data} data", *layouts)))
        return f"{self.specialisation} fails with {call}:\n{self.message}\n\nTo reproduce it:\n\n{self.reproduction}"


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
    _plans: set[str] = field(default_factory=set, repr=False)

    @property
    def unreached_variants(self) -> list[str]:
        return [name for name, count in self.variants.items() if not count]

    def count(self, outcome: Outcome) -> None:
        self.cases += 1
        self.uncompared += not outcome.compared
        self.error = max(self.error, outcome.error)
        if self.backend == "both":
            self.identical = (self.identical or 0) + outcome.identical
        if outcome.program is not None and outcome.launched:
            self.variants[outcome.program.plan.variant] = self.variants.get(outcome.program.plan.variant, 0) + 1
            self._plans.add(str(outcome.program.plan))
            self.specialisations = len(self._plans)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if not name.startswith("_")}
