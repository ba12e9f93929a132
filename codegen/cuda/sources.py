"""Find and read a kernel's files."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from opspec.codegen import documents
from opspec.codegen.lowering.plan import KernelPlan
from opspec.errors import CompileError
from opspec.templates import ROOT


@dataclass
class Sources:
    """The files that one kernel can see: beside its op, beside its template, in its `include` folders, and opspec's.

    A file goes by a name that is relative to those folders, so that an op can move and keep its cache entries and
    bundles. A name in angle brackets is looked for in the `include` folders alone.
    """

    folders: tuple[Path, ...]
    template: str
    include: tuple[Path, ...] = ()
    _texts: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, kernel: KernelPlan, folder: Path) -> "Sources":
        """`folder` is the op's."""
        template, include = kernel.template, tuple(folder / name for name in kernel.include)
        if missing := [str(path) for path in include if not path.is_dir()]:
            raise CompileError(f"{template}: include names {missing[0]}, which is not a folder.")
        if kernel.source is not None:
            return cls((folder, *include, ROOT), template, include, {template: kernel.source})
        if (path := cls((folder, ROOT), template).path(template)) is None:
            raise CompileError(f"The file {template} is not in {folder}, nor among opspec's own.")
        if Path(template).is_absolute():  # no absolute path may reach the binary or its cache key
            return cls((path.parent, folder, *include, ROOT), path.name, include)
        beside = () if path.parent in (folder, ROOT) else (path.parent,)
        return cls((folder, *beside, *include, ROOT), template, include)

    def path(self, name: str) -> Path | None:
        folders, name = (self.include, name[1:-1]) if name.startswith("<") else (self.folders, name)
        return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)  # noqa: PTH113

    def find_header(self, spelling: str, includer: str | None) -> str | None:
        """The name of the file that `#include spelling` stands for in the file `includer`, as a C compiler looks."""
        written = spelling[1:-1]
        if spelling.startswith('"') and includer and (home := self.path(includer)):
            beside = self._name_of(home.parent / written, str(Path(includer).parent / written))
            if self.text(beside) is not None and (home.parent / written).is_file():
                return beside
        if spelling.startswith('"') or Path(written).is_absolute():
            return None if self.text(written) is None else written
        return None if self.text(spelling) is None else self._name_of(self.path(spelling), written)

    def _name_of(self, path: Path | None, natural: str) -> str:
        """`natural` if that leads to the file, and otherwise the way to it from the first folder."""
        if path is None or not path.is_file():
            return natural
        for name in (os.path.normpath(natural), natural):
            if (found := self.path(name)) and found.samefile(path):
                return name
        return os.path.relpath(path.resolve(), self.folders[0].resolve())

    def text(self, name: str) -> str | None:
        """Read a file, once. Its encoding and its kind of line ending make no difference."""
        if name not in self._texts:
            path = self.path(name)
            try:
                self._texts[name] = None if path is None else documents.decode(path.read_bytes())
            except OSError as error:
                raise CompileError(f"Cannot read {path}: {error.strerror}.") from None
        return self._texts[name]

    def digest(self, name: str) -> str | None:
        text = self.text(name)
        return None if text is None else hashlib.sha256(text.encode()).hexdigest()

    def digests(self) -> dict[str, str | None]:
        """A digest of each file read so far, and None for each that was looked for in vain."""
        return {name: self.digest(name) for name in sorted(self._texts)}
