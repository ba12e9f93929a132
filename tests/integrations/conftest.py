import pytest

from opspec.ops import ssd_scan
from opspec.ops.mamba.ssd_backward import ssd_scan_backward


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where the tensors live. On the CPU the kernels run on the simulator."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    if request.param == "cpu":
        monkeypatch.setenv("OPSPEC_BACKEND", "sim")
        # The scan's chunked kernels take seconds each to compile, and have tests of their own.
        for module, op in (("_mixer", ssd_scan), ("_mixer", ssd_scan_backward), ("mamba_ssm", ssd_scan)):
            monkeypatch.setattr(f"opspec.integrations.{module}.{op.__name__}", op.specialize(variant="portable"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return request.param
