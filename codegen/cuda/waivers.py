"""Carries the comments that waive the simulator's findings, such as `// opspec: ignore[race]`, into the PTX."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_COMMENT = re.compile(r"(?://|/\*).*?opspec:\s*ignore\b(?:\[([^\]]*)\])?")
_LINE = re.compile(r'\s*#\s*line\s+(\d+)(?:\s+"([^"]*)")?')


def _waivers(name: str, text: str) -> Iterator[str]:
    number = 0
    for line in text.split("\n") if "opspec:" in text else ():
        number += 1
        if directive := _LINE.match(line):
            name, number = directive[2] or name, int(directive[1]) - 1
        elif comment := _COMMENT.search(line):
            kinds = "*" if comment[1] is None else "".join(comment[1].split())
            yield f"// opspec: ignore[{kinds}] at {name}:{number}\n"


def with_waivers(ptx: str, texts: Iterable[tuple[str, str]]) -> str:
    """`texts` are the named sources that NVRTC was handed. The PTX names those that it read from disk itself."""
    paths = map(Path, re.findall(r'\.file\s+\d+\s+"([^"]*)"', ptx))
    read = [(str(path), path.read_text(errors="replace")) for path in paths if path.is_file()]
    return ptx + "".join(dict.fromkeys(line for name, text in (*texts, *read) for line in _waivers(name, text)))
