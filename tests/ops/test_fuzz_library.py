"""A seeded sample of every library op. `opspec fuzz --time` covers the rest."""

import pytest

from opspec.testing import fuzz
from opspec.testing.specialisations import Sampler
from opspec.testing.targets import library

each_op = pytest.mark.parametrize("op", library(), ids=lambda op: op.__name__)


def fuzz_every_variant(op, backend, examples, archs):
    """Each variant runs on the first of the architectures that has it."""
    declaration = op._declaration
    for variant in declaration.variants:
        having = [arch for arch in archs if Sampler(declaration, variant, arch, (8,), {}, seed=0).take()]
        assert having, f"no call reaches {variant.name}"
        report = fuzz(op.specialize(variant=variant.name), examples=examples, backend=backend, arch=having[0])
        assert report.variants[variant.name] > 0


@each_op
def test_every_variant_matches_the_reference_on_the_simulator(op):
    fuzz_every_variant(op, "sim", 8, ("sm_90a", "sm_80", "sm_75", "sm_120"))


@each_op
@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, "sm_75"])
def test_the_gpu_matches_the_reference_and_the_simulator(op, arch):
    fuzz(op, examples=24, backend="both", arch=arch)
