import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

from examples.axpy.axpy import axpy
from opspec import ArgumentError, DeviceError, Error, bf16
from opspec.runtime.gpu import device
from tests.samples.ops import update
from tests.samples.user_op import declared_in

X = np.arange(8, dtype="f4")


def test_an_op_has_its_references_name_signature_and_docstring():
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "Return a * x + y.")
    assert str(inspect.signature(axpy)) == "(x, y, a=1.0, *, out=None, stream=None)"
    assert (axpy(y=X, a=2, x=X + 1) == 3 * X + 2).all()


def test_the_reference_rounds_its_scalars_and_its_result():
    x = np.ones(1, bf16.numpy)
    assert axpy.reference(x, x, a=2**-7).dtype == bf16.numpy and axpy.reference(x, x, a=2**-9) == 1
    assert axpy.reference(X[1:2], -X[1:2], a=1 + 2**-30) == 0


def test_a_bound_call_reads_its_arrays_afresh():
    x = X.copy()
    step = axpy.bind(x, X, a=2)
    x += 1
    assert (step() == 3 * X + 2).all() and step() is step()


def test_functional_returns_new_state_and_leaves_the_old():
    state = np.ones((1, 8), "f4")
    before, after = update.functional(state, X[None])
    assert (state == 1).all() and (before == 1).all() and (after == X + 1).all()


def test_pins_accumulate_and_are_checked():
    assert "BLOCK_DIM = 128;" in axpy.specialize(BLOCK_DIM=128).specialize(variant="portable").source(X, X)
    assert axpy.specialize(BLOCK_DIM=128) is axpy.specialize(BLOCK_DIM=128)
    with pytest.raises(ArgumentError, match=r"BLOCK_DIM is 100, expected one of \(128, 256, 512\)"):
        axpy.specialize(BLOCK_DIM=100)
    with pytest.raises(ArgumentError, match="TILE cannot be pinned"):
        axpy.specialize(TILE=1)
    with pytest.raises(ArgumentError, match=r"the pinned variant even cannot take this call.*COLUMNS % 2 == 0"):
        update.specialize(variant="even")(np.ones((1, 3), "f4"), np.ones((1, 3), "f4"))


def test_ops_pickle_by_reference(tmp_path):
    for op in (axpy, axpy.specialize(BLOCK_DIM=512)):
        assert pickle.loads(pickle.dumps(op)) is op and copy.deepcopy(op) is op
    with pytest.raises(pickle.PicklingError, match="not found as"):
        pickle.dumps(declared_in(tmp_path))


def test_importing_loads_no_driver_compiler_or_framework():
    program = "import sys, opspec, opspec.ops; print(*sorted({name.split('.')[0] for name in sys.modules}))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"jinja2", "hypothesis", "ml_dtypes", "torch", "jax", "cupy", "typer", "rich"} & set(loaded)
    program = "import sys, opspec.ops; print([name for name in sys.modules if name.startswith('cuda.bindings.')])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_the_backend_is_never_swapped_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(device, "absence", lambda: "this test hides it")
    monkeypatch.setenv("OPSPEC_BACKEND", "gpu")
    with pytest.raises(DeviceError, match="OPSPEC_BACKEND is gpu, but this test hides it"):
        axpy(X, X)
    monkeypatch.setenv("OPSPEC_BACKEND", "cpu")
    with pytest.raises(Error, match="expected one of: auto, gpu, sim"):
        axpy(X, X)
    monkeypatch.delenv("OPSPEC_BACKEND")
    axpy(X, X), axpy(X, X)
    assert caplog.text.count("CPU simulator, since this test hides it") == 1
