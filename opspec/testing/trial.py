"""Run one case on a backend, and judge what it wrote."""

import dataclasses
import math
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opspec.codegen.architecture import canonical, capability
from opspec.errors import ArgumentError, CompileError, DeviceError, KernelFault
from opspec.operation import Operation
from opspec.runtime import settings
from opspec.runtime.call import host_calls
from opspec.runtime.call.checks import Call, check_call
from opspec.runtime.call.host_calls import Backend, Simulator
from opspec.runtime.call.program import Program
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu.staging import Staging
from opspec.runtime.oracle import Oracle
from opspec.spec import compare
from opspec.testing.cases import Case

BACKENDS = ("auto", "sim", "gpu", "both")
_MAX_STEPS = 1_000_000
_SECOND_POISON = 0x5B


@dataclass(frozen=True)
class Venue:
    """Where cases run: `backend` is sim, gpu or both."""

    backend: str
    arch: str

    @classmethod
    def of(cls, backend: str | None = None, arch: str | None = None) -> "Venue":
        if backend not in (None, *BACKENDS):
            raise ArgumentError(f"backend is {backend!r}, expected one of: {', '.join(BACKENDS)}.")
        try:
            arch = arch and canonical(arch)
        except CompileError as error:
            raise ArgumentError(str(error)) from None
        if backend in (None, "auto"):
            default = host_calls.default_backend(announce=False)
            on_gpu = isinstance(default, Staging) and (settings.backend() == "gpu" or _runs(default.arch, arch))
            backend = "gpu" if on_gpu else "sim"
        if backend == "sim":
            return cls("sim", arch or settings.sim_arch())
        if absence := gpu.absence():
            raise DeviceError(f"The backend {backend} needs a GPU, but {absence}.")
        own = gpu.get(gpu.current_ordinal()).arch
        if not _runs(own, arch):
            raise ArgumentError(f"This GPU is {own}, and cannot run kernels for {arch}. The simulator can.")
        return cls(str(backend), arch or own)

    def __str__(self) -> str:
        where = {"sim": "the simulator", "gpu": "the GPU", "both": "the simulator and the GPU"}[self.backend]
        return f"{where} ({self.arch})"

    @property
    def sm_counts(self) -> tuple[int, ...]:
        return (8, 1, 2, 3, 5) if self.backend == "sim" else (self.staging.sm_count,)

    @property
    def staging(self) -> Staging:
        device = gpu.get(gpu.current_ordinal())
        return Staging(device, guarded=True, older_arch=None if self.arch == device.arch else self.arch)


def _runs(card: str, arch: str | None) -> bool:
    return not arch or arch == card or (capability(arch) < capability(card) and arch[-1].isdigit())


@dataclass(frozen=True)
class Finding:
    """kind: mismatch, disagreement (between backends), fault, refusal, compile, device or reference."""

    kind: str
    message: str


@dataclass
class Outcome:
    finding: Finding | None = None
    program: Program | None = None
    launched: bool = False
    compared: bool = True
    error: float = 0.0  # the largest share of its bound that an element used
    identical: bool = True  # whether the backends gave the same bits
    lines: set[tuple[str, int]] = dataclasses.field(default_factory=set)


_KINDS = {KernelFault: "fault", ArgumentError: "refusal", CompileError: "compile", DeviceError: "device"}


def run_case(op: Operation, case: Case, venue: Venue) -> Outcome:
    outcome = Outcome()
    try:
        trial = _Trial(case.specialized(op), case, venue, outcome)
        if case.rolled:
            trial.run_rolled()
        else:
            outcome.finding = trial.run()
    except (KernelFault, ArgumentError, CompileError, DeviceError) as error:
        kind = next(kind for cls, kind in _KINDS.items() if isinstance(error, cls))
        outcome.finding = Finding(kind, f"{type(error).__name__}: {error}")
    return outcome


def _explain(call: Call, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if frame.filename == call.op.reference.__code__.co_filename] or frames)[-1]
    return (
        f"The reference raised {type(error).__name__} at {last.filename}:{last.lineno}: {error}\n"
        "If the op does not take such a call, say so in its declaration: with a Dim's limits, `requires` or `values`."
    )


class _Trial:
    def __init__(self, op: Operation, case: Case, venue: Venue, outcome: Outcome) -> None:
        self.op, self.case, self.venue, self.outcome = op, case, venue, outcome

    def call(self) -> Call:
        arguments = self.case.arguments(self.op)
        out = arguments.pop("out")
        return check_call(self.op._declaration, arguments, out)

    def run(self) -> Finding | None:
        call = self.call()
        backends = self.backends(call)
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # such as NumPy's on an empty mean
                oracle: Oracle | None = Oracle(call)
        except Exception as error:  # it is the user's code
            if 0 not in call.match.sizes.values() or not isinstance(error, ValueError | IndexError | ZeroDivisionError):
                return Finding("reference", _explain(call, error))
            oracle, self.outcome.compared = None, False  # NumPy has no maximum of nothing, for instance
        results: list[compare.Results] = []
        bounds = {}
        for backend in backends:
            call = self.call() if results else call
            host_calls.run(call, self.op._runner.selector, backend)
            results.append({name: np.array(call.views[name][0].numpy()) for name in call.written if oracle})
            if oracle:
                judgement = oracle.judge(results[-1])
                self.outcome.error = max(self.outcome.error, judgement.error)
                bounds = {name: judgement.bounds.get(name) for name in results[-1]}
                if judgement.objection:
                    return Finding("mismatch", judgement.objection)
        return self.agreement(call, results[0], results[1], bounds) if self.venue.backend == "both" else None

    def run_rolled(self) -> None:
        from opspec.testing.rolled import RolledSimulator

        backend = RolledSimulator(self.venue.arch, self.case.sm_count, self.op._declaration.folder)
        host_calls.run(self.call(), self.op._runner.selector, backend)

    def backends(self, call: Call) -> list[Backend]:
        from opspec.runtime import sim

        case, found = self.case, list[Backend]()
        first = Simulator(self.venue.arch, case.sm_count) if self.venue.backend == "sim" else self.venue.staging
        self.outcome.program, launches, _ = host_calls.prepare(call, self.op._runner.selector, first)
        self.outcome.launched = bool(launches)
        if self.venue.backend != "gpu":
            blocks = max((math.prod(launch.grid) for launch in launches), default=0)
            # A kernel may count on one block for each multiprocessor being resident.
            resident = max(first.sm_count, -(-blocks // case.waves)) if case.waves > 1 else None
            schedule = sim.Schedule(resident, case.seed if case.shuffle else None, _MAX_STEPS, self.outcome.lines)
            found.append(Simulator(first.arch, first.sm_count, schedule))
        if isinstance(first, Staging):  # whatever is left unwritten cannot be right under both poisons
            found += [first, dataclasses.replace(first, poison=_SECOND_POISON)]
        return found

    def agreement(
        self, call: Call, simulated: compare.Results, real: compare.Results, bounds: Mapping[str, np.ndarray | None]
    ) -> Finding | None:
        for name, bound in bounds.items():
            mismatch = compare.compare_bits(simulated[name], real[name], nans_equal=False)
            self.outcome.identical &= mismatch is None
            if mismatch and bound is not None:
                mismatch, _ = compare.compare_within(simulated[name], real[name], bound, call.views[name][0].format)
            if mismatch:
                return Finding("disagreement", f"The simulator differs from the GPU: {mismatch.describe(name)}")
        return None
