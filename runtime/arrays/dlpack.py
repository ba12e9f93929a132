"""Read and write DLPack capsules, bf16 and fp8 included."""

import ctypes
from typing import Any

from opspec.errors import ArgumentError
from opspec.runtime.arrays.view import HOST, View, dense_strides
from opspec.spec.formats import FORMATS, Format, bf16, e2m1x2, e4m3, e5m2, e8m0

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPY = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_of(format: Format) -> tuple[int, int, int]:
    """DLPack's code, bits and lanes."""
    if format is e2m1x2:
        return 17, 4, 2
    by_kind = {"int": 0, "uint": 1, "float": 2, "bool": 6}[format.kind]
    return {bf16: 4, e4m3: 10, e5m2: 12, e8m0: 14}.get(format, by_kind), 8 * format.size, 1


_FORMAT_BY_TYPE = {_type_of(format): format for format in FORMATS.values()}


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
        if versioned.version[0] != 1:
            raise ArgumentError(f"uses DLPack {versioned.version[0]}, where opspec reads version 1")
        return versioned.tensor, versioned.flags
    if name != b"dltensor":
        raise ArgumentError("gave a DLPack capsule that has been used already")
    return _Tensor.from_address(_capsule_pointer(capsule, name)), 0


def device_of(array: Any) -> int:
    kind, number = array.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise ArgumentError(f"is on DLPack device type {int(kind)}, which is neither the CPU nor CUDA")
    return HOST if kind in (CPU, CUDA_HOST) else number


def address_of(array: Any) -> int:
    """For an array whose layout is known, and whose owner keeps it alive and ordered on the stream."""
    capsule = array.__dlpack__()
    tensor, _ = _open(capsule)
    return tensor.data + tensor.byte_offset


def read(array: Any, stream: int) -> View:
    """The view holds the capsule unconsumed, so the producer's own destructor releases it."""
    device = device_of(array)
    options = {} if device == HOST else {"stream": stream or 1}  # DLPack calls the default stream 1
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except BufferError as error:
        raise ArgumentError(f"could not be exported through DLPack: {error}") from error
    tensor, flags = _open(capsule)
    format = _FORMAT_BY_TYPE.get((tensor.code, tensor.bits, tensor.lanes))
    if format is None:
        raise ArgumentError(f"has DLPack type code {tensor.code} of {tensor.bits} bits, which opspec has no format for")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = dense_strides(shape, format.size)
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * format.size for axis in range(tensor.ndim))
    writable = not flags & (_READ_ONLY | _IS_COPY) and not type(array).__module__.startswith("jax")
    return View(
        tensor.data + tensor.byte_offset,
        shape,
        strides,
        format,
        device,
        writable,
        (array, capsule),
        bool(flags & _IS_COPY),
    )


def write(view: View, max_version: tuple[int, int] | None) -> object:
    """NumPy makes the capsule, with a deleter in C that keeps the view alive; only its device and type are ours."""
    capsule = view.numpy().view(f"u{view.format.size}").__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.code, tensor.bits, tensor.lanes = _type_of(view.format)
    if view.device != HOST:
        tensor.device_type, tensor.device_id, tensor.data = CUDA, view.device, view.address
    return capsule
