"""From a declaration and its choices to CUDA, a cubin and PTX."""
