"""The small edits that benchmarks/mutation.py plants in the templates."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opspec.templates import ROOT
from opspec.testing.coverage import Line, code_lines

_OFF_BY_ONE = {"<": ("<=", "+ 1 <"), "<=": ("<", "<= 1 +"), ">": (">=", "> 1 +"), ">=": (">", "+ 1 >=")}
_SWAPS = {"+": "-", "-": "+", "*": "+", "/": "%", "%": "/", "+=": "-=", "<<": ">>", ">>": "<<"}
_SWAPS |= {"&&": "||", "||": "&&", "==": "!=", "!=": "==", "min": "max", "max": "min"}

# For each kind: what to look for, and what it may become.
EDITS: dict[str, tuple[str, Callable[[str], Sequence[str]]]] = {
    "bound": (r"(?<= )[<>]=?(?= )", _OFF_BY_ONE.__getitem__),
    "barrier": (r"(?<![\w.])[\w.]*(?:(?<!a)sync|wait|fence|barrier)\w*(?:<[^;()]*>)?\([^;{]*\);", lambda _: [";"]),
    "index": (r"(?<=[\w\])]\[)[^\[\]]*[a-z][^\[\]]*(?=\])", lambda text: [f"({text}) + 1"]),
    "operator": (r"(?<= )(?:[-+*/%]|\+=|&&|\|\||[=!]=|<<|>>)(?= )|m(?:in|ax)(?=f?\()", lambda text: [_SWAPS[text]]),
    "constant": (
        r"(?<![\w.])(?<!e-)\d+(?:\.\d*)?(?![\dx.e])",
        lambda text: [str((float if "." in text else int)(text) + 1)],
    ),
}
_NOT_CODE = re.compile(r'^\s*#.*|static_assert.*|\{\{.*?\}\}|"[^"]*"')
_ARRAY_DECLARATION = re.compile(r"^\s*(?!return|else|const auto&)[\w:<>, ]+[ *&]\w+\[[^=]*(?:;|= \{.*)\s*$")


@dataclass(frozen=True)
class Mutant:
    kind: str
    file: str
    line: int
    before: str
    after: str


def mutants(lines: Iterable[Line], seed: int) -> Iterator[Mutant]:
    """Each kind in turn, ordered by a hash of the text, so that a change elsewhere leaves the sample as it was."""
    by_kind: dict[str, list[Mutant]] = {kind: [] for kind in EDITS}
    for file, places in itertools.groupby(sorted(lines), key=lambda line: line[0]):
        text = (ROOT / file).read_text()
        originals, code = text.split("\n"), code_lines(text)
        for (_, number), (kind, (pattern, edit)) in itertools.product(places, EDITS.items()):
            before, masked = originals[number - 1], _NOT_CODE.sub(lambda match: "@" * len(match[0]), code[number - 1])
            if kind == "index" and _ARRAY_DECLARATION.match(masked):
                continue  # an extent, not an index
            for match in re.finditer(pattern, masked):
                for new in edit(before[match.start() : match.end()]):
                    after = before[: match.start()] + new + before[match.end() :]
                    by_kind[kind].append(Mutant(kind, file, number, before, after))
    repeats = Counter[str]()

    def rank(mutant: Mutant) -> bytes:
        repeats[text := f"{seed} {mutant.file} {mutant.before} {mutant.after}"] += 1
        return hashlib.sha256(f"{text} {repeats[text]}".encode()).digest()

    for group in by_kind.values():
        group.sort(key=rank)
    return filter(None, itertools.chain(*itertools.zip_longest(*by_kind.values())))
