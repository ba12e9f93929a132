"""Whatever goes stale on a GPU is a fault in the simulator."""

import pytest

from opspec.runtime import sim
from tests.probes import launch, litmus
from tests.probes.record import recorded, stale_values

each_test = pytest.mark.parametrize(
    ("probe", "verdict"), [pytest.param(*item, id=item[0].name) for item in litmus.tests()]
)


def simulated_verdict(probe):
    notes = []
    try:
        output = launch.simulate(litmus.sized(probe, pairs=2, rounds=2), schedule=sim.Schedule(notes=notes))
    except sim.Fault as fault:
        assert fault.kind in ("race", "stale")
        return "fault"
    assert litmus.wrong_values(output) == 0
    return "note" if notes else "ok"


@each_test
def test_the_simulator_faults_wherever_the_recorded_gpu_went_stale(probe, verdict):
    assert simulated_verdict(probe) == verdict
    assert verdict == "fault" or recorded()[probe.name] == 0


def test_the_litmus_tests_can_show_a_stale_value():
    assert recorded()["litmus: no acquire"] > 0


@each_test
@pytest.mark.gpu
def test_the_simulator_faults_wherever_this_gpu_goes_stale(probe, verdict):
    if launch.hopper() is None:
        pytest.skip("needs a Hopper GPU")
    assert verdict == "fault" or stale_values(probe) == 0
