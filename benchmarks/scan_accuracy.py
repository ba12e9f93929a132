"""The errors of `ssd_scan`'s bf16 gradients against f64, over `mamba_ssm`'s: python -m benchmarks.scan_accuracy

The gradients of A, D and dt_bias have one number for each head, so one draw of the inputs says little about them. The
exit status is 1 if, over all draws together, some error is above the limit.
"""

import argparse
import sys
from typing import Any

import torch

from benchmarks.families.mamba.ssd import MOST_ERROR_OVER_MAMBA
from benchmarks.families.mamba.ssd_training import mamba_scan
from opspec.ops import ssd_scan
from tests.ops.mamba.ssd_oracle import arguments, exact_gradients, gradient_errors, gradients

# The tokens, a factor on the usual A, and the optional inputs.
REGIMES: dict[str, tuple[int, float, dict[str, Any]]] = {
    "L 4096": (4096, 1.0, {}),
    "L 65536": (65536, 1.0, {}),
    "L 4096, heads that barely decay": (4096, 1e-4, {}),
    "L 4096, heads that decay at once": (4096, 1e4, {}),
    "L 4096, gated": (4096, 1.0, {"gated": True}),
    "L 4096, gated, heads that barely decay": (4096, 1e-4, {"gated": True}),
    "L 4096, gated, heads that decay at once": (4096, 1e4, {"gated": True}),
    "L 4096, from an initial state": (4096, 1.0, {"resumed": True}),
}
HEADS = 8


def draw_errors(length: int, factor: float, options: dict[str, Any]) -> dict[str, list[float]]:
    """Each gradient's relative error: ours, then mamba_ssm's."""
    a = arguments(1, length, HEADS, **options)
    a["A"] *= factor
    grad_y = torch.randn_like(a["x"])
    expected = exact_gradients(a, grad_y)
    ours, theirs = (gradient_errors(gradients(scan, a, grad_y), expected) for scan in (ssd_scan, mamba_scan(a)))
    return {name: [ours[name], theirs[name]] for name in ours}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=16)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and a build of torch for CUDA")
    torch.manual_seed(0)
    failed = False
    for regime, settings in REGIMES.items():
        draws = [draw_errors(*settings) for _ in range(options.draws)]
        print(regime)
        for name in draws[0]:
            ours, theirs = torch.tensor([draw[name] for draw in draws], dtype=torch.float64).T
            together, alone = float(ours.norm() / theirs.norm()), ours / theirs
            failed |= not together <= MOST_ERROR_OVER_MAMBA
            print(
                f"  {name:13} {ours.square().mean().sqrt():.1e}, {together:.2f} × mamba_ssm's; "
                f"{alone.min():.2f} to {alone.max():.2f} × in one draw",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
