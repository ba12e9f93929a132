"""A stand-in for the driver that runs nothing and notes what it is asked, with host arrays posing as device arrays."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import struct
import threading
from typing import NamedTuple

from cuda.bindings import driver as real

from opspec.codegen.python.snippets import CONFIG
from opspec.runtime.gpu import device, driver, modules
from opspec.runtime.gpu.packet import Packet

OK = real.CUresult.CUDA_SUCCESS
PRIMARY = 100  # a context's number ends in that of its device


class Launched(NamedTuple):
    context: int
    symbol: str
    geometry: tuple
    stream: int
    attributes: tuple
    parameters: list


def encode_map(room, kind, rank, address, shape, strides, box, steps, interleave, swizzle, *_):
    """A digest of the description, with bit 85 set as a faulty driver sets it."""
    words, halves = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
    axes = words.from_address(shape)[:rank], words.from_address(strides)[: rank - 1], halves.from_address(box)[:rank]
    digest = hashlib.shake_128(repr((kind, address, axes, swizzle)).encode()).digest(128)
    ctypes.memmove(room, (int.from_bytes(digest, "little") | 1 << 85).to_bytes(128, "little"), 128)
    return 0


_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
ENCODE_MAP = ctypes.CFUNCTYPE(_INT, _POINTER, _INT, _INT, *[_POINTER] * 5, *[_INT] * 4)(encode_map)


class FakeDriver:
    def __init__(self, count=1, version=13000, load_status=OK, major=9):
        self.count, self.version, self.load_status, self.major = count, version, load_status, major
        self.thread, self.events, self.symbols, self.stream = threading.local(), [], [None], 0
        self.sizes = {}  # of each packet's parameters, by the address of its pointers
        self.homes = {}  # a tensor's device, by id; 0 if it is not here

    context = property(lambda self: getattr(self.thread, "context", 0))

    def __getattr__(self, name):
        answers = {
            "cuInit": lambda flags: (),
            "cuDeviceGetCount": lambda: (self.count,),
            "cuDriverGetVersion": lambda: (self.version,),
            "cuDeviceGet": lambda ordinal: (ordinal,),
            "cuDeviceGetName": lambda *_: (b"Fake\0",),
            "cuDeviceGetAttribute": lambda what, _: (
                {"MAJOR": self.major, "MINOR": 0, "COUNT": 132}.get(what.name[-5:], 232448),
            ),
            "cuDevicePrimaryCtxRetain": lambda ordinal: (PRIMARY + ordinal,),
            "cuCtxGetCurrent": lambda: (self.context,),
            "cuCtxSetCurrent": lambda context: setattr(self.thread, "context", context) or (),
            "cuPointerGetAttribute": lambda *_: (0,),
            "cuLibraryGetKernel": lambda _, symbol: self.symbols.append(symbol.decode()) or (len(self.symbols) - 1,),
            "cuKernelGetFunction": lambda kernel: (kernel,),
            "cuKernelGetAttribute": lambda *_: (4,),
            "cuKernelSetAttribute": lambda *_: (),
            "cuGetErrorString": lambda _: (b"refused",),
        }
        if name.startswith("cuMemset"):
            return lambda *arguments: self.events.append((name, *arguments)) or (OK,)
        return (lambda *arguments: (OK, *answers[name](*arguments))) if name in answers else getattr(real, name)

    def cuCtxGetDevice(self):
        return (OK, self.context % 100) if self.context else (201, None)

    def cuLibraryLoadData(self, *_):
        return self.load_status, 1

    def launch(self, config, kernel, pointers, extra):
        return self.note_launch(config, self.symbols[kernel], pointers, self.sizes[pointers]) if self.context else 201

    def note_launch(self, config, symbol, pointers, sizes):
        parameters = list(map(ctypes.string_at, (ctypes.c_void_p * len(sizes)).from_address(pointers), sizes))
        *geometry, stream, array, count = struct.unpack(CONFIG, ctypes.string_at(config, struct.calcsize(CONFIG)))
        attributes = tuple(struct.iter_unpack("=I4x3I52x", ctypes.string_at(array, 72 * count)))
        self.events.append(Launched(self.context, symbol, tuple(geometry), stream, attributes, parameters))
        return 0

    def install(self, patch):
        def make_packet(packet, kernel, sizes, original=Packet.__init__):
            original(packet, kernel, sizes)
            self.sizes[ctypes.addressof(packet.pointers)] = sizes

        def answer(number):
            return lambda result, *_: setattr(result._obj, "value", number) or 0

        raw = {
            "cuLaunchKernelEx": ctypes.CFUNCTYPE(_INT, *[_POINTER] * 4)(self.launch),
            "cuTensorMapEncodeTiled": ENCODE_MAP,
            "cuOccupancyMaxActiveBlocksPerMultiprocessor": answer(2),
            "cuOccupancyMaxActiveClusters": answer(60),
            "cuEventElapsedTime": answer(0.25),
        }
        patch.setattr(Packet, "__init__", make_packet)
        patch.setattr(driver, "bindings", lambda: self)
        patch.setattr(driver, "raw", lambda name: raw.get(name, lambda *_: 0))
        patch.setattr(driver, "start", lambda: None)
        patch.setattr(device, "_open", functools.cache(device.Device))
        patch.setattr(modules, "load", functools.cache(modules.load.__wrapped__))
        return self

    def with_torch(self, patch):
        """Have CPU tensors pass for a GPU's. `allocated` gets those that calls make, and `lent` those on loan."""
        import torch

        from opspec.runtime.arrays import torch_arrays
        from opspec.runtime.arrays.torch_arrays import TORCH

        self.allocated, self.lent = [], []

        def allocate(tensor):
            self.allocated.append(tensor)
            return tensor

        def snippets(ordinal, real_snippets=TORCH.snippets):
            found = real_snippets(ordinal)
            quickly = lambda shape, strides, dtype, **_: allocate(torch.empty_strided(shape, strides, dtype=dtype))  # noqa: E731
            names = {**found.names, "home": TORCH.device, "empty_quickly": quickly, "empty_strided": quickly}
            return dataclasses.replace(found, is_unfit="home({0}) != device", names=names)

        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        patch.setattr(TORCH, "device", lambda array: self.homes.get(id(array), 0))
        patch.setattr(
            TORCH, "empty", lambda s, f, _, strides=None, empty=TORCH.empty: allocate(empty(s, f, -1, strides))
        )
        patch.setattr(TORCH, "on_stream", lambda *_: contextlib.nullcontext())
        patch.setattr(TORCH, "lend", lambda _, arrays, device, stream: self.lent.append((stream, arrays)))
        patch.setattr(TORCH, "fresh_seed", lambda *_: (7, 0))
        patch.setattr(torch_arrays, "key_drawer", lambda _: lambda: 7)
        patch.setattr(TORCH, "snippets", snippets)
        return self
