"""Token merging, as in QuickMerge++."""
