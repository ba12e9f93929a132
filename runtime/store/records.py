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
        with path.open("a+b", buffering=0) as file:
            file.seek(0)
            data = file.read()
            encoding = documents.encoding_of(data)
            text = data.decode(encoding, errors="replace")
            if line not in text.splitlines():
                opening = "\n" if text and text[-1] not in "\r\n" else ""  # an editor may leave the last line open
                file.write(f"{opening}{line}\n".encode(encoding))
    except OSError as error:  # the workload matters more than its record
        warnings.warn(f"opspec cannot write OPSPEC_RECORD, {path}: {error.strerror}.", stacklevel=2)


def read(path: Path) -> list[Record]:
    lines = enumerate(documents.read_text(path).split("\n"), start=1)
    entries = [documents.parse(line, path, number) for number, line in lines if line.strip()[:1] not in ("", "#")]
    if not entries:
        raise Error(f"{path} records no calls. Run the workload with OPSPEC_RECORD={path}.")
    return [_record(entry) for entry in entries]


def _record(entry: documents.Fields) -> Record:
    entry.check_version(VERSION, default=1)
    entry.allow("version", "op", "target", "arch", "choices")
    name, arch = entry.get("op", str).strip(), entry.get("arch", str, "").strip()
    try:
        arch = arch and canonical(arch)
    except CompileError as error:
        raise entry.fault(str(error)) from None
    return Record(name, entry.get("target", str, name), arch or None, entry.get("choices", dict, {}), entry.place)
