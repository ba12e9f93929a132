"""Number formats: the concrete dtypes that arrays and scalars can have."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opspec.errors import ArgumentError


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A concrete dtype, such as `f32`. `numpy_name` is also its name in torch, CuPy and JAX."""

    name: str
    kind: Literal["float", "int", "uint", "bool", "packed"]
    size: int
    numpy_name: str
    c_type: str
    min: float
    max: float
    eps: float = 0.0  # the gap above 1
    tiny: float = 0.0  # the smallest subnormal

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return "bool_" if self.kind == "bool" else self.name

    @property
    def numpy(self) -> np.dtype:
        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.numpy_name))

    def round(self, values: Any) -> np.ndarray:
        """Return `values` in this format, rounded to nearest even. 8-bit floats saturate, as in hardware."""
        array = np.asanyarray(values)  # a traced reference stays traced
        if array.dtype == self.numpy:
            return array
        with np.errstate(all="ignore"):
            if self.kind == "float" and self.size == 1:
                array = np.clip(array if array.dtype == np.float32 else array.astype(np.float64), self.min, self.max)
            return array.astype(self.numpy)


class PackedPair(Format):
    """Two 4-bit floats in a byte, the first in the low bits. One element of an array is one such byte.

    NumPy has no such dtype, so there it is a record of one byte: `codes.view(e2m1x2.numpy)` makes one from uint8.
    """

    @property
    def numpy(self) -> np.dtype:
        return np.dtype([(self.name, np.uint8)])

    def pack(self, values: Any) -> np.ndarray:
        """Round numbers to nearest even, and pair them along the last axis. They saturate at 6, and NaN gives 6."""
        import ml_dtypes

        wide = np.asarray(values, np.float64)
        if wide.ndim == 0 or wide.shape[-1] % 2:
            raise ArgumentError(f"{self} holds pairs, so the last axis must have an even length. Got {wide.shape}.")
        codes = np.where(np.isnan(wide), 6, wide).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        return (codes[..., ::2] | codes[..., 1::2] << 4).view(self.numpy)

    def unpack(self, pairs: np.ndarray) -> np.ndarray:
        """Return the numbers in f32, along a last axis that is twice as long."""
        import ml_dtypes

        if pairs.dtype not in (self.numpy, np.uint8):
            raise ArgumentError(f"Expected an array of {self} or of its bytes, got one of {pairs.dtype}.")
        both = np.atleast_1d(pairs).view(np.uint8)
        codes = np.stack([both & 15, both >> 4], axis=-1).reshape(*both.shape[:-1], 2 * both.shape[-1])
        return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _float(name: str, size: int, numpy_name: str, top: float, mantissa_bits: int, tiny: float) -> Format:
    return Format(name, "float", size, numpy_name, name, -top, top, 2.0**-mantissa_bits, tiny)


def _signed(bits: int) -> Format:
    return Format(f"i{bits}", "int", bits // 8, f"int{bits}", f"int{bits}_t", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _unsigned(bits: int) -> Format:
    return Format(f"u{bits}", "uint", bits // 8, f"uint{bits}", f"uint{bits}_t", 0, 2**bits - 1)


f64 = _float("f64", 8, "float64", (2 - 2.0**-52) * 2.0**1023, 52, 2.0**-1074)
f32 = _float("f32", 4, "float32", (2 - 2.0**-23) * 2.0**127, 23, 2.0**-149)
f16 = _float("f16", 2, "float16", 65504.0, 10, 2.0**-24)
bf16 = _float("bf16", 2, "bfloat16", (2 - 2.0**-7) * 2.0**127, 7, 2.0**-133)
e4m3 = _float("e4m3", 1, "float8_e4m3fn", 448.0, 3, 2.0**-9)
e5m2 = _float("e5m2", 1, "float8_e5m2", 57344.0, 2, 2.0**-16)
e8m0 = Format("e8m0", "float", 1, "float8_e8m0fnu", "e8m0", 2.0**-127, 2.0**127, 1.0, 2.0**-127)  # powers of two
e2m1x2 = PackedPair("e2m1x2", "packed", 1, "float4_e2m1fn_x2", "e2m1x2", 0, 255)
i8, i16, i32, i64 = _signed(8), _signed(16), _signed(32), _signed(64)
u8, u16, u32, u64 = _unsigned(8), _unsigned(16), _unsigned(32), _unsigned(64)
bool_ = Format("bool", "bool", 1, "bool", "bool", 0, 1)

FORMATS = {f.name: f for f in (f64, f32, f16, bf16, e4m3, e5m2, i8, i16, i32, i64, u8, u16, u32, u64, bool_)}
ARRAYS_ONLY = (e8m0, e2m1x2)  # no scalar has these
FORMATS |= {f.name: f for f in ARRAYS_ONLY}
_BY_ANY_NAME = FORMATS | {f.numpy_name: f for f in FORMATS.values()}


def find_format(dtype: object) -> Format | None:
    """Return the format that a dtype of ours, NumPy's, JAX's or torch's stands for, or a name of one."""
    if isinstance(dtype, Format):
        return dtype
    if isinstance(dtype, str):
        return _BY_ANY_NAME.get(dtype)
    if type(dtype).__module__ == "torch":
        return _BY_ANY_NAME.get(str(dtype).removeprefix("torch."))
    if not isinstance(dtype, np.dtype | type):
        return None
    try:
        native = np.dtype(dtype)
    except TypeError:
        return None
    if native.names:
        return e2m1x2 if native == e2m1x2.numpy else None
    return _BY_ANY_NAME.get(native.name) if native.isnative else None
