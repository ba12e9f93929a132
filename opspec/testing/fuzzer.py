"""The fuzzer's functions for tests."""

from opspec.errors import ArgumentError
from opspec.operation import Operation
from opspec.testing.cases import Case
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.report import Failure, Report
from opspec.testing.search import Options, search
from opspec.testing.trial import run_case


def fuzz(
    op: Operation,
    *,
    examples: int | None = None,
    seed: int = 0,
    seconds: float | None = None,
    backend: str | None = None,
    arch: str | None = None,
    coverage: bool = False,
    strict: bool = False,
) -> Report:
    """Compare the op's kernels with its reference on drawn cases; raise AssertionError with a shrunk one if any fails.

    examples: how many cases to draw, shared among the variants. The default is 100, or 32 for each variant if that is
        more; with `seconds` it is as many as fit. With fewer than 32, the planned cases are left out.
    backend: "sim", "gpu", or "both" to compare the two as well. By default, where host arrays run.
    coverage: list the template lines that no case ran, in the report's `unreached`.
    strict: also raise if the report has a note, or its verdict is "incomplete".
    """
    __tracebackhide__ = True
    if not isinstance(op, Operation):
        raise ArgumentError(f"fuzz takes an op declared with @op, not {op!r}.")
    report = search(op, Options(FuzzTarget.of(backend, arch), examples, seed, seconds, coverage=coverage))
    if not report.passes(strict):
        raise AssertionError(str(report.failure or "\n".join([f"{report.op}: {report.verdict}", *report.remarks])))
    return report


def replay(op: Operation, case: Case, *, backend: str | None = None, arch: str | None = None) -> None:
    """Run one case again, and raise AssertionError if it fails."""
    __tracebackhide__ = True
    fuzz_target = FuzzTarget.of(backend, arch)
    outcome = run_case(op, case, fuzz_target)
    if outcome.finding or outcome.lacking:
        raise AssertionError(
            str(Failure.of(op, case, fuzz_target, outcome.finding)) if outcome.finding else outcome.lacking
        )
