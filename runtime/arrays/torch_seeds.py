"""Keys for `seed=None` that come from torch's generators, so that `manual_seed` and checkpointing repeat the draws."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opspec.runtime.arrays.library import fresh_key


class TensorKey:
    """A key that is drawn on the device, as it must be in a traced or captured graph. The kernel reads it there."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @classmethod
    def draw(cls, device: Any) -> "TensorKey":
        return cls(torch.randint(0, 2**63 - 1, (), dtype=torch.int64, device=device))

    def words(self) -> tuple[int, int]:
        """A kernel from a bundle that predates such keys takes the address as a request for fresh draws."""
        return (int(self.tensor), 0) if self.tensor.is_cpu else (fresh_key(), self.tensor.data_ptr())


@functools.cache
def key_drawer(device: int) -> Callable[[], int]:
    """Return a function that takes one step of a GPU's generator, on the host. Its offset counts in fours.

    The multiplier keeps the keys of nearby seeds apart, and ours from torch's own key, which is the seed.
    """
    generator = torch.cuda.default_generators[device]
    get_offset, set_offset, initial_seed = generator.get_offset, generator.set_offset, generator.initial_seed

    def next_key() -> int:
        set_offset(offset := get_offset() + 4)
        return (initial_seed() + offset * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF

    return next_key
