from benchmarks.families.fp8 import blocks, groups

CASES = [*blocks.CASES, *groups.CASES]
