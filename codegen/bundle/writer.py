"""From plans and their binaries to the files of a bundle."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opspec.codegen import documents
from opspec.codegen.bundle import destination, manifest
from opspec.codegen.bundle.contents import Specialisation
from opspec.codegen.cuda import compiler, nvrtc
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.entry import bound
from opspec.codegen.lowering.plan import KernelPlan
from opspec.codegen.origin import is_library
from opspec.version import VERSION


def write(
    folder: Path,
    contents: Sequence[Specialisation],
    builds: Mapping[KernelPlan, Build],
    exports: Mapping[str, bytes],
    with_cuda: bool,
) -> list[str]:
    """Return the files of the earlier bundle that were kept, since they may have been edited."""
    kernels: dict[str, bytes] = {}
    entries = [_entry(specialisation, builds, kernels, with_cuda) for specialisation in contents]
    return destination.replace(folder, kernels, _manifest(entries, {**kernels, **exports}), exports)


def _manifest(entries: list[dict[str, Any]], files: Mapping[str, bytes]) -> bytes:
    document = {
        "format": manifest.FORMAT,
        "version": manifest.VERSION,
        "note": f"Built by opspec {VERSION} with NVRTC {'.'.join(map(str, nvrtc.version()))}.",
        "files": [{"path": name, "sha256": manifest.digest(files[name])} for name in sorted(files)],
        "specialisations": entries,
    }
    return documents.dump({**document, "checksum": manifest.checksum(document)})


def _entry(
    specialisation: Specialisation, builds: Mapping[KernelPlan, Build], files: dict[str, bytes], with_cuda: bool
) -> dict[str, Any]:
    """Adds the kernels' files to `files`."""
    op, library = specialisation.op, is_library(specialisation.op)

    def describe(kernel: KernelPlan) -> dict[str, Any]:
        build = builds[kernel]
        cubin, ptx = build.binary.cubin, build.binary.ptx.encode()
        stem = f"kernels/{kernel.symbol}-{manifest.digest(cubin + ptx)[:16]}"
        files.update({f"{stem}.cubin": cubin, f"{stem}.ptx": ptx})
        if with_cuda and f"{stem}.cu" not in files:
            files[f"{stem}.cu"] = compiler.source_text(kernel, op.folder).encode()
        found = {"cubin": f"{stem}.cubin", "ptx": f"{stem}.ptx", "static_shared": build.binary.static_shared_bytes}
        templates = {} if library else manifest.own_digests(Sources.of(kernel, op.folder), build.files)
        # The digests are those of the compile, since a file may have been edited meanwhile.
        built = {name: digest and build.files[name] for name, digest in templates.items()}
        return manifest.kernel_to_json(bound(kernel, build.binary.signature)) | found | {"templates": built}

    plans = [
        manifest.plan_to_json(plan, specialisation.choices)
        | {"recipe": None if library else manifest.recipe(plan), "kernels": [*map(describe, plan.kernels)]}
        for plan in specialisation.plans
    ]
    key = {"op": op.name, "library": library, "arch": specialisation.arch, "choices": dict(specialisation.choices)}
    return key | {"plans": plans}
