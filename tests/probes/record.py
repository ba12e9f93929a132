"""Records what a Hopper GPU makes of the probes: `python -m tests.probes.record [FILE]`."""

import base64
import hashlib
import json
import sys
from pathlib import Path

from opspec.codegen.cuda import nvrtc
from opspec.runtime.gpu import driver, tensor_map
from tests.probes import catalogue, launch, tensor_maps

RECORDING = Path(__file__).with_name("recording.json")


def digest(output):
    return hashlib.sha256(output.tobytes()).hexdigest()[:16]


def recorded():
    return json.loads(RECORDING.read_text())


def record():
    gpu = launch.hopper()
    if gpu is None:
        sys.exit("Recording needs a Hopper GPU.")
    with gpu.current():
        address = int(driver.call("cuMemAlloc", 256))
        refusals = tensor_maps.refusals(tensor_map.encode_tensor_map, address)
    return {
        "card": gpu.name,
        "nvrtc": "{}.{}".format(*nvrtc.version()),
        "digests": {probe.name: digest(launch.run_on_gpu(probe)) for probe in catalogue.exact_probes()},
        "bytes": {p.name: base64.b64encode(launch.run_on_gpu(p)).decode() for p in catalogue.rounding_probes()},
        "refused maps": refusals,
    }


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else RECORDING).write_text(json.dumps(record(), indent=1) + "\n")
