"""The simulator: a backend that interprets PTX with NumPy."""
