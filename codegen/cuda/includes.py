"""Follow `#include`s, so that NVRTC opens none of the user's files itself and the cache knows of each one.

Every header that is found is handed to NVRTC under one name of ours, and the lines that include it are rewritten to
use that name. So `#pragma once` holds however a file is reached, and no path of this machine enters the binary.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from opspec.codegen.cuda.sources import Sources
from opspec.errors import CompileError

_SPELLING = r'"[^"\n]+"|<[^>\n]+>'
_DIRECTIVE = r"^[ \t]*#[ \t]*include(?:[ \t]|\\\n|/\*.*?\*/)*"
_LITERAL = re.compile(rf"({_DIRECTIVE}|__has_include[ \t]*\([ \t]*)({_SPELLING})", re.MULTILINE)
_COMPUTED = re.compile(rf"{_DIRECTIVE}\b([A-Za-z_](?:\\\n|(?!//|/\*).)*)", re.MULTILINE)
_REPORTED = re.compile(rf'#pragma message: "opspec-include (\d+) ({_SPELLING})"')
_STRINGIFY = "#define OPSPEC_TEXT_(...) #__VA_ARGS__\n#define OPSPEC_TEXT(...) OPSPEC_TEXT_(__VA_ARGS__)\n"


class Includes:
    """One translation unit: `source`, and the `headers` that it can reach."""

    def __init__(self, source: str, sources: Sources) -> None:
        self._sources = sources
        self._names: list[str] = []  # the header at each index is known to NVRTC as `opspec-header-INDEX`
        self._indices: dict[Path, int] = {}
        self._texts: list[str] = []
        self._aliases: dict[str, int] = {}  # for includes through a macro, which cannot be rewritten
        self.source = self._rewritten(source, None)
        self._read_pending()

    @property
    def headers(self) -> dict[str, str]:
        return self._headers(self._texts)

    def _headers(self, texts: list[str]) -> dict[str, str]:
        aliases = {name: f'#include "opspec-header-{index}"\n' for name, index in self._aliases.items()}
        return aliases | {f"opspec-header-{index}": text for index, text in enumerate(texts)}

    def _index(self, spelling: str, includer: str | None) -> int | None:
        name = self._sources.find_header(spelling, includer)
        if name is None:
            return None
        path = self._sources.path(name)
        index = self._indices.setdefault(path.resolve() if path else Path(name), len(self._names))
        if index == len(self._names):
            self._names.append(name)
        return index

    def _rewritten(self, text: str, includer: str | None) -> str:
        def rewrite(match: re.Match[str]) -> str:
            index = self._index(match[2], includer)
            return match[0] if index is None else f'{match[1]}"opspec-header-{index}"'

        return _LITERAL.sub(rewrite, text)

    def _read_pending(self) -> None:
        while len(self._texts) < len(self._names):
            name = self._names[len(self._texts)]
            self._texts.append(f'#line 1 "/{name}"\n{self._rewritten(self._sources.text(name) or "", name)}\n')

    def follow_macros(self, compile: Callable[[str, Mapping[str, str]], object]) -> None:
        """Find the headers of `#include MACRO`. Only the compiler knows them, so it is made to print their names."""
        while any(_COMPUTED.search(text) for text in (self.source, *self._texts)):
            source, *texts = (_reporting(text, at) for at, text in enumerate((self.source, *self._texts)))
            log, known = "", len(self._aliases)
            try:
                compile(f"{_STRINGIFY}{source}\n#error only the names are wanted\n", self._headers(texts))
            except CompileError as error:
                log = str(error)
            for at, spelling in _REPORTED.findall(log):
                self._alias(spelling, self._names[int(at) - 1] if int(at) else None)
            if len(self._aliases) == known:
                return
            self._read_pending()

    def _alias(self, spelling: str, includer: str | None) -> None:
        index = self._index(spelling, includer)
        if index is not None and (other := self._aliases.setdefault(spelling[1:-1], index)) != index:
            first, second = (self._sources.path(self._names[at]) for at in (other, index))
            raise CompileError(f"Through macros, #include {spelling} stands for both {first} and {second}. Rename one.")


def _reporting(text: str, at: int) -> str:
    return _COMPUTED.sub(lambda m: f'#pragma message("opspec-include {at} " OPSPEC_TEXT({m[1]}))\n{m[0]}', text)
