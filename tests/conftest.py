import os
import sys

import pytest

from opspec.runtime.gpu import device


def pytest_collection_modifyitems(items):
    """The library's fuzzing goes first: one of its tests takes minutes, and would keep a worker waiting if last."""
    items.sort(key=lambda item: item.path.name != "test_fuzz_library.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := device.absence()):
        pytest.skip(f"needs a GPU, but {reason}")


@pytest.fixture(autouse=True)
def _give_back_gpu_memory():
    """torch keeps what a large test freed, which would starve other workers and the commands that tests start."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests compile from scratch and leave the user's cache alone, unless OPSPEC_CACHE_DIR names one."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        if "OPSPEC_CACHE_DIR" not in os.environ:
            patch.setenv("OPSPEC_CACHE_DIR", str((folder.parent if "popen-gw" in folder.name else folder) / "kernels"))
        yield
