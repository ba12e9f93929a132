"""Runs threads: their registers, divergence and scheduling. It knows no memory, and no instruction but transfers."""
