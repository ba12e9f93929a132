"""A stand-in for the driver that runs nothing and notes what it is asked, with CPU tensors posing as device arrays."""

import contextlib
import ctypes
import dataclasses
import functools
import struct
import threading

from cuda.bindings import driver as real

from opspec.runtime.gpu import device, driver, modules
from opspec.runtime.gpu.packet import CONFIG

OK = real.CUresult.CUDA_SUCCESS


class FakeDriver:
    def __init__(self, count=1, version=13000, load_status=OK):
        self.count, self.version, self.load_status = count, version, load_status
        self.thread, self.events, self.functions, self.stream = threading.local(), [], {}, 0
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
                {"MAJOR": 9, "MINOR": 0, "COUNT": 132}.get(what.name[-5:], 232448),
            ),
            "cuDevicePrimaryCtxRetain": lambda ordinal: (100 + ordinal,),
            "cuCtxGetCurrent": lambda: (self.context,),
            "cuCtxGetDevice": lambda: (self.context - 100,),
            "cuCtxSetCurrent": lambda context: setattr(self.thread, "context", context) or (),
            "cuFuncGetAttribute": lambda *_: (4,),
            "cuFuncSetAttribute": lambda *_: (),
            "cuGetErrorString": lambda _: (b"refused",),
        }
        if name.startswith("cuMemset"):
            return lambda *arguments: self.events.append((name, *arguments)) or (OK,)
        return (lambda *arguments: (OK, *answers[name](*arguments))) if name in answers else getattr(real, name)

    def cuModuleLoadData(self, image):
        return self.load_status, self.context

    def cuModuleGetFunction(self, module, symbol):
        self.functions[len(self.functions) + 1] = (module, symbol.decode())
        return OK, len(self.functions)

    def launch(self, config, function, pointers, extra):
        """Note the context, the kernel, the configuration, and the first 8 bytes of each parameter."""
        context, symbol = self.functions[function]
        if context != self.context:
            return 400 if self.context else 201
        count = next(len(p._pointers) for p in self.packets if ctypes.addressof(p._pointers) == pointers)
        parameters = [ctypes.string_at(address, 8) for address in (ctypes.c_void_p * count).from_address(pointers)]
        configuration = struct.unpack(CONFIG, ctypes.string_at(config, struct.calcsize(CONFIG)))
        self.events.append((context, symbol, configuration, parameters))
        return 0

    def install(self, patch):
        import torch

        from opspec.runtime.arrays.torch_arrays import TORCH
        from opspec.runtime.gpu.packet import Packet

        self.packets, make_packet = [], Packet.__init__
        self.allocated, empty = [], torch.empty
        patch.setattr(torch, "empty", lambda *a, **k: self.allocated.append(empty(*a, **k)) or self.allocated[-1])
        launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(self.launch)
        patch.setattr(Packet, "__init__", lambda packet, *a: self.packets.insert(0, packet) or make_packet(packet, *a))
        patch.setattr(driver, "bindings", lambda: self)
        patch.setattr(driver, "raw", lambda name: launch if name == "cuLaunchKernelEx" else lambda *_: 0)
        patch.setattr(driver, "start", lambda: None)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        patch.setattr(TORCH, "device", lambda array: self.homes.get(id(array), 0))
        patch.setattr(TORCH, "empty", lambda shape, format, _: torch.empty(shape, dtype=TORCH.native_dtype(format)))
        patch.setattr(TORCH, "on_stream", lambda *_: contextlib.nullcontext())

        def phrases(ordinal, real_phrases=TORCH.phrases):
            found = real_phrases(ordinal)
            names = found.names | {"home": TORCH.device}
            allocate = "empty({shape}, dtype={dtype})"
            return dataclasses.replace(found, is_unfit="home({0}) != device", allocate=allocate, names=names)

        patch.setattr(TORCH, "phrases", phrases)
        patch.setattr(device, "_open", functools.cache(device.Device))
        patch.setattr(modules, "load", functools.cache(modules.load.__wrapped__))
        return self
