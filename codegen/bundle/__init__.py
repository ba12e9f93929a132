"""Bundles: kernels that were built ahead of time, with the plans that launch them."""
