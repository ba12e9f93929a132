import pytest

from tests.probes import launch
from tests.probes.record import exact_probes

WITH_A_FORMULA = [pytest.param(probe, id=probe.name) for probe in exact_probes() if probe.expected is not None]


def check(probe, output):
    expected = probe.expected.ravel()
    assert (output[: expected.nbytes].view(expected.dtype) == expected).all()


@pytest.mark.parametrize("probe", WITH_A_FORMULA)
def test_a_block_computes_what_numpy_does_on_the_simulator(probe):
    check(probe, launch.simulate(probe))


@pytest.mark.gpu
@pytest.mark.parametrize("probe", WITH_A_FORMULA)
def test_a_block_computes_what_numpy_does_on_the_gpu(probe):
    if launch.hopper() is None:
        pytest.skip("needs a Hopper GPU")
    check(probe, launch.run_on_gpu(probe))
