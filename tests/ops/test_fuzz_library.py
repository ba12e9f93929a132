"""A seeded sample of every library op. `opspec fuzz --time` covers the rest."""

import pytest

from opspec.ops import causal_conv1d_step, selective_scan, ssd_scan
from opspec.spec.expr import evaluate
from opspec.testing import fuzz, regimes
from opspec.testing.fuzz_target import FuzzTarget
from opspec.testing.search import Options, samplers, search
from opspec.testing.subjects import forward_of
from opspec.testing.targets import library

# A backward that has no reference is checked with its forward.
each_op = pytest.mark.parametrize("op", [op for op in library() if not forward_of(op)], ids=lambda op: op.__name__)


@each_op
def test_every_variant_matches_the_reference_on_the_simulator(op):
    """Each variant runs on the first of the architectures that has it."""
    launched, forwards = set(), [variant.name for variant in op._declaration.variants]
    for fuzz_target in (FuzzTarget("sim", arch) for arch in ("sm_90a", "sm_80", "sm_75", "sm_120")):
        here = {name for name, sampler in samplers(op, Options(fuzz_target)) if name not in launched and sampler.take()}
        for place, name in enumerate(sorted(here)):
            # Each of a backward's variants follows one forward, which saves compiling them all again.
            pinned = op.specialize(variant=forwards[-place % len(forwards)]) if "." in name else op
            report = search(pinned, Options(fuzz_target, examples=8, only=[name]))
            assert report.passes(), report.failure or report.unchecked
            assert report.variants[name] > 0
        launched |= here
    assert launched == dict(samplers(op, Options(fuzz_target))).keys()


@pytest.mark.parametrize("op", [ssd_scan, selective_scan], ids=lambda op: op.__name__)
def test_a_full_run_cuts_each_split_scan_into_three_parts_or_more(op):
    tried = 0
    for _, sampler in samplers(op, Options(FuzzTarget("sim", "sm_90a"))):
        defined = [(*sampler.variant.define.items(), *kernel.define.items()) for kernel in sampler.variant.kernels]
        counts = [n for items in defined for name, n in items if name in ("PARTS", "SEGMENTS", "CUTS")]
        if counts := [count for count in counts if not isinstance(count, int) and not sampler.gradient]:
            space, tried = sampler.planned()[0].sizes, tried + 1
            long = [goal.sizes for goal in regimes.large(space) if goal.reason and goal.sizes["LENGTH"] > 128]
            assert max(evaluate(space.settled(counts[-1]), sizes) for sizes in long) >= 3, sampler.variant.name
    assert tried >= 2


@each_op
@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, "sm_75"])
def test_the_gpu_matches_the_reference_and_the_simulator(op, arch):
    fuzz(op, examples=24, backend="both", arch=arch)


def test_the_search_for_overflow_pads_the_rows_that_a_variant_needs_aligned():
    narrowed = {"STATE": ["f16"], "T": ["f32"], "slots": [True], "KEPT": [3], "WIDTH": [3]}
    report = search(
        causal_conv1d_step, Options(FuzzTarget("sim", "sm_90a"), 32, narrowed=narrowed, only=["vectorised"])
    )
    assert report.passes(strict=True), report.notes
