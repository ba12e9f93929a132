"""Write a bundle. Kernels are named by their content, so the old bundle is whole until its manifest is replaced."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opspec.codegen import documents
from opspec.codegen.bundle import manifest
from opspec.codegen.bundle.contents import Specialisation
from opspec.codegen.cuda import compiler, nvrtc
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import KernelPlan
from opspec.codegen.origin import is_library
from opspec.errors import ArgumentError
from opspec.version import VERSION

_KERNEL_FILE = re.compile(r"\w+-[0-9a-f]{16}\.(cubin|ptx|cu)|\.[0-9a-f]{32}\.part")
_EXPORT = re.compile(r'"path": "(\w+\.(?:c|h|txt))"')


def check_destination(folder: Path, exports: Sequence[str] = ()) -> list[str]:
    """Refuse a folder that is neither empty nor a bundle, even a damaged one. Return its exported C files."""
    try:
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return []
        text = (folder / manifest.NAME).read_text(errors="replace")
    except OSError:
        text = ""
    if not re.search(rf'"format"\s*:\s*"{manifest.FORMAT}"', text):
        raise ArgumentError(f"{folder} is not a bundle, so it is left as it is. Give --out a new or empty folder.")
    ours = _EXPORT.findall(text)
    for name in exports:
        if name not in ours and (folder / name).exists():
            raise ArgumentError(f"{folder / name} is not part of the bundle, and would be overwritten. Move it away.")
    return ours


def write(
    folder: Path,
    contents: Sequence[Specialisation],
    builds: Mapping[KernelPlan, Build],
    exports: Mapping[str, bytes],
    with_cuda: bool,
) -> None:
    kernels: dict[str, bytes] = {}
    entries = [_entry(specialisation, builds, kernels, with_cuda) for specialisation in contents]
    text = _manifest(entries, {**kernels, **exports})
    with documents.writing_in(folder):
        old_exports = check_destination(folder, list(exports))
        if not (folder / manifest.NAME).exists():  # whatever happens next, a later build knows the folder as ours
            documents.write_whole({folder / manifest.NAME: _manifest([], {})})
        (folder / "kernels").mkdir(exist_ok=True)
        files = {**kernels, manifest.NAME: text, **exports}
        documents.write_whole({folder / name: data for name, data in files.items()})
        old = [f"kernels/{file.name}" for file in (folder / "kernels").iterdir() if _KERNEL_FILE.fullmatch(file.name)]
        for name in {*old, *old_exports} - {*kernels, *exports}:
            (folder / name).unlink(missing_ok=True)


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
        templates = {} if library else manifest.own_digests(Sources.of(kernel.template, op.folder), build.files)
        # The digests are those of the compile, since a file may have been edited meanwhile.
        built = {name: digest and build.files[name] for name, digest in templates.items()}
        return manifest.kernel_to_json(kernel) | found | {"templates": built}

    plans = [
        manifest.plan_to_json(plan, specialisation.choices)
        | {"recipe": None if library else manifest.recipe(plan), "kernels": [*map(describe, plan.kernels)]}
        for plan in specialisation.plans
    ]
    key = {"op": op.name, "library": library, "arch": specialisation.arch, "choices": dict(specialisation.choices)}
    return key | {"plans": plans}
