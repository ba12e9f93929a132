"""Run one case, and judge what it wrote."""

import contextlib
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from opspec.codegen.lowering.choices import describe
from opspec.errors import ArgumentError, CompileError, DeviceError, KernelFault, SpecError
from opspec.operation import Operation
from opspec.runtime.call.checks import Call
from opspec.runtime.oracle import Judgement, Oracle
from opspec.runtime.store.compiled import CompiledPlan
from opspec.spec import compare
from opspec.spec.accuracy import Exact, Predicate
from opspec.spec.declaration import Declaration
from opspec.testing.cases import Case
from opspec.testing.derivatives import Derivatives
from opspec.testing.execution import Execution, checked_call
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.subjects import saving_op
from opspec.testing.values import EXTREME_KINDS


@dataclass(frozen=True)
class Finding:
    """kind: mismatch, gradient, disagreement (between backends), fault, refusal, compile, device or reference."""

    kind: str
    message: str


@dataclass
class Outcome:
    """notes: by a key that is the same in other cases. lacking: what the simulator could not run."""

    finding: Finding | None = None
    program: CompiledPlan | None = None
    launched: bool = False
    compared: bool = True
    has_reference: bool = True
    error: float = 0.0  # the largest share of its bound that an element used
    identical: bool = True  # whether the backends gave the same bits
    lines: set[tuple[str, int]] = field(default_factory=set)
    notes: dict[object, str] = field(default_factory=dict)
    too_wide: dict[str, bool] = field(default_factory=dict)
    lacking: str | None = None
    seconds: float = 0.0  # of this thread's processor time, compiling aside


class _Found(Exception):
    """Its argument is a Finding."""


_KINDS = {KernelFault: "fault", ArgumentError: "refusal", CompileError: "compile", DeviceError: "device"}
_NOTED = {"nonfinite": "NaN or infinity is handled", "small": "very small values are handled"}  # and do not fail
_EMPTY_ADVICE = "\nNo block ran: the grid is empty at these sizes. Should it be rounded up, with ceil_div?"
_LARGE_ADVICE = "\nIf the op is not meant for such magnitudes, state the input's range or `scales` in its Values."


def run_case(op: Operation, case: Case, fuzz_target: FuzzTarget) -> Outcome:
    from opspec.runtime import sim

    outcome, fuzz_target = Outcome(), FuzzTarget("sim", fuzz_target.arch) if case.simulated else fuzz_target
    try:
        _Trial(op, case, fuzz_target, outcome).run()
    except _Found as found:
        outcome.finding = found.args[0]
    except sim.NotSimulated as error:
        outcome.lacking, outcome.launched = str(error).splitlines()[0], False
        if fuzz_target.backend == "both" and not (case.far or case.rolled):
            outcome.finding = run_case(op, case, FuzzTarget("gpu", fuzz_target.arch)).finding
    except (KernelFault, ArgumentError, CompileError, DeviceError) as error:
        kind = next(kind for cls, kind in _KINDS.items() if isinstance(error, cls))
        if case.data == "nonfinite" and getattr(error, "kind", "") == "trap":
            outcome.notes["stops"] = f"NaN or infinity in the inputs stops the kernel: {str(error).splitlines()[0]}"
        else:
            message = f"{type(error).__name__}: {error}" if kind != "fault" else str(error)
            outcome.finding = Finding(
                kind, f"{message}\n  The call has {describe(case.sizes)}." if case.far and kind == "fault" else message
            )
    return outcome


def _explain(op: Declaration, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SpecError):  # ours, which says what is wrong with the reference
        return str(error)
    last = ([frame for frame in frames if frame.filename == op.reference.__code__.co_filename] or frames)[-1]
    advice = (
        "If the op does not take such a call, say so in its declaration: with a Dim's limits, `requires` or `values`."
    )
    if op.arrays != "torch" and "torch" in sys.modules and "numpy.ndarray" in str(error):
        advice = 'It is given NumPy arrays. For torch\'s tensors, declare the op with arrays="torch".'
    return f"{last.filename}:{last.lineno}: the reference raised {type(error).__name__}: {error}\n{advice}"


class _Trial:
    def __init__(self, op: Operation, case: Case, fuzz_target: FuzzTarget, outcome: Outcome) -> None:
        self.op, self.case, self.fuzz_target, self.outcome = op, case, fuzz_target, outcome
        self.execution = Execution(case.specialized(op), case, fuzz_target, lines=outcome.lines)
        self.tested = self.execution.op._declaration  # the op, or its backward
        self._unspent: list[Call] = []

    def run(self) -> None:
        case, outcome, execution = self.case, self.outcome, self.execution
        if case.far:
            return execution.run_far(checked_call(self.tested, case.arguments(self.op)))
        if case.rolled:
            return execution.run_rolled(self.call())
        self._unspent.append(call := self.call())
        execution.prepare(call)
        outcome.program, outcome.launched, started = execution.program, execution.blocks > 0, time.thread_time()
        judge = self.judge(call)
        first: dict[str, compare.Results] = {}
        try:
            for where, results in execution.runs(self.call):
                first.setdefault(where, results)
                self.hear(judge, results, "On the GPU, " if len(first) > 1 else "")
        finally:
            outcome.notes |= {(note.kind, note.file, note.line): str(note) for note in execution.notes}
        if len(first) > 1:
            self.check_agreement(judge, first["sim"], first["gpu"])
        outcome.seconds = time.thread_time() - started

    def call(self) -> Call:
        """With fresh arrays."""
        if self._unspent:
            return self._unspent.pop()
        arguments = self.case.arguments(self.op)
        return checked_call(self.tested, arguments | self.forward_results if self.case.gradient else arguments)

    @cached_property
    def forward_results(self) -> dict[str, np.ndarray]:
        """What the forward's kernels write for the backward. A pin or the seed picks the variant, if it fits."""
        op = saving_op(self.op)
        if not op._declaration.outputs.keys() & self.tested.inputs.keys():
            return {}
        call = self.forward_call(op._declaration, poisoned=True)
        variants = op._declaration.variants
        variant = self.op._pins.get("variant") or variants[self.case.seed % len(variants)].name
        execution = Execution(saving_op(self.op, str(variant)), self.case, self.fuzz_target, notes=self.execution.notes)
        try:
            execution.prepare(call)
        except ArgumentError:
            execution.op = op
            execution.prepare(call)
        try:
            _, results = next(execution.runs(lambda: call))
        except KernelFault as fault:
            fault.args = (f"{fault}\n  while {self.op.__name__} saves arrays for its backward",)
            raise
        with self.references():
            oracle = Oracle(self.forward_call(op._declaration), long=self.case.long)
            if self.case.data != "nonfinite" and (objection := oracle.judge(results).objection):
                raise _Found(Finding("mismatch", f"When it saves arrays for its backward, {objection}"))
        return {name: result for name, result in results.items() if name in self.tested.inputs}

    def forward_call(self, op: Declaration, poisoned: bool = False) -> Call:
        arguments = self.case.arguments(self.op, poisoned)
        return checked_call(op, {name: arguments[name] for name in op.inputs})

    def judge(self, call: Call) -> Oracle | Derivatives | None:
        case, op = self.case, self.op._declaration
        with self.references():
            if case.gradient:
                judge: Oracle | Derivatives = Derivatives(self.forward_call(op), call, case.seed, few=case.long)
            else:
                poisoned = any(tensor.unused for tensor in op.tensors.values())
                clean = checked_call(op, case.arguments(self.op, poisoned=False)) if poisoned else call
                judge = Oracle(clean, extreme=case.data in ("large", "small"), long=case.long)
            self.outcome.has_reference = judge.expected is not None or all(
                isinstance(accuracy, Predicate) for accuracy in self.tested.compare.values()
            )
            return None if case.gradient and case.data == "nonfinite" else judge
        return None

    @contextlib.contextmanager
    def references(self) -> Iterator[None]:
        """Around the user's code, which may refuse values that were never promised to it."""
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # such as NumPy's on an empty mean
                yield
        except _Found:
            raise
        except Exception as error:
            sizes = [
                size for name, size in {**self.case.choices, **self.case.sizes}.items() if name in self.tested.dims
            ]
            if 0 in sizes and isinstance(error, ValueError | IndexError | ZeroDivisionError | RuntimeError):
                self.outcome.compared = False  # NumPy has no maximum of nothing, for instance
            elif self.case.data not in EXTREME_KINDS:
                raise _Found(Finding("reference", _explain(self.op._declaration, error))) from None

    def hear(self, judge: Oracle | Derivatives | None, results: compare.Results, where: str) -> None:
        case, outcome, judgement = self.case, self.outcome, Judgement()
        with self.references():
            judgement = judge.judge(results) if judge else judgement
        if judgement.at_kink:
            outcome.notes["kink"] = f"a gradient is not finite at a kink, where any slope would do: {judgement.at_kink}"
        if case.data in _NOTED:
            if judgement.objection and not judgement.is_unbounded:
                outcome.notes[case.data] = f"{_NOTED[case.data]} otherwise than in the reference: {judgement.objection}"
        elif judgement.objection:
            advice = _EMPTY_ADVICE if not outcome.launched else _LARGE_ADVICE if case.data == "large" else ""
            raise _Found(Finding("gradient" if case.gradient else "mismatch", where + judgement.objection + advice))
        elif case.data != "large":
            outcome.error, outcome.too_wide = max(outcome.error, judgement.error), judgement.too_wide
            if judgement.beyond_declared:
                outcome.notes["declared"] = (
                    f"with {describe(case.sizes)}, rounding exceeds the declared bound: {judgement.beyond_declared}"
                )

    def check_agreement(self, judge: Any, simulated: compare.Results, real: compare.Results) -> None:
        """An exact result must have the same bits on both, even in its NaNs. Any other has met its bound on both."""
        comparable = isinstance(judge, Oracle) and judge.expected and self.case.data not in EXTREME_KINDS
        for name in simulated:
            unused = judge.unused(name) if comparable else False
            mismatch = compare.compare_bits(simulated[name], real[name], nans_equal=False, excused=unused)
            self.outcome.identical &= mismatch is None
            if mismatch and comparable and isinstance(self.tested.compare[name], Exact):
                raise _Found(Finding("disagreement", f"The simulator differs from the GPU: {mismatch.describe(name)}"))
