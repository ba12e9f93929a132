import numpy as np
import pytest

from opspec.errors import ArgumentError
from opspec.runtime import sim
from tests.probes import catalogue, launch, tensor_maps
from tests.probes.record import digest, exact_probes, recorded


@pytest.mark.parametrize("probe", exact_probes(), ids=lambda probe: probe.name)
def test_the_simulator_writes_the_bytes_that_the_gpu_wrote(probe):
    assert recorded()[probe.name].tobytes() == digest(launch.simulate(probe)).tobytes()


@pytest.mark.parametrize("probe", list(catalogue.rounding_probes()), ids=lambda probe: probe.name)
def test_products_round_nearly_as_on_the_gpu(probe):
    expected = recorded()[probe.name].view(np.float32)
    result = launch.simulate(probe).view(np.float32)
    assert np.abs(result - expected).max() <= np.spacing(np.abs(expected).max())


def test_tensor_maps_are_refused_where_the_driver_refuses_them():
    assert tensor_maps.refusals(sim.encode_tensor_map, 1 << 40) == recorded()["refused maps"]


def test_a_refused_tensor_map_names_the_rule():
    with pytest.raises(ArgumentError, match=r"no wider than the swizzle.*box \(8, 64\), swizzle 64"):
        sim.encode_tensor_map(0, 2, (64, 64), (128,), (8, 64), 64)
    with pytest.raises(ArgumentError, match="1 to 5 axes"):
        sim.encode_tensor_map(0, 2, (8,) * 6, (16,) * 5, (8,) * 6, 0)
