"""Tensor maps at and just past each of the driver's limits."""

from opspec.errors import ArgumentError

GOOD = {"offset": 0, "itemsize": 2, "shape": (64, 64), "strides": (128,), "box": (8, 8), "swizzle": 0}

CHANGES = [
    {},
    *({"offset": offset} for offset in (8, 16)),
    *({"offset": 16, "swizzle": swizzle} for swizzle in (32, 128)),
    *({"shape": (rows, 64)} for rows in (0, 1, 2**32, 2**32 + 1)),
    *({"shape": (64, columns)} for columns in (0, 1, 3, 100)),
    *({"strides": (stride,)} for stride in (0, 16, 136, 2**40 - 16, 2**40)),
    *({"box": (rows, 8)} for rows in (0, 100, 256, 257)),
    *({"box": (8, columns)} for columns in (0, 4, 12, 24, 256, 264)),
    *({"box": (8, columns), "swizzle": swizzle} for swizzle in (32, 64, 128) for columns in (8, 16, 24, 64, 72)),
    *({"box": (rows, 256), "itemsize": 4} for rows in (128, 227, 228, 229, 256)),
    *({"shape": (2,) * n + (64,), "strides": (128,) * n, "box": (1,) * n + (8,)} for n in (0, 4)),
]


def refusals(encode, address):
    """List the changes to a good map that this encoder refuses."""
    refused = []
    for change in CHANGES:
        offset, *layout = (GOOD | change).values()
        try:
            encode(address + offset, *layout)
        except ArgumentError:
            refused.append(str(change))
    return refused
