"""Mamba-2's scans and steps."""

from benchmarks.families.mamba import selective, ssd

CASES = [*ssd.CASES, *selective.CASES]
