"""Tuning files: which variant and Params won, for a GPU and a class of sizes."""

import difflib
import functools
import sys
import warnings
from pathlib import Path

from opspec.codegen import documents
from opspec.codegen.architecture import canonical
from opspec.codegen.documents import Fields
from opspec.codegen.lowering.tuned import Winner
from opspec.codegen.migrations import current_name
from opspec.codegen.origin import is_library
from opspec.errors import CompileError
from opspec.spec.declaration import Declaration

FORMAT, VERSION = "opspec-tuning", 1
DEFAULTS = "tuned_defaults.json"  # beside a family of library ops; it counts after the user's own file


def size_class(size: int) -> list[int]:
    """From just above one power of two up to the next."""
    top = 1 << max(size - 1, 0).bit_length()
    return [0 if top == 1 else top // 2 + 1, top]


def load(path: Path) -> tuple[Winner, ...]:
    """A file that is not there, or is empty, has no entries."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return _load(path, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _load(path: Path, *stamp: int) -> tuple[Winner, ...]:
    text = documents.read_text(path)
    if not text.strip().strip("\ufeff"):
        return ()
    document = documents.parse(text, path)
    if document.values.get("format") != FORMAT:
        raise document.fault(f'this is not a tuning file: it lacks "format": "{FORMAT}".')
    document.check_version(VERSION)
    document.allow("format", "version", "entries")
    entries = document.get("entries", list)
    for entry in entries:
        if not isinstance(entry, dict):
            raise document.fault(f'"entries" holds {documents.spelling(entry)}, expected only objects.')
    return tuple(_winner(Fields(f"{path}, entry {number}", entry)) for number, entry in enumerate(entries, start=1))


def _winner(entry: Fields) -> Winner:
    entry.allow("op", "arch", "multiprocessors", "choices", "sizes", "replaces", "use", "note")
    sizes = entry.get("sizes", dict, {})
    for name, span in sizes.items():
        if not (isinstance(span, list) and [type(end) for end in span] == [int, int] and 0 <= span[0] <= span[1]):
            raise entry.fault(f"the size {name} is {documents.spelling(span)}, expected [least, most].")
    try:
        arch = canonical(entry.get("arch", str))
    except CompileError as error:
        raise entry.fault(str(error)) from None
    scope = entry.get("op", str).strip(), arch, entry.get("multiprocessors", int, None), entry.get("choices", dict, {})
    replaces = entry.get("replaces", str, None)
    return Winner(*scope, sizes, replaces, entry.get("use", dict), entry.get("note", str, ""), entry.place)


def save(path: Path, winner: Winner) -> None:
    """Put the winner first, in place of any other with its scope."""
    path = path.resolve()
    with documents.writing_in(path.parent):
        entries = [entry.to_json() for entry in (winner, *(old for old in load(path) if old.scope != winner.scope))]
        documents.write_whole(path, documents.dump({"format": FORMAT, "version": VERSION, "entries": entries}))


def winners_for(op: Declaration, path: Path) -> list[Winner]:
    op = op.written or op  # all of an op's forms share its tuning
    for winner in load(path):
        if _is_near_miss(winner, op):
            warnings.warn(f'{winner.place}: "{winner.op}" is no op. Did you mean "{op.name}"?', stacklevel=2)
    if not is_library(op):
        return [winner for winner in load(path) if winner.op == op.name]
    return [winner for winner in (*load(path), *load(op.folder / DEFAULTS)) if current_name(winner.op) == op.name]


def _is_near_miss(winner: Winner, op: Declaration) -> bool:
    """A file serves many programs, so a similar name is let be if the tuner wrote it, or an op beside this has it."""
    neighbours = (sys.modules.get(name) for name in (op.reference.__module__, "opspec.ops"))
    is_known = any(hasattr(getattr(module, winner.op, None), "specialize") for module in neighbours)
    if is_known or winner.op == op.name or current_name(winner.op) != winner.op:
        return False
    similarity = difflib.SequenceMatcher(None, winner.op.lower().replace("-", "_"), op.name.lower()).ratio()
    return similarity >= (1 if winner.note else 0.75)
