"""Which blocks of a grid run, and in what order. The blocks of a cluster stay together, by rank."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

Extents = tuple[int, int, int]
_SHUFFLED_CLUSTERS = 1 << 16


def coordinates(linear: int, extents: Extents) -> Extents:
    return linear % extents[0], linear // extents[0] % extents[1], linear // (extents[0] * extents[1])


class BlockOrder:
    """A block's place is its position in this order. With `sample`, only the grid's corners have one."""

    def __init__(self, grid: Extents, cluster: Extents, seed: int | None, sample: bool) -> None:
        self.grid, self.cluster, self.cluster_size = grid, cluster, math.prod(cluster)
        self.clusters = grid[0] // cluster[0], grid[1] // cluster[1], grid[2] // cluster[2]
        count = math.prod(self.clusters)
        self._cluster_at = _shuffle(count, seed)
        if sample and count:
            x, y, _ = self.clusters
            corners = sorted({0, x - 1, x * y - x, count - x * y, max(count - 2, 0), count - 1})
            self._cluster_at, count = corners.__getitem__, len(corners)
        self.count = count * self.cluster_size

    def block_at(self, place: int) -> int:
        """Return the linear index of the block at a place."""
        if self.cluster_size == 1:
            return self._cluster_at(place)
        outer = coordinates(self._cluster_at(place // self.cluster_size), self.clusters)
        inner = coordinates(place % self.cluster_size, self.cluster)
        x, y, z = (a * size + b for a, size, b in zip(outer, self.cluster, inner, strict=True))
        return x + self.grid[0] * (y + self.grid[1] * z)


def _shuffle(count: int, seed: int | None) -> Callable[[int], int]:
    if seed is None:
        return lambda place: place
    generator = random.Random(seed)
    if count <= _SHUFFLED_CLUSTERS:
        return generator.sample(range(count), count).__getitem__
    step, start = generator.randrange(count), generator.randrange(count)
    while math.gcd(step, count) != 1:
        step += 1
    return lambda place: (start + place * step) % count
