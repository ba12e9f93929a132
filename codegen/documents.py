"""Read and write the JSON files that opspec keeps. People edit some of them, so a fault is named with its line."""

import codecs
import contextlib
import json
import json.scanner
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


def encoding_of(data: bytes) -> str:
    return {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")


def read_text(path: Path) -> str:
    """The encoding, the kind of line ending and a no-break space make no difference."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    text = data.decode(encoding_of(data), errors="replace")
    return text.replace("\ufeff", "").replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class Fields:
    """A JSON object, and where it starts."""

    place: str
    values: Mapping[str, Any]

    def fault(self, complaint: str) -> Error:
        return Error(f"{self.place}: {complaint}")

    def get(self, name: str, kind: type, default: Any = ...) -> Any:
        """A field with no default must be there. An object comes back as a plain dict."""
        value = self.values.get(name)
        if value is None:
            if default is ...:
                raise self.fault(f'"{name}" is missing.')
            return default
        value = value.values if isinstance(value, Fields) else value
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
    return json.dumps(value, default=lambda fields: fields.values, ensure_ascii=False)


def parse(text: str, path: Path, first_line: int = 1) -> Fields:
    """Parse one JSON object. Each object inside it becomes a Fields too. Deleting a last item may leave its comma."""
    text = _STRING_OR_LAST_COMMA.sub(lambda match: match[1] or " ", text)
    decoder: Any = json.JSONDecoder(object_pairs_hook=list)
    parse_pairs = decoder.parse_object

    def parse_object(text_and_start: tuple[str, int], *rest: Any) -> tuple[Fields, int]:
        pairs, end = parse_pairs(text_and_start, *rest)
        line = first_line + text.count("\n", 0, text_and_start[1])
        fields = Fields(f"{path}:{line}", dict(pairs))
        if len(fields.values) < len(pairs):
            names = [name for name, _ in pairs]
            raise fields.fault(f"{max(names, key=names.count)!r} is given twice.")
        return fields, end

    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    try:
        document = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise Error(f"{path}:{first_line + error.lineno - 1}: not JSON at column {error.colno}: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise Error(f"{path}:{first_line}: it is nested too deeply, or holds too long a number.") from None
    if not isinstance(document, Fields):
        raise Error(f"{path}:{first_line}: expected a JSON object, in braces.")
    return document


def dump(document: Mapping[str, Any]) -> bytes:
    """JSON with a line for each field, and for each item of a list, so that it can be compared line by line."""

    def field(name: str, value: Any) -> str:
        if not (isinstance(value, list) and value):
            return f'  "{name}": {spelling(value)}'
        return f'  "{name}": [\n' + ",\n".join(f"    {spelling(item)}" for item in value) + "\n  ]"

    return ("{\n" + ",\n".join(field(name, value) for name, value in document.items()) + "\n}\n").encode()


def write_whole(files: Mapping[Path, bytes]) -> None:
    """A reader sees each old file or the new one. None is replaced until all are on the disk, and then in order."""
    unfinished = {path: path.with_name(f".{uuid.uuid4().hex}.part") for path in files}
    try:
        for path, data in files.items():
            unfinished[path].write_bytes(data)
        for path in files:
            unfinished[path].replace(path)
    finally:
        for part in unfinished.values():
            part.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Make the folder, and let writers take turns in it."""
    import fcntl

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
        raise Error(f"Cannot write in {folder}: {error.strerror}.") from None
