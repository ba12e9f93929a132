"""Declare a GPU op above its NumPy reference."""
