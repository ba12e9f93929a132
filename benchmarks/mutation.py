"""How many planted bugs does the fuzzer catch? Needs no GPU.

    python -m benchmarks.mutation --jobs 2 --json mutants.json

Each mutant is one small edit to one line of the templates, lib/ included, drawn evenly from five kinds. It gets a
short fuzz run of each variant whose PTX it changes, and then a default run of a few. A catch counts only if the same
case passes without the edit. Another mutant takes the place of one that does not compile, that changes no PTX, or that
changes no result for the reason given in equivalent_mutants.json.
"""

import argparse
import dataclasses
import functools
import hashlib
import itertools
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from benchmarks.mutants import Mutant, mutants
from opspec.codegen.lowering.choices import Choices
from opspec.codegen.lowering.specialisation import specialise
from opspec.errors import CompileError
from opspec.operation import Operation
from opspec.runtime.store import registry
from opspec.spec.declaration import Declaration
from opspec.templates import ROOT
from opspec.testing.coverage import Line, rendered_lines
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.search import Options, samplers, search
from opspec.testing.subjects import forward_of, subject
from opspec.testing.targets import find
from opspec.testing.trial import run_case

BAR = 0.97
ARCHS = ("sm_90a", "sm_80", "sm_75")
NEAR = 12  # a line without instructions, such as a constant, is taken to serve those this close in a header of lib/
SHORT_RUN = 8  # cases
MOST_UNCHANGED = 12  # the specialisations whose PTX is compared before an edit is taken to change none
LEFT_OUT = ("compile", "same PTX", "equivalent")
MISSED = ("survived", "out of time", "false alarm")
EQUIVALENT = Path(__file__).with_name("equivalent_mutants.json")

_POSITIONS = re.compile(r"^\s*(?:\.loc|\.file|//).*\n", re.MULTILINE)

Row = dict[str, Any]


@dataclass(frozen=True)
class Host:
    """A specialisation that a mutant may change. op: its place among the targets. size: of its PTX."""

    op: int
    variant: str
    arch: str
    gradient: tuple[str, ...]
    choices: Choices
    digest: str = ""
    size: int = 0

    def ptx(self, op: Declaration) -> list[str]:
        drawn = subject(op, self.gradient)
        variant = next(variant for variant in drawn.variants if variant.name == self.variant.split(".")[-1])
        plan = specialise(drawn, variant, self.choices, self.arch)
        assert plan is not None
        return [registry.current().binary(plan, kernel, drawn.folder).ptx for kernel in plan.kernels]


def digest(texts: list[str]) -> str:
    return hashlib.sha256(_POSITIONS.sub("", "".join(texts)).encode()).hexdigest()


def compiled_lines(ptx: str) -> set[Line]:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"/*([^"]+)"', ptx))
    return {(files[file], int(line)) for file, line in re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", ptx)}


@functools.cache
def asks_for_arch(file: str) -> bool:
    return re.search(r"#\s*(el)?if.*ARCH", (ROOT / file).read_text()) is not None


def hosts_of(targets: list[str], index: int, seed: int) -> list[tuple[Host, set[Line], set[Line]]]:
    """Some specialisations of each variant, with the lines that Jinja gave them and the lines that became PTX."""
    op, found, seen = find(targets)[index], [], set[Line]()
    for arch in ARCHS if forward_of(op) is None else ():
        for name, sampler in samplers(op, Options(FuzzTarget("sim", arch), seed=seed)):
            pool = sampler.planned() if arch == ARCHS[0] else []
            for at in filter(None, [*pool[:3], sampler.take()]):
                rendered = rendered_lines(sampler.op, at.plan)
                differs = not rendered <= seen or any(map(asks_for_arch, {file for file, _ in rendered}))
                if not at.is_empty and (arch == ARCHS[0] or differs):
                    host = Host(index, name, arch, at.gradient, at.plan.choices)
                    texts = host.ptx(op._declaration)
                    host = dataclasses.replace(host, digest=digest(texts), size=sum(map(len, texts)))
                    found.append((host, rendered, set().union(*map(compiled_lines, texts))))
                    seen |= rendered
    return found


def hosts_by_line(found: list[tuple[Host, set[Line], set[Line]]]) -> dict[Line, list[Host]]:
    """For each line, first the hosts that have instructions from it, and of those the smallest first."""
    ranked: dict[Line, list[tuple[bool, int, Host]]] = {}
    for host, rendered, compiled in found:
        near = {(file, number + step) for file, number in compiled for step in range(-NEAR, NEAR + 1)}
        for line in (line for line in rendered if line in near or not line[0].startswith("lib/")):
            ranked.setdefault(line, []).append((line not in compiled, host.size, host))
    return {line: [entry[2] for entry in sorted(entries, key=lambda e: e[:2])] for line, entries in ranked.items()}


def moved(op: Declaration, folder: Path) -> Declaration:
    parts = {name: moved(part, folder) for name in ("backward", "written") if (part := getattr(op, name))}
    return dataclasses.replace(op, folder=folder, **parts)


def changed_variants(hosts: list[Host], ops: dict[int, Operation]) -> Iterator[Host]:
    """A host of each variant whose PTX changes. Every op gets a turn before any has its second."""
    by_op: dict[int, dict[tuple[str, str], list[Host]]] = {}
    for host in hosts:
        by_op.setdefault(host.op, {}).setdefault((host.variant, host.arch), []).append(host)
    unchanged = 0
    for group in filter(None, itertools.chain(*itertools.zip_longest(*(v.values() for v in by_op.values())))):
        for host in group:
            if digest(host.ptx(ops[host.op]._declaration)) != host.digest:
                yield host
                break
            if (unchanged := unchanged + 1) == MOST_UNCHANGED:
                return


def runs(changed: Iterator[Host], ops: list[Operation], seed: int, most: int) -> Iterator[tuple[Host, Options]]:
    """A short run of every changed variant, since many an edit harms only a few. Then a default run of `most`."""

    def options(host: Host, examples: int) -> Options:
        fuzz_target = FuzzTarget("sim", host.arch)
        return Options(fuzz_target, examples, seed, shrink=False, only=[host.variant], compile_ahead=False)

    briefly, fully = itertools.tee(changed)
    yield from ((host, options(host, SHORT_RUN)) for host in briefly)
    for host in itertools.islice(fully, most):
        variants = dict(samplers(ops[host.op], Options(FuzzTarget("sim", host.arch))))
        yield host, options(host, max(32, 100 // len(variants)))  # its share of the op's default run


def verdict(mutant: Mutant, hosts: list[Host], ops: list[Operation], seed: int, most: int) -> tuple[str, int]:
    """The kind of finding, or one of MISSED and LEFT_OUT; and how many cases ran."""
    cases = 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(ROOT, Path(temporary) / "templates"))
        lines = (ROOT / mutant.file).read_text().split("\n")
        lines[mutant.line - 1] = mutant.after
        (folder / mutant.file).write_text("\n".join(lines))
        mutated = {host.op: Operation(moved(ops[host.op]._declaration, folder)) for host in hosts}
        try:
            for host, options in runs(changed_variants(hosts, mutated), ops, seed, most):
                report = search(mutated[host.op], options)
                cases += report.cases
                if report.failure:
                    false_alarm = run_case(ops[host.op], report.failure.case, options.fuzz_target).finding
                    return "false alarm" if false_alarm else report.failure.kind, cases
        except CompileError:
            return "compile", cases
    return "survived" if cases else "same PTX", cases


def identity(row: Row) -> tuple[str, str, str]:
    return row["file"], row["before"].strip(), row["after"].strip()


class OutOfTime(BaseException):
    """No Exception, which the fuzzer would take for the reference's."""


def _give_up(*_: object) -> None:
    raise OutOfTime


def judge(mutant: Mutant, hosts: list[Host], options: argparse.Namespace) -> Row:
    started = time.process_time()
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, options.seconds)
    try:
        result, cases = verdict(mutant, hosts, find(options.targets), options.seed, options.variants)
        signal.setitimer(signal.ITIMER_PROF, 0)
    except OutOfTime:
        result, cases = "out of time", 0
    seconds = round(time.process_time() - started, 1)
    return dataclasses.asdict(mutant) | {"result": result, "cases": cases, "seconds": seconds}


def run(options: argparse.Namespace) -> list[Row]:
    """Judge mutants in order until enough of them count."""
    kept = json.loads(options.json.read_text()) if options.resume and options.json.exists() else []
    known = {(row["line"], *identity(row)): row for row in kept if not (options.retry and row["result"] in MISSED)}
    equivalent = set(map(identity, json.loads(EQUIVALENT.read_text())))
    rows, finished = list[Row](), SimpleQueue[Row | BaseException]()
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=20) as pool:
        tasks = [(options.targets, index, options.seed) for index in range(len(find(options.targets)))]
        hosts = hosts_by_line(list(itertools.chain(*pool.starmap(hosts_of, tasks, chunksize=1))))
        drawn = mutants(hosts, options.seed)

        def start(count: int) -> int:
            chosen = list(itertools.islice(drawn, count))
            for mutant in chosen:
                row = dataclasses.asdict(mutant)
                if identity(row) in equivalent:
                    finished.put(row | {"result": "equivalent", "cases": 0, "seconds": 0})
                elif (mutant.line, *identity(row)) in known:
                    finished.put(known[mutant.line, *identity(row)])
                else:
                    task = (mutant, hosts[mutant.file, mutant.line], options)
                    pool.apply_async(judge, task, callback=finished.put, error_callback=finished.put)
            return len(chosen)

        running = start(options.count)
        while running:
            if isinstance(row := finished.get(), BaseException):
                raise row
            print("{result:11} {cases:4} cases {seconds:5} s  {file}:{line}  {after}".format(**row), flush=True)
            rows.append(row)
            known[row["line"], *identity(row)] = row
            if options.json:
                options.json.write_text(json.dumps(list(known.values()), indent=1) + "\n")
            running += start(row["result"] in LEFT_OUT) - 1
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help="library ops; the default is all of them")
    parser.add_argument("--count", type=int, default=200, help="mutants that count")
    parser.add_argument("--variants", type=int, default=3, help="the most that get a default run for one mutant")
    parser.add_argument("--seconds", type=float, default=0, help="of processor time, after which a mutant is a miss")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="write every mutant and its result here")
    parser.add_argument("--resume", action="store_true", help="keep the results that an earlier run left in --json")
    parser.add_argument("--retry", action="store_true", help="with --resume, judge the survivors again")
    options = parser.parse_args()
    if (options.resume and not options.json) or (options.retry and not options.resume):
        parser.error("--retry needs --resume, which needs --json")
    with tempfile.TemporaryDirectory() as temporary:
        cache = f"{options.json}.cache" if options.json else temporary
        os.environ.update(OPSPEC_CACHE_DIR=cache, HYPOTHESIS_STORAGE_DIRECTORY=temporary, OPENBLAS_NUM_THREADS="1")
        rows = run(options)
    counted = [row for row in rows if row["result"] not in LEFT_OUT]
    missed = [row for row in counted if row["result"] in MISSED]
    for row in missed:
        print("\n{result}: {file}:{line}\n- {before}\n+ {after}".format(**row))
    totals, misses = (Counter(row["kind"] for row in group) for group in (counted, missed))
    print("\n" + ", ".join(f"{kind} {total - misses[kind]} of {total}" for kind, total in totals.items()))
    left_out = Counter(row["result"] for row in rows if row["result"] in LEFT_OUT)
    print(f"Caught {len(counted) - len(missed)} of {len(counted)}. Left out: {dict(left_out)}.")
    sys.exit(len(missed) > (1 - BAR) * len(counted) + 1e-9)


if __name__ == "__main__":
    main()
