"""Batches that are half padding, beside the same op on arrays that hold only the real tokens."""

from functools import partial

import torch

from benchmarks.cases import Case, Contest
from benchmarks.families.token_merging.similarity import SPREAD
from opspec import ops


def _contest(name: str, shape: tuple[int, ...], dtype: torch.dtype, *arguments: int) -> Contest:
    length = shape[-2] // 2
    x = torch.randn(shape, dtype=dtype, device="cuda").mul_(SPREAD)
    x[..., length:, :] = torch.nan
    real, lengths = x[..., :length, :].contiguous(), torch.full((shape[-3],), length, device="cuda")
    ours = partial(getattr(ops, name), x, *arguments, lengths=lengths)
    unpadded = partial(getattr(ops, name), real, *arguments)

    def check() -> None:
        found, expected = (run()[1] if name == "quickmerge" else run() for run in (ours, unpadded))  # its labels
        torch.testing.assert_close(found[tuple(map(slice, expected.shape))], expected)

    written = ours()[0].nbytes if name == "quickmerge" else ours().nbytes
    return Contest(ours, check, {}, real.nbytes + written, yardsticks={"opspec, unpadded": unpadded})


CASES = [
    Case(name, f"{label}, half padding", "extra", partial(_contest, name, *arguments))
    for name, label, *arguments in (
        ("attention_entropy", "bf16 [4, 8, 4096, 768]", (4, 8, 4096, 768), torch.bfloat16),
        ("cosine_similarity", "bf16 [32, 2048, 768]", (32, 2048, 768), torch.bfloat16),
        ("quickmerge", "f32 [12, 32, 512, 384] into 98", (12, 32, 512, 384), torch.float32, 98),
    )
]
