"""Carry each template's file and line through Jinja into the CUDA.

Before Jinja compiles a template, its literal text gets a marker at the end of every line. Markers travel with the text
through loops, macros and includes, and are taken out of the result, which leaves an origin for each line.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

_MARKER = re.compile("\ue000([^\ue001]*):(\\d+)\ue001")
# A macro that ends in a brace, with more code after it, gave an initialiser. That belongs to the line that called it.
_INITIALISER_MARKER = re.compile(rf"(?<=\}}){_MARKER.pattern}(?=\s*[^\s\ue000])")
_HEADER_EDGE = re.compile("\ue002([^\ue003]*)\ue003")  # opens the named header, or closes the last one opened


@dataclass(frozen=True)
class Line:
    text: str
    file: str | None
    number: int
    origins: tuple[tuple[str, int], ...] = ()  # each file and line that went into it, as a macro's and its caller's


class LineMarkers(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        name = stream.name or ""
        is_header = name.endswith(".cuh") or (name.startswith("lib/") and name.endswith(".cuh.j2"))
        if is_header:
            yield Token(1, "data", f"\ue002{name}\ue003")
        for token in stream:
            yield Token(token.lineno, "data", _mark(token, name)) if token.type == "data" else token
        if is_header:
            yield Token(stream.current.lineno, "data", "\ue002\ue003")


def _mark(token: Token, name: str) -> str:
    *lines, rest = token.value.split("\n")
    marked = [
        f"{line}\ue000{name}:{token.lineno + index}\ue001" if line or index == 0 else line
        for index, line in enumerate(lines)
    ]
    if rest.endswith((";", "{", "}")):  # a statement whose newline a `{%-` took, as at the end of a macro
        rest += f"\ue000{name}:{token.lineno + len(lines)}\ue001"
    return "\n".join([*marked, rest])


def _each_header_once(rendered: str) -> str:
    first, *parts = _HEADER_EDGE.split(rendered)
    kept, seen, repeats = [first], set(), []
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        if name:
            repeats.append(name in seen)
            seen.add(name)
        else:
            repeats.pop()
        if not any(repeats):
            kept.append(text)
    return "".join(kept)


def split_lines(rendered: str) -> Iterator[Line]:
    """Yield the lines of rendered text with their origins, with no run of blank lines."""
    after_blank = True
    for raw in _each_header_once(rendered).split("\n"):
        marker, text = _MARKER.search(_INITIALISER_MARKER.sub("", raw)), _MARKER.sub("", raw).rstrip()
        origins = tuple((file, int(number)) for file, number in _MARKER.findall(raw))
        if text:
            yield Line(text, marker[1], int(marker[2]), origins) if marker else Line(text, None, 0, origins)
        elif not after_blank:
            yield Line("", None, 0)
        after_blank = not text


def with_directives(lines: Iterable[Line]) -> str:
    """Join the lines with `#line` wherever the origin jumps.

    Names start with a slash, since NVRTC would put the working directory in front of a relative one.
    """
    out: list[str] = []
    file: str | None = None
    number = 0
    for line in lines:
        number += 1
        if line.file is not None and (line.file, line.number) != (file, number) and not (out and out[-1][-1:] == "\\"):
            file, number = line.file, line.number
            out.append(f'#line {number} "/{file}"')
        out.append(line.text)
    return "\n".join(out) + "\n"
