"""Record files: a line of JSON for each plan that a workload took."""

import contextlib
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opspec.codegen import documents
from opspec.codegen.architecture import canonical
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.origin import target_of
from opspec.errors import CompileError, Error
from opspec.spec.declaration import Declaration

VERSION = 1
_OPENING = f'{{"version": {VERSION}, "op": "'
_ENOUGH_TO_TELL = 2**16  # bytes; a file that was named by mistake may be huge


@dataclass(frozen=True)
class Record:
    op: str
    target: str
    arch: str | None
    choices: dict[str, Any]  # as written: the variant and Params too
    place: str


def note(path: Path, op: Declaration, plan: Plan) -> None:
    """One append of one line, so that processes need no lock. A repeated line does no harm."""
    fields = {"version": VERSION, "op": op.name, "target": target_of(op), "arch": plan.arch}
    line = json.dumps(fields | {"choices": plan.settings})
    try:
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir(parents=True)
        with path.open("a+b") as file:
            file.seek(0)
            _check_is_record(path, documents.decode(data := file.read(_ENOUGH_TO_TELL)))
            text = documents.decode(data := data + file.read())
            if line in text.split("\n"):
                return
            opening = "\n" if text and not text.endswith("\n") else ""  # an editor may leave the last line open
            if json.detect_encoding(data).startswith("utf-8"):
                file.write(f"{opening}{line}\n".encode())
            else:
                documents.write_whole(path.resolve(), f"{text}{opening}{line}\n".encode())
    except OSError as error:  # the workload matters more than its record
        warnings.warn(f"opspec cannot write OPSPEC_RECORD, {path}: {error.strerror}.", stacklevel=2)


def _check_is_record(path: Path, text: str) -> None:
    """One good line is enough, since a mistake in an edited record is no reason to stop a workload."""
    faults = []
    for number, line in _lines(text):
        try:
            if not _is_cut_short(line):
                _record(documents.parse(line, path, number))
            return
        except Error as error:
            faults.append(error)
    if faults:
        raise Error(f"OPSPEC_RECORD names a file that is not a record, so it is left as it is. {faults[0]}")


def _lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate(text.replace("\ufeff", "").split("\n"), start=1)  # joined files have a mark in the middle
    return [(number, line) for number, line in lines if line.strip()[:1] not in ("", "#")]


def _is_cut_short(line: str) -> bool:
    """Whether this is the first part of a line that `note` wrote, as a full disk leaves it."""
    return _OPENING.startswith(line) or (line.startswith(_OPENING) and line.count("{") > line.count("}"))


def read(path: Path) -> list[Record]:
    records = []
    for number, line in _lines(documents.read_text(path)):
        try:
            records.append(_record(documents.parse(line, path, number)))
        except Error:
            if not _is_cut_short(line):
                raise
            warnings.warn(f"{path}:{number}: this line was cut short, and is passed over.", stacklevel=2)
    if not records:
        raise Error(f"{path} records no calls. Run the workload with OPSPEC_RECORD={path}.")
    return records


def _record(entry: documents.Fields) -> Record:
    entry.check_version(VERSION, default=1)
    entry.allow("version", "op", "target", "arch", "choices")
    name, arch = entry.get("op", str).strip(), entry.get("arch", str, "").strip()
    try:
        arch = arch and canonical(arch)
    except CompileError as error:
        raise entry.fault(str(error)) from None
    return Record(name, entry.get("target", str, name), arch or None, entry.get("choices", dict, {}), entry.place)
