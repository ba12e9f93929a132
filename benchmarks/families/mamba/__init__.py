"""Mamba-2's scans and steps, and the rest of its layer."""

from benchmarks.families.mamba import layer_ops, mixer, selective, ssd, ssd_training

CASES = [*ssd.CASES, *ssd_training.CASES, *selective.CASES, *layer_ops.CASES, *mixer.CASES]
