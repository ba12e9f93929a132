"""Launch attributes, requirements and declared strides, on host arrays: so on a GPU if there is one."""

import logging
import re

import numpy as np
import pytest

from opspec import (
    ARCH,
    ArgumentError,
    CompileError,
    Dim,
    Flag,
    Kernel,
    Maybe,
    Operation,
    SpecError,
    Tensor,
    Variant,
    aligned,
    f32,
    given,
    op,
    where,
)
from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.call.checks import match_shapes
from tests.commands import build
from tests.samples.launching import (
    ALL,
    OUT,
    N,
    X,
    column_major,
    copy_by_fours,
    kernel,
    subtract_total,
    swap_blocks,
    two_passes,
)

X128 = np.arange(128, dtype="f4")


def misaligned(values):
    room = aligned_empty((len(values) + 2,), f32)
    room[...], room[1:-1] = -1, values
    return room, room[1:-1]


def assert_right():
    assert swap_blocks(X128)[::32].tolist() == [32, 0, 96, 64]
    assert (subtract_total(np.ones(100, "i4")) == -99).all()
    assert (two_passes(X128) == 256 - 2 * X128).all()


def test_clusters_cooperative_grids_and_dependent_launches_run():
    assert_right()


@pytest.mark.parametrize(("arch", "restricted"), [("sm_80", [True, True]), ("sm_90a", [True, False])])
def test_the_arrays_of_a_dependent_launch_are_not_restrict(arch, restricted):
    signatures = re.findall(r"two_passes_\d\w*\([^)]*\)", two_passes.source(X128, arch=arch))
    assert ["__restrict__" in signature for signature in signatures] == restricted


def test_a_bundle_keeps_the_launch_attributes(tmp_path, monkeypatch):
    build("tests.samples.launching", "--arch", "sm_90a", out=tmp_path)
    monkeypatch.setenv("OPSPEC_BUNDLE", str(tmp_path))
    monkeypatch.setenv("OPSPEC_JIT", "0")
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path / "empty"))
    for one in ALL:
        one._runner.forget()
    assert_right()


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: swap_blocks(X128[:96]), "is 3, which is not a multiple of the cluster's 2 blocks"),
        (lambda: subtract_total(np.ones(2**20, "i4")), "its 32768 blocks must all be resident, but this GPU holds"),
        (
            lambda: swap_blocks.source(X128, arch="sm_80"),
            "it has clusters: it needs ARCH >= 90, but this call is for sm_80",
        ),
        (lambda: copy_by_fours(X128[:6]), "it needs N % 4 == 0"),
    ],
)
def test_a_call_that_cannot_be_launched_is_refused(call, words):
    with pytest.raises(ArgumentError, match=words):
        call()


def test_a_cluster_on_an_older_gpu_says_what_to_declare():
    careless = op(inputs=X, outputs=OUT, kernels=[kernel("swap", cluster=2)])(swap_blocks.__wrapped__)
    with pytest.raises(CompileError, match=r"uses clusters, which sm_80 lacks\. Put ARCH >= 90 into `requires`"):
        careless.source(X128, arch="sm_80")


def test_misaligned_arrays_get_aligned_copies_and_the_log_says_so_once(caplog):
    fresh, (_, x), (room, out) = Operation(copy_by_fours._declaration), misaligned(X128), misaligned(0 * X128)
    with caplog.at_level(logging.INFO, "opspec"):
        for _ in range(2):
            fresh(x, out=out)
    assert room.tolist() == [-1, *X128, -1]
    assert [message for message in caplog.messages if "copied" in message] == [
        f"copy_by_fours: {name} is copied: it is misaligned, and the op requires {name}.address % 16 == 0."
        for name in ("x", "out")
    ]


def test_the_log_names_the_strides_that_need_a_copy(caplog):
    with caplog.at_level(logging.INFO, "opspec"):
        Operation(two_passes._declaration)(X128[::2])
    assert (
        "two_passes: x is copied: it has the strides (2,), and the kernel needs dense, row-major elements."
        in caplog.messages
    )


def test_an_output_has_its_declared_strides_and_the_callers_own_may_have_any():
    x = X128[:30].reshape(5, 6)
    result, dense = column_major(x), np.zeros((5, 6), "f4")
    assert result.strides == (4, 32) and (result == x).all()
    assert column_major(x, out=dense) is dense and (dense == x).all()


def test_an_output_axis_can_depend_on_a_flag():
    count, keep = Dim("COUNT"), given("keep")

    @op(
        inputs={"x": Tensor(f32, count, N), "keep": Flag()},
        outputs={"out": Tensor(f32, Maybe(count, when=keep), where(keep, N, count * N))},
        kernels=[kernel("never compiled")],
    )
    def flatten(x, keep): ...

    shapes = [
        match_shapes(flatten._declaration, {"x": np.ones((2, 3), "f4"), "keep": keep}).outputs["out"].shape
        for keep in (True, False)
    ]
    assert shapes == [(2, 3), (6,)]


@pytest.mark.parametrize(
    "size, cheapest", [(1, "short"), (10, "short"), (11, "middle"), (200, "middle"), (201, "short"), (1000, "long")]
)
def test_the_cheapest_variant_that_applies_is_taken(tmp_path, size, cheapest):
    (tmp_path / "k.cu.j2").write_text("// {{ NAME }}\n{% call kernel() %}{% endcall %}")
    costs = {"short": (2 * N, True), "middle": (N + 10, N <= 200), "long": (500, True)}
    variants = [
        Variant(name, [Kernel(tmp_path / "k.cu.j2", grid=1, block=1, define={"NAME": name})], when=when, cost=cost)
        for name, (cost, when) in costs.items()
    ]
    costed = op(inputs=X, outputs=OUT, variants=variants)(two_passes.__wrapped__)
    assert f"// {cheapest}" in costed.source(np.ones(size, "f4"))


@pytest.mark.parametrize(
    "declared, words",
    [
        (lambda: {"requires": [(ARCH < 90) | aligned("x", 16)]}, "ties alignment to the architecture"),
        (lambda: {"requires": [aligned("y", 16)]}, "needs an input or output array of that name"),
        (lambda: {"inputs": {"x": Tensor(f32, N, strides=(2,))}}, "only an output can"),
        (lambda: {"outputs": {"out": Tensor(f32, N, strides=(2, 1))}}, "one size for each of its 1 axes"),
        (lambda: {"outputs": {"out": Tensor(f32, N, strides=(2,), fill=0)}}, "both strides and a fill"),
        (lambda: {"outputs": {"out": Tensor(f32, Maybe(N, when=N > 1))}}, "a condition on flags"),
        (lambda: {"kernels": [kernel("swap", cluster=(4, 4))]}, "a cluster has 1 to 8 blocks"),
        (lambda: {"kernels": [kernel("swap", cluster=N)]}, "are compiled in, not N"),
        (lambda: {"kernels": [kernel("swap", pdl=1)]}, "pdl must be True or False"),
    ],
)
def test_a_faulty_declaration_is_explained(declared, words):
    with pytest.raises(SpecError, match=words):
        op(**{"inputs": X, "outputs": OUT, "kernels": [kernel("fours")], **declared()})(two_passes.__wrapped__)
