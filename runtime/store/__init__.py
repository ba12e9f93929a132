"""What outlives a call: compiled kernels in memory and on disk, and recorded workloads."""
