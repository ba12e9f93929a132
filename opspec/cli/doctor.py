"""`opspec doctor`"""

import importlib.metadata
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

import numpy as np
import typer

from opspec.cli.console import AsJson, print_json
from opspec.codegen.cuda import nvrtc
from opspec.errors import Error
from opspec.ops import block_dequant
from opspec.runtime import settings
from opspec.runtime.call import host_calls, selection
from opspec.runtime.gpu import device as gpu
from opspec.runtime.gpu import driver
from opspec.runtime.store import registry, tuning
from opspec.spec.formats import e4m3, f32

# The oldest release of each that has what opspec calls: tags on custom ops, and buffer_callback.
_FRAMEWORKS = {"torch": (2, 8), "jax": (0, 7), "cupy": (13, 0)}


@dataclass(frozen=True)
class Finding:
    subject: str
    status: str  # ok, note or problem
    text: str
    fix: str = ""


def _driver() -> Iterator[Finding]:
    if reason := gpu.absence():
        fix = "To use a GPU, see that nvidia-smi lists it, and that CUDA_VISIBLE_DEVICES does not hide it."
        yield Finding("driver", "note", f"{reason}, so kernels run on the simulator", fix)
        return
    major, minor = driver.version()
    if major < 12:
        yield Finding("driver", "problem", f"supports only CUDA {major}.{minor}", "Install driver 525 or later.")
        return
    yield Finding("driver", "ok", f"supports CUDA {major}.{minor}")
    for device in map(gpu.get, range(gpu.count())):
        yield Finding("card", "ok", f"{device.ordinal}: {device.name}, {device.arch}, {device.sm_count} SMs")


def _compiler() -> Iterator[Finding]:
    if not settings.may_compile():
        yield Finding("NVRTC", "note", "not loaded, since OPSPEC_JIT is 0")
        return
    major, minor = nvrtc.version()
    if not gpu.absence() and major > driver.version()[0]:
        fix = nvrtc.advice_for_driver(driver.version())
        yield Finding("NVRTC", "problem", f"{major}.{minor} is too new for this driver", fix)
    elif not gpu.absence() and (lacking := [*filter(None, (nvrtc.lacks(gpu.get(n).arch) for n in range(gpu.count())))]):
        yield Finding("NVRTC", "problem", f"{major}.{minor} is too old for this GPU", lacking[0])
    else:
        architectures = nvrtc.architectures()
        yield Finding("NVRTC", "ok", f"{major}.{minor}, up to {architectures[-1]}")


def _cache() -> Iterator[Finding]:
    disk = registry.current().disk
    try:
        disk.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=disk.folder).close()
    except OSError as error:
        fix = "Set OPSPEC_CACHE_DIR to a folder that can be written."
        yield Finding("cache", "problem", f"{disk.folder} cannot be written: {error.strerror}", fix)
        return
    if disk.folder.stat().st_mode & 0o002:
        yield Finding("cache", "problem", f"anyone can put kernels into {disk.folder}", f"Run: chmod o-w {disk.folder}")
    else:
        yield Finding("cache", "ok", f"{disk.folder}, {len(disk.entries())} kernels")


def _bundle() -> Iterator[Finding]:
    if bundle := selection.current_bundle():
        bundle.verify()
        yield Finding("bundle", "ok", str(bundle.folder))


def _tuning() -> Iterator[Finding]:
    if winners := tuning.load(settings.tuning_file()):
        yield Finding("tuning", "ok", f"{settings.tuning_file()}, {len(winners)} entries")


def _frameworks() -> Iterator[Finding]:
    providers = importlib.metadata.packages_distributions()  # CuPy has a name for each version of CUDA
    for name, oldest in _FRAMEWORKS.items():
        version = importlib.metadata.version(providers[name][0]) if name in providers else None
        if version is None:
            yield Finding(name, "note", "not installed, and not needed")
        elif tuple(int(part) for part in version.split(".")[:2] if part.isdecimal()) < oldest:
            yield Finding(name, "problem", f"{version} is too old", f"Install {name} {oldest[0]}.{oldest[1]} or later.")
        elif version.endswith("+cpu") and not gpu.absence():
            yield Finding(name, "note", f"{version} has no GPU tensors", f"Install a build of {name} for CUDA.")
        else:
            yield Finding(name, "ok", version)


def _kernel() -> Iterator[Finding]:
    backend = host_calls.default_backend(announce=False)
    place = f"the {'simulator' if isinstance(backend, host_calls.Simulator) else 'GPU'} ({backend.arch})"
    if not settings.may_compile():
        yield Finding("kernel", "note", "none was run, since OPSPEC_JIT is 0", "Run opspec check on the bundle's ops.")
        return
    arguments = {"q": e4m3.round([[1.5, -448]]), "scale": np.full((1, 1), 2, np.float32), "dtype": f32}
    result = block_dequant._runner.run(arguments, backend=backend).tolist()
    if result == [[3, -896]]:
        yield Finding("kernel", "ok", f"block_dequant gave the right result on {place}")
    else:
        yield Finding("kernel", "problem", f"block_dequant gave {result} on {place}", "Run opspec cache clear.")


def _examine(subject: str, examine: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from examine()
    except Error as error:  # each of ours says what to do
        yield Finding(subject, "problem", str(error))


def run(as_json: AsJson = False) -> None:
    """Examine the driver, the GPU, NVRTC, the cache and the frameworks, and run one kernel."""
    steps = {"driver": _driver, "NVRTC": _compiler, "cache": _cache, "bundle": _bundle, "tuning": _tuning}
    steps |= {"frameworks": _frameworks, "kernel": _kernel}
    findings = [finding for step in steps.items() for finding in _examine(*step)]
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            subject = "GPU" if finding.subject == "card" else finding.subject  # the JSON keeps its released name
            print(f"{finding.status:8} {subject:7} {finding.text}", *filter(None, [finding.fix]), sep=f"\n{'':17}")
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)
