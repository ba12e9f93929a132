from benchmarks.families.token_merging import merge, quickmerge, similarity

CASES = [*similarity.CASES, *merge.CASES, *quickmerge.CASES]
