"""Plain Triton kernels, as peers for the ops that are bound by memory.

Each does the op's usual case in f32, for the layouts in the benchmark, as someone would write it for one model. None
has the op's options, or its care for NaN, overflow and misaligned arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any


def tiled(*configurations: dict[str, int]) -> Callable[[Callable[..., Any]], Callable[..., list[Callable[[], Any]]]]:
    """Make a launcher return one call for each configuration. The benchmark checks them all, and times the fastest."""
    return lambda launch: (
        lambda *arguments, **options: [partial(launch, *arguments, **options, **tile) for tile in configurations]
    )
