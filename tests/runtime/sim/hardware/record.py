"""Runs the probes on a GPU of sm_90 or later, and stores their results.

python -m tests.runtime.sim.hardware.record [--cases N] [FILE]
"""

import argparse
import io
import json
import lzma
import sys
from pathlib import Path

import numpy as np

from tests.runtime.sim.hardware.probes import BLOCK, CASES, PROBES

RECORDING = Path(__file__).with_name("recording.npz.xz")


def save(path, card, results):
    """Store each probe's [result, case] array. Bytes of equal weight are kept together, since they compress well."""
    rows = np.concatenate(list(results.values()))
    index = {"card": card, "rows": {name: len(values) for name, values in results.items()}}
    buffer = io.BytesIO()
    np.savez(
        buffer, index=json.dumps(index).encode(), planes=rows.view(np.uint8).reshape(len(rows), -1, 8).swapaxes(1, 2)
    )
    path.write_bytes(lzma.compress(buffer.getvalue()))


def read(path=RECORDING):
    stored = np.load(io.BytesIO(lzma.decompress(path.read_bytes())))
    counts = json.loads(stored["index"].item())["rows"]
    rows = np.ascontiguousarray(stored["planes"].swapaxes(1, 2)).view(np.uint64)[..., 0]
    return dict(zip(counts, np.split(rows, np.cumsum(list(counts.values()))[:-1]), strict=True))


def _call(function, *arguments):
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__}: {status!r}")
    return results[0] if results else None


def record(cases=CASES):
    """Return the card's name, and the results of the probes that ran."""
    from cuda.bindings import driver

    _call(driver.cuInit, 0)
    device = _call(driver.cuDeviceGet, 0)
    _call(driver.cuCtxSetCurrent, _call(driver.cuDevicePrimaryCtxRetain, device))
    buffers = np.array([int(_call(driver.cuMemAlloc, 8 * 16 * cases)) for _ in range(2)], np.uint64)
    params = buffers.ctypes.data + np.array([0, 8], np.uint64)
    source, target = buffers.tolist()
    results = {}
    for name, probe in PROBES.items():
        inputs, outputs = probe.inputs(cases), np.zeros((len(probe.results), cases), np.uint64)
        try:
            module = _call(driver.cuModuleLoadData, probe.ptx(cases).encode() + b"\0")
        except RuntimeError as error:
            print(f"{name}: {error}", file=sys.stderr)
            continue
        _call(driver.cuMemcpyHtoD, source, inputs.ctypes.data, inputs.nbytes)
        _call(driver.cuMemsetD8, target, 0, outputs.nbytes)
        kernel = _call(driver.cuModuleGetFunction, module, b"probe")
        _call(driver.cuLaunchKernel, kernel, cases // BLOCK, 1, 1, BLOCK, 1, 1, 0, 0, params.ctypes.data, 0)
        _call(driver.cuMemcpyDtoH, outputs.ctypes.data, target, outputs.nbytes)
        _call(driver.cuModuleUnload, module)
        results[name] = outputs
    return _call(driver.cuDeviceGetName, 100, device).partition(b"\0")[0].decode().strip(), results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=RECORDING)
    parser.add_argument("--cases", type=int, default=CASES, help=f"a multiple of {BLOCK}")
    options = parser.parse_args()
    card, results = record(options.cases)
    save(options.file, card, results)
    print(f"Recorded {len(results)} of {len(PROBES)} probes on {card}.")
    sys.exit(len(results) < len(PROBES))
