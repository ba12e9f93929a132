"""Time an op on the GPU, and search its variants and Params."""
