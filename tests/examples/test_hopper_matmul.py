import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

matmul = runpy.run_path(str(Path(__file__).parents[2] / "examples/hopper_matmul/matmul.py"))["matmul"]


@pytest.mark.parametrize(
    ("dtype", "pins"),
    [
        (np.float16, {"variant": "hopper", "TILE_N": 128, "STAGES": 2}),
        (ml_dtypes.bfloat16, {"variant": "hopper"}),
        (np.float16, {"variant": "plain"}),
    ],
)
def test_products_of_small_integers_are_exact_across_tile_edges(dtype, pins):
    generator = np.random.default_rng(0)
    a, b = generator.integers(-2, 3, (130, 328)), generator.integers(-2, 3, (328, 264))
    if pins["variant"] == "hopper" and "wgmma" not in matmul.source(a.astype(dtype), b.astype(dtype)):
        pytest.skip("needs a Hopper GPU or the simulator")
    c = matmul.specialize(**pins)(a.astype(dtype), b.astype(dtype))
    assert (c == (a @ b).astype(dtype)).all()
