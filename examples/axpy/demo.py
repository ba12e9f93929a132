"""Take the README's op from its declaration to CUDA to a result."""

from pathlib import Path

import numpy as np
from axpy import axpy

x, y = np.linspace(0, 1, 5, dtype=np.float32), np.ones(5, np.float32)
source = axpy.source(x, y)

print("The declaration:", Path(__file__).with_name("axpy.py").read_text(), sep="\n\n")
print("The CUDA, after opspec's prelude:", source[source.index("using T =") :], sep="\n\n")
print("axpy(x, y, a=2.0)           =", axpy(x, y, a=2.0))
print("axpy.reference(x, y, a=2.0) =", axpy.reference(x, y, a=2.0), end="\n\n")
