"""Mamba-2's scans and steps."""

from benchmarks.families.mamba import selective, ssd, ssd_training

CASES = [*ssd.CASES, *ssd_training.CASES, *selective.CASES]
