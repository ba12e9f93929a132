import pytest

from opspec import CompileError
from opspec.codegen.architecture import canonical, serves


@pytest.mark.parametrize(
    "written, name",
    [("8.6", "sm_86"), (" SM_90 ", "sm_90a"), ("100", "sm_100a"), ("10.0f", "sm_100f"), ("compute_120", "sm_120a")],
)
def test_an_architecture_is_read_as_people_write_it(written, name):
    assert canonical(written) == name


@pytest.mark.parametrize("written", ["sm_70", "sm_89a", "sm_90f", "9", "H100", 90])
def test_what_no_gpu_would_ask_for_is_refused(written):
    with pytest.raises(CompileError):
        canonical(written)


def test_a_family_build_serves_its_own_gpu_and_later_ones_of_the_family():
    gpus = ("sm_90a", "sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a")
    served = {
        built: [gpu for gpu in gpus if serves(built, gpu)] for built in ("sm_100", "sm_100f", "sm_103f", "sm_120f")
    }
    assert list(served.values()) == [["sm_100a"], ["sm_100a", "sm_103a"], ["sm_103a"], ["sm_120a", "sm_121a"]]
