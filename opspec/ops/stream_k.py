"""The declaration's side of templates/lib/stream_k.cuh, which fills a grid's last wave of blocks."""

from opspec.spec.arguments import Tensor
from opspec.spec.expr import Size, minimum
from opspec.spec.formats import u32
from opspec.spec.symbols import SM_COUNT


def cuts(jobs: Size) -> Size:
    """How many jobs are run as two blocks."""
    return minimum(jobs, SM_COUNT)


def counters(jobs: Size) -> dict[str, Tensor]:
    return {"semaphores": Tensor(u32, 1 + cuts(jobs), fill=0)}
