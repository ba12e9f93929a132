"""What a benchmark case is. Each module in families/ has a list of them, named CASES."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from benchmarks import families
from benchmarks.peers import Peer, Timed

_ORDER = ("fp8", "dispatch", "token_merging", "mamba", "kv_quality")
NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


@dataclass(frozen=True)
class Contest:
    """A case with its arrays on the GPU. `check` runs first, and raises unless our result is right."""

    ours: Timed
    check: Callable[[], None]
    peers: Mapping[str, Peer]
    bytes_moved: int  # the least that any implementation must
    flops: int = 0  # on the tensor cores, as the 16-bit operations that take as long
    yardsticks: Mapping[str, Timed] = field(default_factory=dict)  # other work, timed to give a sense of scale
    facts: Mapping[str, float] = field(default_factory=dict)  # whatever else the checks measured, such as errors
    calls: int = 1  # how often each function calls its op; times are given for one


@dataclass(frozen=True)
class Bar:
    """Our speed as a multiple of a peer's or a yardstick's, of "copy" (for `bytes_moved`) or of "peak" (`flops`)."""

    against: str
    bar: float
    goal: float


@dataclass(frozen=True)
class Case:
    op: str
    label: str  # as "bf16 [32, 2048, 768]"
    kind: Literal["headline", "small", "ragged", "large", "extra"]
    prepare: Callable[[], Contest]
    bar: Bar | None = None
    clock: Literal["device", "host", "wall"] = "device"  # wall: host work that takes milliseconds
    tuning: tuple[Timed, ...] = ()  # calls of the peers that autotune, which cases share: see autotuning.py

    @property
    def name(self) -> tuple[str, str]:
        return self.op, self.label


def all_cases(only: Sequence[str] = ()) -> list[Case]:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    names.sort(key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))
    return [
        case
        for name in names
        for case in importlib.import_module(f"{families.__name__}.{name}").CASES
        if not only or {name, case.op, case.kind, f"{name}:{case.kind}"} & set(only)
    ]
