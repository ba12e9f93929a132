"""opspec's Mamba-2 kernels behind the interfaces of other libraries. These modules need torch."""
