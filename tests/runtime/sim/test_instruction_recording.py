"""Every form of an instruction gives on the simulator what it gave on a GPU."""

import numpy as np
import pytest

from tests.probes import launch
from tests.probes.forms import CASES, FORMS
from tests.probes.operands import FLOATS
from tests.probes.record import recorded as recording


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


def differences(name, output):
    form = FORMS[name]
    recorded = output.view(np.uint64).reshape(len(form.results), -1)
    probe, found = form.probe(name, recorded.shape[1]), []
    simulated = launch.simulate(probe).view(np.uint64).reshape(recorded.shape)
    for number, (kind, got, expected) in enumerate(zip(form.results, simulated, recorded, strict=True)):
        for case in np.flatnonzero(~agree(kind, form.bound, got, expected)):
            operands = " ".join(f"{value:x}" for value in probe.data[:, case])
            found.append(f"{name} of {operands}: d{number} is {got[case]:x}, but the GPU gave {expected[case]:x}")
    return found


@pytest.mark.parametrize("mnemonic", sorted({name.partition(".")[0] for name in FORMS}))
def test_the_simulator_agrees_with_the_recording(mnemonic):
    names = [name for name in FORMS if name.partition(".")[0] == mnemonic]
    assert [line for name in names for line in differences(name, recording()[name])[:3]] == []


def test_one_wrong_bit_is_noticed():
    recorded = recording()["fma.rn.f32"].copy()
    recorded[-8] ^= 1
    assert len(differences("fma.rn.f32", recorded)) == 1


@pytest.mark.gpu
def test_the_simulator_agrees_with_this_gpu():
    if launch.hopper() is None:
        pytest.skip("needs a Hopper GPU")
    outputs = {name: launch.run_on_gpu(form.probe(name, 4 * CASES)) for name, form in FORMS.items()}
    assert [line for name, output in outputs.items() for line in differences(name, output)[:3]] == []
