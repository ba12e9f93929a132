"""Small kernels that use each block of the device library, and bare Hopper instructions, with their inputs.

The data are small integers, so every sum is exact and the GPU, the simulator and NumPy must agree bit for bit.
"""

from dataclasses import dataclass, field, replace
from itertools import product

import ml_dtypes
import numpy as np

FORMATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
}


@dataclass(frozen=True)
class Map:
    shape: tuple
    box: tuple
    itemsize: int = 2
    swizzle: int = 0
    padding: int = 0  # elements after each row

    @property
    def strides(self):
        pitch = self.itemsize * (self.shape[-1] + self.padding)
        return [pitch * int(np.prod(self.shape[axis:-1])) for axis in range(1, len(self.shape))]


@dataclass(frozen=True)
class Probe:
    """One launch. `out` starts as zeros; `expected`, where a formula gives it, is what `out` then begins with."""

    name: str
    template: str
    data: np.ndarray
    out_bytes: int
    expected: np.ndarray | None = None
    variables: dict = field(default_factory=dict)
    table: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int32))
    in_map: Map = Map((8,), (8,))
    out_map: Map = Map((8,), (8,))
    arch: str = "sm_90a"
    ptx: str = ""  # in place of a template
    grid: int | tuple = 1
    cluster: tuple = (1, 1, 1)
    cooperative: bool = False
    block: int = 32
    shared: int = 4096


def integers(shape, dtype, limit=4):
    return np.random.RandomState(0).randint(-limit, limit + 1, shape).astype(dtype)


def checked(name, template, data, expected, **launch):
    return Probe(name, template, data, expected.nbytes, expected, **launch)


def portable_probes(arch):
    data = np.arange(512).astype(np.uint8) | 1
    lane = np.arange(32)[:, None]
    parts = []
    for size in (4, 8, 16):
        chunks = data[: 32 * size].reshape(32, size)
        parts += [chunks * (np.arange(size) < lane % (size + 1)), chunks * (lane % 2 == 1)]
    yield checked(f"async_copy-{arch}", "async_copy", data, np.concatenate(parts, axis=None), arch=arch)

    plain = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    turned = plain.transpose(0, 2, 1)
    moved = np.concatenate([form[:count] for count in (1, 2, 4) for form in (plain, turned, turned, plain)])
    yield checked(f"matrix_moves-{arch}", "matrix_moves", plain, moved, arch=arch)

    a, b = data = integers((2, 16, 16), np.float32, 100)
    products = np.stack([a @ b, a.T @ b.T] * 2 + [a @ b]) + 1
    yield checked(f"warp_product-{arch}", "warp_product", data, products, arch=arch)


def box_probe(name, layout, source, target, offset=0):
    size = int(np.prod(layout.shape))
    data = (np.arange(size) % 251 + np.arange(size) // 251 * 256 + 1).astype(f"u{layout.itemsize}")
    margin = 16 if len(layout.box) > 3 else 64
    padded = np.pad(data.reshape(layout.shape), [(max(-at, 0), margin) for at in source])
    box = padded[tuple(slice(max(at, 0), max(at, 0) + n) for at, n in zip(source, layout.box, strict=True))]
    stored = np.pad(box, [(at, n) for at, n in zip(target, layout.shape, strict=True)])[tuple(map(slice, layout.shape))]
    dump = -(-data.nbytes // 16) * 16
    table = np.array([len(source), box.nbytes, offset, dump, *source, *target], np.int32)
    return Probe(f"box-{name}", "box_copy", data, dump + 4096, stored, table=table, in_map=layout, out_map=layout)


def box_probes():
    yield box_probe("rank1", Map((104,), (48,)), (-8,), (80,))
    yield box_probe("rank2", Map((9, 20), (5, 12), 4), (6, 12), (0, 4))
    yield box_probe("rank3", Map((3, 5, 32), (2, 3, 16), 1), (-1, 3, 16), (1, 3, 0))
    yield box_probe("rank4", Map((3, 4, 5, 6), (2, 1, 3, 4), 8), (1, 2, -1, 4), (0, 3, 1, 2))
    yield box_probe("rank5", Map((2, 3, 3, 4, 16), (2, 2, 1, 3, 16), 2, 32), (0, 2, 1, 2, 8), (1, 0, 2, 0, 0))
    for swizzle in (32, 64, 128):
        layout = Map((30, 72), (19, swizzle // 2), 2, swizzle)
        yield box_probe(f"swizzle{swizzle}", layout, (14, 24), (3, 8))
        yield box_probe(f"swizzle{swizzle}-shifted", layout, (-2, 0), (20, 40), offset=384)
    yield box_probe("narrow-half", Map((30, 72), (16, 32), 2, 128), (1, 8), (3, 8))
    yield box_probe("narrow-odd", Map((30, 72), (16, 24), 2, 64), (1, 8), (3, 8))


def product_probes():
    for dtype, swizzle, width, first in (
        ("f16", 128, 128, 0),
        ("bf16", 128, 16, 80),
        ("bf16", 64, 40, 32),
        ("f16", 32, 24, 16),
        ("bf16", 16, 16, 8),
    ):
        x, y = data = integers((2, 128, 128), np.float32)
        products = np.stack([a[64:] @ b[:, first : first + width] for b in (y, y.T) for a in (x, x.T)] * 2)
        variables = {"TYPE": dtype, "SWIZZLE": swizzle, "WIDTH": width, "FIRST": first}
        name, data = f"warpgroup_product-{swizzle}-{width}", data.astype(FORMATS[dtype])
        yield checked(name, "warpgroup_product", data, products, variables=variables, grid=8, block=128, shared=65536)


def pipeline_probe():
    x = integers((120, 296), np.float32, 2)
    result = (x @ x.T + x[0, :120]).astype(np.float16)
    maps = {"in_map": Map(x.shape, (128, 64), 2, 128), "out_map": Map(result.shape, (64, 64), 2, 128)}
    steps = np.array([5], np.int32)
    return checked("pipeline", "pipeline", x.astype(np.float16), result, table=steps, block=384, shared=66000, **maps)


def descriptor(start, leading, stride, mode, base=0):
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | base << 49 | mode << 62


def bare_product(name, types, flags, pairs, width=16, registers=False, start="0x3f800000", data=None):
    element = FORMATS[types.split(".")[1]]
    itemsize = np.dtype(element).itemsize
    data = integers(32768 // itemsize, element) if data is None else data
    variables = {"TYPES": types, "FLAGS": flags, "WIDTH": width, "DEPTH": 32 // itemsize, "REGISTERS": registers}
    out_bytes = len(pairs) * 64 * width * (2 if types.startswith("f16") else 4)
    launch = {"table": np.array(pairs, np.uint64), "grid": len(pairs), "block": 128, "shared": 32768}
    return Probe(f"wgmma-{name}", "bare_wgmma", data, out_bytes, variables=variables | {"START": start}, **launch)


def bare_probes():
    """Probes with only the GPU's answer: odd descriptors, other types, ragged rows and the barrier's counters."""
    places = ((0, 0), (32, 0), (128, 0), (400, 0), (384, 3), (0, 5))
    odd = [
        (descriptor(start, 2048, 1024, mode, base), descriptor(8192 + start, 4096, 1152, mode, base))
        for mode, (start, base) in product(range(4), places)
    ]
    plain = [(descriptor(0, 2048, 1024, mode), descriptor(16384, 4096, 2048, mode)) for mode in range(4)]
    yield bare_product("k-major", "f32.f16.f16", "1, 1, 1, 0, 0", odd)
    yield bare_product("mn-major", "f32.bf16.bf16", "1, 1, 1, 1, 1", odd, width=72)
    yield bare_product("negated", "f32.f16.f16", "0, -1, 1, 0, 1", plain)
    yield bare_product("f16-sums", "f16.f16.f16", "1, 1, -1, 0, 0", plain, start="0x3c004000")
    for registers in (False, True):
        suffix = "-registers" * registers
        yield bare_product(f"tf32{suffix}", "f32.tf32.tf32", "1, 1, 1", plain, registers=registers)
        yield bare_product(
            f"fp8{suffix}",
            "f32.e4m3.e5m2",
            "1, 1, 1",
            plain,
            registers=registers,
            data=np.random.RandomState(0).choice(np.uint8([0, 0x38, 0x3C, 0x40, 0xB8, 0xC4]), 32768),
        )
        yield bare_product(f"int8{suffix}", "s32.s8.u8", "1", plain, registers=registers, start="7")
    yield replace(box_probe("ragged-end", Map((99,), (48,)), (0,), (80,)), expected=None)
    rows, padded = box_probe("ragged-rows", Map((9, 24), (4, 16)), (1, 8), (2, 8)), Map((9, 19), (4, 16), padding=5)
    yield replace(rows, name="box-ragged-rows-load", in_map=padded, expected=None)
    yield replace(rows, name="box-ragged-rows-store", out_map=padded, expected=None)
    yield Probe("mbarrier", "bare_mbarrier", np.arange(8, dtype=np.int32), 4 * (96 + 40))


def rounding_probes():
    """Products of Gaussian values, whose sums the tensor cores round in their own way."""
    pair = [(descriptor(0, 16, 1024, 1), descriptor(16384, 16, 1024, 1))]
    for name, flags in (("f16", "1, 1, 1, 0, 0"), ("bf16", "1, 1, 1, 0, 0"), ("tf32", "1, 1, 1")):
        data = np.random.RandomState(0).randn(16384).astype(FORMATS[name])
        yield bare_product(f"rounding-{name}", f"f32.{name}.{name}", flags, pair, width=8, data=data)


def exact_probes():
    for arch in ("sm_75", "sm_80", "sm_90a"):
        yield from portable_probes(arch)
    yield from (*box_probes(), *product_probes(), pipeline_probe(), *bare_probes())
