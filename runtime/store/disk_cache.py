"""Compiled kernels on disk: one checksummed file each, written whole or not at all. No locks, so nothing can hang."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.lowering.plan import CompiledSignature, CType

_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.part")
_ABANDONED_AFTER = 3600  # seconds
_WRITES_BETWEEN_SCANS = 32  # other processes fill the folder too


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float

    @property
    def key(self) -> str:
        return self.path.stem


class DiskCache:
    """A file is a SHA-256 of its key and the rest, a line of JSON, and the cubin."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._size, self._writes, self._warned = 0, 0, False

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.kernel"

    def read(self, key: str) -> tuple[str, Build] | None:
        """Return an entry's label and build, or None if it is missing or damaged."""
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, body = data[:32], data[32:]
        if hashlib.sha256(key.encode() + body).digest() != checksum:
            return None
        line, _, cubin = body.partition(b"\n")
        try:
            header = json.loads(line)
            binary = Binary(cubin, header["ptx"], header["log"])
            if header["signature"]:
                symbol, declarations, sizes, types, shared = header["signature"]
                signature = CompiledSignature(symbol, declarations, sizes, [CType(*row) for row in types], shared)
                binary = dataclasses.replace(binary, symbol=symbol, signature=signature)
            return header["label"], Build(binary, header["files"])
        except (ValueError, KeyError, TypeError):  # written by another version
            return None

    def holds(self, key: str) -> bool:
        return os.path.exists(self._path(key))  # noqa: PTH110 - Path's raises on a folder that cannot be read

    def touch(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(key))

    def write(self, key: str, label: str, build: Build) -> None:
        """A failure costs only a later compile, so it warns once and goes on."""
        header = {"label": label, "files": build.files, "ptx": build.binary.ptx, "log": build.binary.log}
        body = json.dumps(header | {"signature": build.binary.signature}).encode() + b"\n" + build.binary.cubin
        unfinished = self.folder / f"{os.urandom(16).hex()}.part"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished.write_bytes(hashlib.sha256(key.encode() + body).digest() + body)
            unfinished.replace(self._path(key))
        except OSError as error:
            if not self._warned:
                self._warned = True
                advice = "Kernels are kept in memory only; set OPSPEC_CACHE_DIR to a folder that can be written."
                warnings.warn(
                    f"opspec cannot write its cache in {self.folder}: {error.strerror}. {advice}", stacklevel=2
                )
            return
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink()
        self._size += 32 + len(body)
        if self._size > self.limit or self._writes % _WRITES_BETWEEN_SCANS == 0:
            self._trim()
        self._writes += 1

    def entries(self, pattern: re.Pattern[str] = _ENTRY) -> list[Entry]:
        """The least recently used come first. Files that are not ours are never listed, and so never removed."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                if pattern.fullmatch(file.name):
                    with contextlib.suppress(OSError):
                        status = file.stat()
                        found.append(Entry(Path(file.path), status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: entry.last_used)

    def _trim(self) -> None:
        entries = self.entries()
        self._size = sum(entry.size for entry in entries)
        doomed = [entry for entry in self.entries(_UNFINISHED) if entry.last_used < time.time() - _ABANDONED_AFTER]
        for entry in entries:
            if self._size > self.limit:
                self._size -= entry.size
                doomed.append(entry)
        for entry in doomed:
            with contextlib.suppress(OSError):
                entry.path.unlink()

    def clear(self) -> list[Entry]:
        entries = self.entries()
        for entry in (*entries, *self.entries(_UNFINISHED)):
            entry.path.unlink(missing_ok=True)
        return entries
