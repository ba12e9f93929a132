"""`opspec build`"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from opspec.cli.console import AsJson, Targets, err, expanded, print_json
from opspec.cli.narrowing import narrow
from opspec.cli.targets import find
from opspec.codegen.architecture import canonical
from opspec.codegen.bundle import destination, writer
from opspec.codegen.bundle.contents import Narrowed, Specialisation, merged, specialisations, unset_sizes
from opspec.codegen.c import export
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.lowering.choices import example_size
from opspec.codegen.lowering.plan import KernelPlan
from opspec.codegen.lowering.settable import call_names, read_choices, settable
from opspec.codegen.migrations import current_choices, current_name
from opspec.codegen.origin import is_library
from opspec.errors import ArgumentError, CompileError, Error
from opspec.runtime import settings
from opspec.runtime.store import records, tuning
from opspec.runtime.store.building import Kernels
from opspec.spec.declaration import Declaration
from opspec.spec.forms import form_named
from opspec.spec.gradients import saving

MAX_KERNELS = 5000
_COUNTED_BEYOND = 1000  # counting a huge build to its end would be slow too
_EXTRAS = ("cuda", "ptx", "c")


def run(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or a bundle to replace.")],
    targets: Targets = None,
    arch: Annotated[list[str] | None, typer.Option(help="As sm_90a. Repeat it for several.")] = None,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=V1,V2", help="Narrow a dtype, flag, static size, Param or variant."),
    ] = None,
    record: Annotated[
        list[Path] | None, typer.Option("--from", metavar="FILE", help="Build what OPSPEC_RECORD noted there.")
    ] = None,
    emit: Annotated[list[str] | None, typer.Option(metavar="cuda,ptx,c", help="Also write these.")] = None,
    name: Annotated[str, typer.Option(help="The C library's name, and the prefix of its functions.")] = "opspec",
    jobs: Annotated[int | None, typer.Option(min=1, help="Compiles at once. The default is one for each core.")] = None,
    max_kernels: Annotated[int, typer.Option(min=1, help="Refuse to build more than this.")] = MAX_KERNELS,
    backward: Annotated[bool, typer.Option(help="Also build what the targets' gradients need.")] = True,
    as_json: AsJson = False,
) -> None:
    """Compile ops into a bundle, and perhaps a C library. Needs no GPU or driver."""
    extras, archs, out = _extras(emit), _architectures(arch), expanded("--out", out)
    destination.check(out, export.file_names(name) if "c" in extras else ())
    if record and sets:
        raise ArgumentError("--from builds exactly what was recorded, so it takes no --set. Edit the record instead.")
    if record and not backward:
        raise ArgumentError("--from builds exactly what was recorded, so it takes no --no-backward.")
    named = [] if record else [op._declaration for op in find(targets)]
    implied = _for_gradients(named) if backward else []
    parts = _recorded(record, targets, archs) if record else _chosen(named, implied, archs, sets)
    contents, kernels = _gather(parts, max_kernels, implied)
    ops = list(dict.fromkeys(entry.op for entry in contents))
    if "c" in extras:
        export.check_names(name, ops)
    tuned = sum(plan.tuned for entry in contents for plan in entry.plans)
    archs = sorted({entry.arch for entry in contents})
    if not as_json:
        counts = f"{_some(len(kernels), 'kernel')} of {_some(len(ops), 'op')} for {', '.join(archs)}"
        print(f"Building {counts}{f', with {tuned} tuned choices' if tuned else ''}", flush=True)
    builds = _compile(kernels, jobs or os.cpu_count() or 1)
    exports = export.files(name, contents, builds) if "c" in extras else {}
    for kept in writer.write(out, contents, builds, exports, "cuda" in extras):
        err.print(f"Kept {out / kept}, which may hold your edits. It is not part of the new bundle.", soft_wrap=True)
    if as_json:
        counted = {"specialisations": len(contents), "kernels": len(kernels), "tuned": tuned}
        return print_json({"bundle": str(out), "ops": [op.name for op in ops], "architectures": archs, **counted})
    print(f"Wrote the bundle {out}", *exports, sep="\n  ")


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _split(options: Sequence[str] | None) -> list[str]:
    return [word.strip().lower() for option in options or () for word in option.split(",") if word.strip()]


def _extras(emit: Sequence[str] | None) -> list[str]:
    for word in _split(emit):
        if word not in _EXTRAS:
            raise ArgumentError(f"--emit {word}: expected some of {', '.join(_EXTRAS)}.")
    return _split(emit)


def _architectures(names: Sequence[str] | None) -> list[str]:
    try:
        return sorted(set(map(canonical, _split(names))))
    except CompileError as error:
        raise ArgumentError(f"--arch: {error}") from None


def _missing_sizes(op: Declaration, narrowed: Narrowed) -> str:
    return " ".join(f"--set {name}={example_size(op, name)}" for name in unset_sizes(op, narrowed))


def _for_gradients(ops: list[Declaration]) -> list[Declaration]:
    needed = (form for op in ops if op.backward for form in (saving(op), op.backward))
    return [form for form in dict.fromkeys(needed) if form not in ops]


def _chosen(
    named: list[Declaration], implied: list[Declaration], archs: list[str], sets: Sequence[str] | None
) -> Iterator[Specialisation]:
    if not archs:
        raise ArgumentError("Say which GPUs to build for, as with --arch sm_90a.")
    narrowings = list(zip(named + implied, narrow(named + implied, sets), strict=True))
    for op, narrowed in narrowings[len(named) :]:
        for knob in (name for name in ("variant", *op.params) if not op.saved and narrowed.get(name) == []):
            del narrowed[knob]  # it names a variant or a value that only the forward has
    if lines := [f"\n  {op.name}: {flags}" for op, narrowed in narrowings if (flags := _missing_sizes(op, narrowed))]:
        raise ArgumentError(f"A size that is compiled in has no value. Add these, with your own sizes:{''.join(lines)}")
    for op, narrowed in narrowings:
        for arch in archs:
            parts = specialisations(op, arch, narrowed, tuning.winners_for(op, settings.tuning_file()))
            if (first := next(parts, None)) is None:
                err.print(f"{op.name} is left out for {arch}: it has no kernel for these settings.", soft_wrap=True)
            else:
                yield first
                yield from parts


def _recorded(paths: Sequence[Path], targets: Sequence[str] | None, archs: list[str]) -> Iterator[Specialisation]:
    """An op among the targets stands in for the recorded one of its name, which may have moved."""
    given = [op._declaration for op in find(targets)] if targets else []
    for path in (expanded("--from", path) for path in paths):
        if not path.is_file():
            raise ArgumentError(f"--from: there is no file {path}.")
        for entry in records.read(path):
            try:
                yield from _of_record(entry, _form_among(given, entry.op) or _locate(entry), archs)
            except ArgumentError as error:
                raise Error(f"{entry.place}: {error}") from None


def _form_among(ops: list[Declaration], name: str) -> Declaration | None:
    """A record names the form that ran, of an op or of its backward."""
    return next(filter(None, (form_named(op, name) for op in ops + _for_gradients(ops))), None)


def _locate(entry: records.Record) -> Declaration:
    try:
        found = [op._declaration for op in find([entry.target])]
    except ArgumentError as error:
        raise ArgumentError(f"{error} If {entry.op} is yours, name its file or module as a target.") from None
    if not (op := _form_among(found, entry.op) or _form_among(found, current_name(entry.op))):
        raise ArgumentError(f"{entry.target} declares no op named {entry.op}.")
    return op


def _of_record(entry: records.Record, op: Declaration, archs: list[str]) -> Iterator[Specialisation]:
    """Another architecture takes other variants, so it gets all of them."""
    written = current_choices(entry.op, entry.choices) if is_library(op) else entry.choices
    choices = read_choices(op, written, settable(op))
    if missing := unset_sizes(op, {name: [value] for name, value in choices.items()}):
        raise ArgumentError(f'"choices" lacks {", ".join(missing)}, which {op.name} compiles in.')
    if not (archs := archs or ([entry.arch] if entry.arch else [])):
        raise ArgumentError('it has no "arch", so the build needs --arch.')
    for arch in archs:
        kept = [name for name in choices if entry.arch in (arch, None) or name in call_names(op)]
        narrowed = {name: [choices[name]] for name in kept}
        parts = list(specialisations(op, arch, narrowed, tuning.winners_for(op, settings.tuning_file())))
        if not parts:
            raise ArgumentError(f"{op.name} has no kernel for these choices on {arch}.")
        yield from parts


def _gather(
    parts: Iterator[Specialisation], limit: int, implied: list[Declaration]
) -> tuple[list[Specialisation], Kernels]:
    """What is `implied` does not count toward the limit, so a build still works when its op gains a backward."""
    kernels, kept, shares, ops = Kernels(), [], Counter[str](), dict[str, Declaration]()
    for part in parts:
        if ops.setdefault(part.op.name, part.op) is not part.op:
            raise ArgumentError(f"Two ops are named {part.op.name}, and a bundle finds an op by its name.")
        before = len(kernels)
        kernels.add(part.plans, part.op.folder)
        shares[part.op.name] += 0 if part.op in implied else len(kernels) - before
        kept.append(part)
        if shares.total() > limit + _COUNTED_BEYOND:
            break
    if not kept:
        raise ArgumentError("There is nothing to build with these settings.")
    if (total := shares.total()) > limit:
        count = total if total <= limit + _COUNTED_BEYOND else f"more than {limit + _COUNTED_BEYOND}"
        largest = ops[shares.most_common(1)[0][0]]
        names = ", ".join([*largest.dtypes, *largest.switches, "variant"])
        raise ArgumentError(
            f"That is {count} kernels, and the limit is {limit}. {largest.name} has the most.\n"
            f"Name fewer ops, narrow them with --set NAME=VALUE ({names}), or build what a workload uses with "
            "OPSPEC_RECORD and --from. Or lift the limit with --max-kernels."
        )
    return merged(kept), kernels


def _compile(kernels: Kernels, threads: int) -> dict[KernelPlan, Build]:
    """A terminal gets a bar, and a log a line for each tenth."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task("Compiling", total=len(kernels))

        def advance() -> None:
            progress.advance(task)
            done = int(progress.tasks[0].completed)
            if not err.is_terminal and 10 * done // len(kernels) > 10 * (done - 1) // len(kernels):
                err.print(f"  {done}/{len(kernels)}")

        return kernels.build(threads, advance)
