import pytest


@pytest.fixture
def on_simulated_hopper(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("OPSPEC_BACKEND", "sim")
        monkeypatch.setenv("OPSPEC_SIM_ARCH", "sm_90a")
