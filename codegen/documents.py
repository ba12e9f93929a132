"""Read and write the JSON files that opspec keeps. People edit some of them, so a fault is named with its place."""

import contextlib
import fcntl
import io
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opspec.errors import Error

_STRING_OR_LAST_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[}\]])')
_KINDS = {str: "a string", int: "a whole number", dict: "an object", list: "a list"}


def decode(data: bytes) -> str:
    """The text of a file that a person may have saved: in UTF-8 or UTF-16, with any kind of line ending."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None


@dataclass(frozen=True)
class Fields:
    """A JSON object, and where it stands."""

    place: str
    values: Mapping[str, Any]

    def fault(self, complaint: str) -> Error:
        return Error(f"{self.place}: {complaint}")

    def get(self, name: str, kind: type, default: Any = ...) -> Any:
        """A field with no default must be there."""
        value = self.values.get(name)
        if value is None:
            if default is ...:
                raise self.fault(f'"{name}" is missing.')
            return default
        if type(value) is not kind:
            raise self.fault(f'"{name}" is {spelling(value)}, expected {_KINDS[kind]}.')
        return value

    def allow(self, *names: str) -> None:
        for name in self.values:
            if name not in names:
                raise self.fault(f"there is no field {name!r}. There are: {', '.join(names)}.")

    def check_version(self, newest: int, default: Any = ...) -> None:
        if not 1 <= (version := self.get("version", int, default)) <= newest:
            advice = " Upgrade opspec." * (version > newest)
            raise self.fault(f"this is version {version} of the format; this opspec reads {newest}.{advice}")


def spelling(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse(text: str, path: Path, line: int | None = None) -> Fields:
    """Parse a JSON object: a whole file, or its line number `line`.

    What editing leaves behind counts as a space: the comma of a deleted last item, a pasted no-break space.
    """
    place = f"{path}:{line}" if line else str(path)
    text = _STRING_OR_LAST_COMMA.sub(lambda match: match[1] or " ", text.replace("\xa0", " ").replace("\ufeff", ""))

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise Error(f"{place}: {max(names, key=names.count)!r} is given twice in {spelling(values)[:120]}.")
        return values

    try:
        document = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise Error(f"{path}:{line or error.lineno}: not JSON at column {error.colno}: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise Error(f"{place}: it is nested too deeply, or holds too long a number.") from None
    if not isinstance(document, dict):
        raise Error(f"{place}: expected a JSON object, in braces.")
    return Fields(place, document)


def dump(document: Mapping[str, Any]) -> bytes:
    """JSON with a line for each field, and for each item of a list, so that it can be compared line by line."""

    def field(name: str, value: Any) -> str:
        if not (isinstance(value, list) and value):
            return f'  "{name}": {spelling(value)}'
        return f'  "{name}": [\n' + ",\n".join(f"    {spelling(item)}" for item in value) + "\n  ]"

    return ("{\n" + ",\n".join(field(name, value) for name, value in document.items()) + "\n}\n").encode()


def write_whole(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_in(folder: Path, named: Path | None = None) -> Iterator[None]:
    """Make the folder, and let writers take turns in it. An error speaks of the folder, or of `named`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(handle, fcntl.LOCK_EX)
            yield
        finally:
            os.close(handle)
    except OSError as error:
        raise Error(f"Cannot write in {named or folder}: {error.strerror}.") from None
