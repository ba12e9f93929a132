"""Declare a GPU op above its NumPy reference, and get specialised CUDA, a launcher and a fuzzer."""

from opspec.errors import ArgumentError, CompileError, DeviceError, Error, KernelFault, SpecError
from opspec.interop.routing import register_torch_ops
from opspec.operation import Operation, op
from opspec.spec.accuracy import Exact, Predicate, Sensitivity, Within
from opspec.spec.arguments import Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.domains import Indices, Offsets, Values
from opspec.spec.expr import ceil_div, maximum, minimum, where
from opspec.spec.formats import (
    bf16,
    bool_,
    e2m1x2,
    e4m3,
    e5m2,
    e8m0,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from opspec.spec.kernels import Kernel, TensorMap, Variant
from opspec.spec.symbols import ARCH, SHARED_LIMIT, SM_COUNT, Axes, Dim, DType, Maybe, Param, aligned, given, stride
from opspec.version import VERSION

__version__ = VERSION

__all__ = [
    "ARCH",
    "SHARED_LIMIT",
    "SM_COUNT",
    "ArgumentError",
    "Axes",
    "CompileError",
    "DType",
    "DeviceError",
    "Dim",
    "Error",
    "Exact",
    "Flag",
    "Indices",
    "Kernel",
    "KernelFault",
    "Maybe",
    "Offsets",
    "Operation",
    "Param",
    "Predicate",
    "Scalar",
    "Seed",
    "Sensitivity",
    "SpecError",
    "Tensor",
    "TensorList",
    "TensorMap",
    "Values",
    "Variant",
    "Within",
    "aligned",
    "bf16",
    "bool_",
    "ceil_div",
    "e2m1x2",
    "e4m3",
    "e5m2",
    "e8m0",
    "f16",
    "f32",
    "f64",
    "given",
    "i8",
    "i16",
    "i32",
    "i64",
    "maximum",
    "minimum",
    "op",
    "register_torch_ops",
    "stride",
    "u8",
    "u16",
    "u32",
    "u64",
    "where",
]
