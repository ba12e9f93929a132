"""torch.compile and jax.jit: given a declaration and a way to run it."""
