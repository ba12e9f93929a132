"""How many planted bugs does the fuzzer catch? Needs no GPU.

    python -m benchmarks.mutation --jobs 2 --json mutants.json

Each mutant is one small edit to one line of an op family's templates, drawn evenly from five kinds. It gets the cases
of a default `opspec fuzz` run of each op that includes the line, on the variants that include it. A mutant that does
not compile is replaced by the next one. A catch counts only if the same case passes without the edit.
A survivor is marked "same PTX" if the compiler erased the edit; it still counts as a miss.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import Pool
from pathlib import Path
from queue import SimpleQueue

from opspec.operation import Operation
from opspec.runtime.store import registry
from opspec.templates import ROOT
from opspec.testing.coverage import Line, code_lines, rendered_lines
from opspec.testing.fuzzer import Options, search
from opspec.testing.specialisations import Sampler
from opspec.testing.targets import find
from opspec.testing.trial import Venue, run_case

BAR = 0.9
ARCHS = ("sm_90a", "sm_80", "sm_75")
RENDERINGS = 6  # of each variant, to find the lines that it can include

_OFF_BY_ONE = {"<": ("<=", "+ 1 <"), "<=": ("<", "<= 1 +"), ">": (">=", "> 1 +"), ">=": (">", "+ 1 >=")}
_SWAPS = {"+": "-", "-": "+", "*": "+", "/": "%", "%": "/", "+=": "-=", "<<": ">>", ">>": "<<"}
_SWAPS |= {"&&": "||", "||": "&&", "==": "!=", "!=": "==", "min": "max", "max": "min"}

# For each kind: what to look for, and what it may become.
EDITS: dict[str, tuple[str, Callable[[str], Sequence[str]]]] = {
    "bound": (r"(?<= )[<>]=?(?= )", _OFF_BY_ONE.__getitem__),
    "barrier": (r"(?<![\w.])[\w.]*(?:(?<!a)sync|wait|fence|barrier)\w*(?:<[^;()]*>)?\([^;{]*\);", lambda _: [";"]),
    "index": (r"(?<=[\w\])]\[)[^\[\]]*[a-z][^\[\]]*(?=\])", lambda text: [f"({text}) + 1"]),
    "operator": (r"(?<= )(?:[-+*/%]|\+=|&&|\|\||[=!]=|<<|>>)(?= )|m(?:in|ax)(?=f?\()", lambda text: [_SWAPS[text]]),
    "constant": (
        r"(?<![\w.])(?<!e-)\d+(?:\.\d*)?(?![\dx.e])",
        lambda text: [str((float if "." in text else int)(text) + 1)],
    ),
}
_NOT_CODE = re.compile(r'^\s*#.*|static_assert.*|\{\{.*?\}\}|"[^"]*"')
_ARRAY_DECLARATION = re.compile(r"^\s*(?!return|else|const auto&)[\w:<>, ]+[ *&]\w+\[[^=]*(?:;|= \{.*)\s*$")

_POSITIONS = re.compile(r"^\s*(?:\.loc|\.file|//).*\n", re.MULTILINE)

Host = tuple[int, str, str]  # an op's place among the targets, a variant and an architecture


@dataclass(frozen=True)
class Mutant:
    kind: str
    file: str
    line: int
    before: str
    after: str
    hosts: tuple[Host, ...]


def included_lines(targets: list[str], index: int) -> list[tuple[Line, Host]]:
    """The lines that each variant of one op includes, on its first architecture, or on all if the file asks which."""
    op, found = find(targets)[index]._declaration, dict[tuple[Line, str, str], str]()
    for variant, arch in itertools.product(op.variants, ARCHS):
        sampler = Sampler(op, variant, arch, (8,), {}, seed=0)
        for specialisation in itertools.islice(iter(sampler.take, None), RENDERINGS if arch == ARCHS[0] else 2):
            for line in rendered_lines(op, specialisation.plan):
                if not line[0].startswith("lib/"):
                    found.setdefault((line, variant.name, arch if _asks_for_arch(line[0]) else ""), arch)
    return [(line, (index, name, arch)) for (line, name, _), arch in found.items()]


@functools.cache
def _asks_for_arch(file: str) -> bool:
    return "ARCH" in (ROOT / file).read_text()


def hosts_by_line(targets: list[str], pool: Pool) -> dict[Line, list[Host]]:
    hosts: dict[Line, list[Host]] = {}
    by_op = pool.starmap(included_lines, [(targets, index) for index in range(len(find(targets)))], chunksize=1)
    for line, host in sorted(itertools.chain(*by_op)):
        hosts.setdefault(line, []).append(host)
    return hosts


def mutants(hosts: dict[Line, list[Host]], seed: int) -> Iterator[Mutant]:
    by_kind: dict[str, list[Mutant]] = {kind: [] for kind in EDITS}
    for file, lines in itertools.groupby(hosts, key=lambda line: line[0]):
        text = (ROOT / file).read_text()
        originals, code = text.split("\n"), code_lines(text)
        for (_, number), (kind, (pattern, edit)) in itertools.product(lines, EDITS.items()):
            before, masked = originals[number - 1], _NOT_CODE.sub(lambda match: "@" * len(match[0]), code[number - 1])
            if kind == "index" and _ARRAY_DECLARATION.match(masked):
                continue  # an extent, not an index
            for match in re.finditer(pattern, masked):
                for new in edit(before[match.start() : match.end()]):
                    after = before[: match.start()] + new + before[match.end() :]
                    by_kind[kind].append(Mutant(kind, file, number, before, after, tuple(hosts[file, number])))
    for group in by_kind.values():
        random.Random(seed).shuffle(group)
    return filter(None, itertools.chain(*itertools.zip_longest(*by_kind.values())))


def verdict(mutant: Mutant, ops: list[Operation], seed: int) -> tuple[str, int]:
    """The kind of finding, "survived" or "same PTX", and how many cases ran."""
    cases = 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(ROOT, Path(temporary) / "templates"))
        lines = (ROOT / mutant.file).read_text().split("\n")
        lines[mutant.line - 1] = mutant.after
        (folder / mutant.file).write_text("\n".join(lines))
        for index, arch in dict.fromkeys((index, arch) for index, _, arch in mutant.hosts):
            variants = [variant for i, variant, a in mutant.hosts if (i, a) == (index, arch)]
            venue, mutated = Venue("sim", arch), Operation(dataclasses.replace(ops[index]._declaration, folder=folder))
            report = search(mutated, Options(venue, seed=seed, narrowed={"variant": variants}, shrink=False))
            cases += report.cases
            if report.failure:
                false_alarm = run_case(ops[index], report.failure.case, venue).finding
                return "false alarm" if false_alarm else report.failure.kind, cases
        return "same PTX" if all(
            same_ptx(ops[host[0]], folder, *host[1:], seed) for host in mutant.hosts
        ) else "survived", cases


def same_ptx(op: Operation, folder: Path, variant: str, arch: str, seed: int) -> bool:
    """Whether the compiler erases the edit from the first specialisations that the fuzzer tries."""
    declaration = op._declaration
    chosen = next(candidate for candidate in declaration.variants if candidate.name == variant)
    sampler = Sampler(declaration, chosen, arch, Venue("sim", arch).sm_counts, {}, seed)
    for plan in (specialisation.plan for specialisation in itertools.islice(iter(sampler.take, None), 3)):
        for kernel in plan.kernels:
            edited, original = (registry.current().binary(plan, kernel, place).ptx for place in (folder, ROOT))
            if _POSITIONS.sub("", edited) != _POSITIONS.sub("", original):
                return False
    return True


def judge(task: tuple[int, Mutant, list[str], int]) -> dict[str, object]:
    number, mutant, targets, seed = task
    started = time.process_time()
    result, cases = verdict(mutant, find(targets), seed)
    edit = {"before": mutant.before.strip(), "after": mutant.after.strip()}
    cost = {"cases": cases, "seconds": round(time.process_time() - started, 1)}
    return {
        "number": number,
        "kind": mutant.kind,
        "place": f"{mutant.file}:{mutant.line}",
        **edit,
        "result": result,
        **cost,
    }


def run(options: argparse.Namespace) -> list[dict[str, object]]:
    """Judge mutants in order until enough of them have compiled."""
    rows: list[dict[str, object]] = []
    kept = json.loads(options.json.read_text()) if options.resume and options.json.exists() else []
    earlier = {(row["number"], row["after"]): row for row in kept}
    finished: SimpleQueue[dict[str, object] | BaseException] = SimpleQueue()
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        drawn = enumerate(mutants(hosts_by_line(options.targets, pool), options.seed))
        tasks = ((number, mutant, options.targets, options.seed) for number, mutant in drawn)

        def start(count: int) -> int:
            chosen = list(itertools.islice(tasks, count))
            for task in chosen:
                if (row := earlier.get((task[0], task[1].after.strip()))) is not None:
                    finished.put(row)
                else:
                    pool.apply_async(judge, (task,), callback=finished.put, error_callback=finished.put)
            return len(chosen)

        running = start(options.count)
        while running:
            row = finished.get()
            if isinstance(row, BaseException):
                raise row
            print("{number:4} {result:10} {cases:4} cases {seconds:5} s  {place}  {after}".format(**row), flush=True)
            rows.append(row)
            if options.json and len(rows) >= len(kept):
                options.json.write_text(json.dumps(rows, indent=1) + "\n")
            running += start(row["result"] == "compile") - 1
    return sorted(rows, key=lambda row: int(str(row["number"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help="library ops; the default is all of them")
    parser.add_argument("--count", type=int, default=100, help="mutants that compile")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="write every mutant and its result here")
    parser.add_argument("--resume", action="store_true", help="keep the results that an interrupted run left in --json")
    options = parser.parse_args()
    if options.resume and not options.json:
        parser.error("--resume needs --json")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(OPSPEC_CACHE_DIR=cache, HYPOTHESIS_STORAGE_DIRECTORY=cache, OPENBLAS_NUM_THREADS="1")
        rows = run(options)
    counted = [row for row in rows if row["result"] != "compile"]
    missed = [row for row in counted if row["result"] in ("survived", "same PTX", "false alarm")]
    for row in missed:
        print("\n{result}: {place}\n- {before}\n+ {after}".format(**row))
    totals, misses = (Counter(row["kind"] for row in group) for group in (counted, missed))
    print("\n" + ", ".join(f"{kind} {total - misses[kind]} of {total}" for kind, total in totals.items()))
    print(f"Caught {len(counted) - len(missed)} of {len(counted)}; {len(rows) - len(counted)} more did not compile.")
    sys.exit(len(missed) > (1 - BAR) * len(counted) + 1e-9)


if __name__ == "__main__":
    main()
