import re
from importlib.resources import files

import pytest

from opspec import (
    SM_COUNT,
    Axes,
    Dim,
    DType,
    Exact,
    Kernel,
    Maybe,
    Param,
    Scalar,
    SpecError,
    Tensor,
    TensorMap,
    Variant,
    Within,
    aligned,
    f16,
    f32,
    given,
    i32,
    op,
)

N = Dim("N")
KERNEL = Kernel("k.cu.j2", grid=N, block=32)


def declare(reference=lambda x: x, **changes):
    reference.__name__ = "sample"
    parts = {"inputs": {"x": Tensor(f32, N)}, "outputs": {"y": Tensor(f32, N)}, "kernels": [KERNEL]}
    return op(**parts | changes)(reference)


def variants(*variants):
    return declare(kernels=None, variants=variants)


def launching(**options):
    return declare(kernels=[Kernel("k.cu.j2", **{"grid": N, "block": 32} | options)])


@pytest.mark.parametrize(
    "fault, words",
    [
        (lambda: declare(lambda x, z: x), "sample: the reference takes z, but inputs does not declare it"),
        (lambda: declare(lambda: 0), "inputs declares x, but the reference has no such argument"),
        (lambda: declare(lambda *x: x), r"cannot take \*x"),
        (lambda: declare(lambda x=None: x), "optional=True"),
        (lambda: declare(lambda out: out, inputs={"out": Tensor(f32, N)}), "cannot be named out"),
        (lambda: declare(lambda stream: 0, inputs={"stream": Tensor(f32, N)}), "stream is reserved"),
        (lambda: declare(lambda self: 0, inputs={"self": Tensor(f32, N)}), "self is reserved"),
        (lambda: declare(lambda int64_t: 0, inputs={"int64_t": Tensor(f32, N)}), "int64_t is reserved"),
        (lambda: declare(outputs={"__restrict__": Tensor(f32, N)}), "__restrict__ is reserved"),
        (lambda: declare(outputs={"kernel": Tensor(f32, N)}), "kernel is reserved"),
        (lambda: declare(outputs={"double": Tensor(f32, N)}), r"double is a C\+\+ keyword"),
        (lambda: declare(outputs={"y; //": Tensor(f32, N)}), "ASCII letters"),
        (lambda: declare(outputs={"N": Tensor(f32, N)}), "N is used twice"),
        (lambda: declare(outputs={"y": Tensor(f32, Dim("N", min=1))}), "two different Dims"),
        (lambda: declare(outputs={"y": Tensor(f32, Dim("M"))}), "no input sets Dim M"),
        (lambda: declare(outputs={"y": Tensor(DType("T", f32, f16), N)}), "no input sets DType T"),
        (lambda: declare(outputs={"y": Tensor(f32, Param("P", [1]))}), "must not change the result"),
        (lambda: declare(outputs={"y": Tensor(f32, SM_COUNT)}), "SM_COUNT has no value in shapes"),
        (lambda: declare(outputs={"y": Tensor(i32, N, fill=0.5)}), "not a value of i32"),
        (lambda: declare(outputs={"y": Tensor(f32, N, optional=True)}), "are for inputs"),
        (lambda: declare(outputs={"y": Scalar(f32)}), "names to Tensors"),
        (lambda: declare(outputs={}), "no output"),
        (lambda: declare(inputs={"x": f32}), "must be a Tensor"),
        (lambda: declare(compare={"z": Exact()}), "compare names z"),
        (lambda: declare(example={"M": 1}), "example names 'M'"),
        (lambda: declare(kernels=KERNEL), "list of one or more Kernels"),
        (lambda: declare(kernels=None), "either kernels or variants"),
        (lambda: declare(requires=[given("x")]), "needs a Flag or an optional input"),
        (lambda: variants(Variant("a", [KERNEL], when=N > 1)), "the last variant, a, must have no condition"),
        (lambda: variants(Variant("a", [KERNEL]), Variant("a", [KERNEL])), "two variants are named a"),
        (lambda: variants(Variant("a", [KERNEL], when=aligned("z", 16)), Variant("b", [KERNEL])), r"aligned\('z'\)"),
        (lambda: Tensor(f32, (N,)), "each axis as an argument of its own"),
        (lambda: launching(grid=lambda n: n), "Expected an integer or an expression"),
        (lambda: launching(grid=(1, 1, 1, 1)), "one to three sizes"),
        (lambda: launching(min_blocks=N), "compiled in, not N"),
        (lambda: launching(maps={"m": TensorMap("z", box=[8])}), "not one of the op's arrays"),
        (lambda: launching(block=(32, 64)), "a block has 1 to 1024 threads"),
        (lambda: launching(define={"LANE": N & 31}), "join conditions, but `31` is a number"),
        (lambda: (N & (N - 1)) == 0, "`N - 1` is a number"),
        (lambda: N + 2**63, "does not fit the 64 bits"),
        (lambda: launching(maps={"m": "x"}), "names to TensorMaps"),
        (lambda: declare(requires=N > 1), "requires must be a list"),
        (lambda: declare(requires=[(N > 1, N < 9)]), "expected a condition or"),
        (lambda: declare(params=Param("P", [1])), "params must be a list"),
        (lambda: declare(example={"N": 1e6}), "Dims to integers"),
        (lambda: Within(rtol={f32: -1}), "rtol must be at least 0"),
        (lambda: Scalar(f32, min=2, max=1), "no number is within"),
        (lambda: Param("P", (1, 2), default=3), "default 3 is not among"),
        (lambda: Dim("M", min=5, max=7, multiple_of=4), "no multiple of 4"),
        (lambda: Tensor(N), "Expected a dtype"),
        (lambda: Tensor(f32, Axes("A"), Maybe(N)), "only one Axes or Maybe"),
        (lambda: Tensor(f32, *[1] * 17), "the limit is 16"),
    ],
)
def test_a_fault_is_named_when_it_is_declared(fault, words):
    with pytest.raises(SpecError, match=words):
        fault()


def test_no_macro_of_the_prelude_can_name_an_argument():
    macros = re.findall(r"^#define (\w+) ", (files("opspec.templates") / "lib/constants.cuh").read_text(), re.MULTILINE)
    assert "NAN" in macros
    for name in macros:
        with pytest.raises(SpecError, match=f"{name} is reserved"):
            declare(outputs={name: Tensor(f32, N)})
