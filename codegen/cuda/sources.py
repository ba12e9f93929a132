"""Find and read templates."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from opspec.errors import CompileError
from opspec.templates import ROOT


@dataclass
class Sources:
    """The files that one kernel can see: those beside its template, those beside its op, then opspec's own."""

    folders: tuple[Path, ...]
    template: str
    _texts: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, template: str, folder: Path) -> "Sources":
        if Path(template).is_absolute():  # no absolute path may reach the binary or its cache key
            return cls((Path(template).parent, folder, ROOT), Path(template).name)
        path = cls((folder, ROOT), template).path(template)
        if path is None:
            raise CompileError(f"The template {template} is not in {folder}, nor among opspec's own.")
        beside = () if path.parent in (folder, ROOT) else (path.parent,)
        return cls((folder, *beside, ROOT), template)

    def path(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def text(self, name: str) -> str | None:
        """Read a file, once. A byte-order mark and the kind of line ending make no difference."""
        if name not in self._texts:
            path = self.path(name)
            try:
                data = None if path is None else path.read_bytes()
            except OSError as error:
                raise CompileError(f"Cannot read the template {path}: {error.strerror}.") from None
            encoding = "utf-16" if data and data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            text = None if data is None else data.decode(encoding, errors="replace")
            self._texts[name] = text and text.replace("\r\n", "\n").replace("\r", "\n")
        return self._texts[name]

    def digest(self, name: str) -> str | None:
        text = self.text(name)
        return None if text is None else hashlib.sha256(text.encode()).hexdigest()

    def digests(self) -> dict[str, str | None]:
        """A digest of each file read so far, and None for each that was looked for in vain."""
        return {name: self.digest(name) for name in sorted(self._texts)}
