"""Mamba-2's scans and steps, and the rest of its layer."""

from benchmarks.families.mamba import layer_ops, mixer, selective, serving, ssd, ssd_training

CASES = [*ssd.CASES, *ssd_training.CASES, *selective.CASES, *serving.CASES, *layer_ops.CASES, *mixer.CASES]
