"""Every probe gives on the simulator what it gave on a GPU."""

import numpy as np
import pytest

from opspec.runtime import sim
from tests.runtime.sim.hardware import record
from tests.runtime.sim.hardware.operands import FLOATS
from tests.runtime.sim.hardware.probes import BLOCK, CASES, PROBES
from tests.runtime.sim.kernels import extents


@pytest.fixture(scope="module")
def recording():
    return record.read()


def simulate(probe, cases):
    inputs, outputs, memory = probe.inputs(cases), np.zeros((len(probe.results), cases), np.uint64), sim.Memory()
    params = [np.uint64(memory.map("", array, "inout")).tobytes() for array in (inputs, outputs)]
    sim.launch(sim.load(probe.ptx(cases)), "probe", extents(cases // BLOCK), extents(BLOCK), 0, params, memory)
    return outputs


def agree(kind, bound, got, recorded):
    """Compare bits, or within a bound. A float64 NaN's payload depends on the host's processor, and is not compared."""
    equal, name = got == recorded, kind.removesuffix("x2")
    if not bound and kind != "f64":
        return equal
    relative, absolute = bound or (0, 0)
    size = 4 if kind.endswith("x2") else np.dtype(FLOATS[name]).itemsize
    with np.errstate(all="ignore"):
        a, b = (x.astype(f"u{size}").view(FLOATS[name]).astype(np.float64).reshape(len(x), -1) for x in (got, recorded))
        near = (np.abs(a - b) <= relative * np.abs(b) + absolute) & np.isfinite(b) & bool(bound)
    return equal | (near | np.isinf(a) & (a == b) | np.isnan(a) & np.isnan(b)).all(axis=1)


def differences(name, recorded):
    probe, cases = PROBES[name], recorded.shape[1]
    inputs, found = probe.inputs(cases), []
    for number, (kind, got, expected) in enumerate(zip(probe.results, simulate(probe, cases), recorded, strict=True)):
        for case in np.flatnonzero(~agree(kind, probe.bound, got, expected)):
            operands = " ".join(f"{value:x}" for value in inputs[:, case])
            found.append(f"{name} of {operands}: d{number} is {got[case]:x}, but the GPU gave {expected[case]:x}")
    return found


@pytest.mark.parametrize("mnemonic", sorted({name.partition(".")[0] for name in PROBES}))
def test_the_simulator_agrees_with_the_recording(mnemonic, recording):
    names = [name for name in PROBES if name.partition(".")[0] == mnemonic]
    assert [line for name in names for line in differences(name, recording[name])[:3]] == []


def test_one_wrong_bit_is_noticed(recording):
    recorded = recording["fma.rn.f32"].copy()
    recorded[0, -1] ^= 1
    assert len(differences("fma.rn.f32", recorded)) == 1


@pytest.mark.gpu
def test_the_simulator_agrees_with_this_gpu():
    _, results = record.record(4 * CASES)
    if not results:
        pytest.skip("the probes need sm_90 or later")
    assert results.keys() == PROBES.keys()
    assert [line for name, values in results.items() for line in differences(name, values)[:3]] == []
