from benchmarks.families.token_merging import backward, merge, padding, quickmerge, similarity

CASES = [*similarity.CASES, *merge.CASES, *quickmerge.CASES, *padding.CASES, *backward.CASES]
