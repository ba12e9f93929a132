"""Records what a Hopper GPU makes of every probe: `python -m tests.probes.record [FILE]`.

The recording has each probe's output by name, or its digest where that is large, and a few facts as JSON.
"""

import hashlib
import io
import json
import lzma
import sys
from functools import cache
from pathlib import Path

import numpy as np

from opspec.codegen.cuda import nvrtc
from opspec.runtime.gpu import driver, tensor_map
from tests.probes import catalogue, cooperation, launch, litmus, tensor_maps
from tests.probes.forms import FORMS

RECORDING = Path(__file__).with_name("recording.npz.xz")


def digest(output):
    return np.frombuffer(hashlib.sha256(output.tobytes()).digest()[:8], np.uint8)


def exact_probes():
    return [*catalogue.exact_probes(), *cooperation.probes()]


def save(path, facts, outputs):
    """Bytes of equal weight in 64-bit words are kept together, since they compress well."""
    planes = np.concatenate([output.reshape(-1, 8).T.ravel() for output in outputs.values()])
    index = {"facts": facts, "sizes": {name: len(output) for name, output in outputs.items()}}
    np.savez(buffer := io.BytesIO(), index=json.dumps(index).encode(), planes=planes)
    path.write_bytes(lzma.compress(buffer.getvalue()))


@cache
def recorded(path=RECORDING):
    """Return the facts and the outputs, by name."""
    stored = np.load(io.BytesIO(lzma.decompress(path.read_bytes())))
    facts, sizes = json.loads(stored["index"].item()).values()
    parts = np.split(stored["planes"], np.cumsum(list(sizes.values()))[:-1])
    return facts | {name: part.reshape(8, -1).T.ravel() for name, part in zip(sizes, parts, strict=True)}


def stale_values(probe):
    return litmus.wrong_values(launch.run_on_gpu(litmus.sized(probe, pairs=48, rounds=2000)))


def record(path):
    gpu = launch.hopper()
    if gpu is None:
        sys.exit("Recording needs a Hopper GPU.")
    with gpu.current():
        refusals = tensor_maps.refusals(tensor_map.encode_tensor_map, int(driver.call("cuMemAlloc", 256)))
    facts = {"gpu": gpu.name, "nvrtc": "{}.{}".format(*nvrtc.version()), "refused maps": refusals}
    facts |= {probe.name: stale_values(probe) for probe, _ in litmus.tests()}
    whole = [*(form.probe(name) for name, form in FORMS.items()), *catalogue.rounding_probes()]
    outputs = {probe.name: launch.run_on_gpu(probe) for probe in whole}
    save(path, facts, outputs | {probe.name: digest(launch.run_on_gpu(probe)) for probe in exact_probes()})


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else RECORDING)
