import numpy as np
import pytest

import opspec
from examples.axpy.axpy import axpy


def test_a_subclass_of_masked_array_is_refused():
    class Readings(np.ma.MaskedArray):
        pass

    x = np.ones(2, "f4")
    with pytest.raises(opspec.ArgumentError, match="y is a masked array"):
        axpy(x, Readings(x, mask=[True, False]))
