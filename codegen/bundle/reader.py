"""Serve plans and binaries from a bundle. Nothing is written, and NVRTC is not loaded."""

import json
from dataclasses import dataclass
from pathlib import Path

from opspec.codegen.architecture import serves, specific_first
from opspec.codegen.bundle import manifest
from opspec.codegen.bundle.manifest import Json
from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.choices import Choices, is_set
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import specialise
from opspec.codegen.migrations import current_specialisation
from opspec.codegen.origin import build_command, is_library
from opspec.errors import CompileError
from opspec.spec.arguments import Scalar, Seed, Tensor
from opspec.spec.declaration import Declaration

_PASSED = Tensor | Scalar | Seed


@dataclass(frozen=True, eq=False)
class Stored:
    plan: Plan
    data: Json


class Bundle:
    """Opening one checks its manifest. Each kernel's files are checked when they are first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            document = json.loads((folder / manifest.NAME).read_bytes())
        except OSError as error:
            raise CompileError(f"{folder} is not a bundle: cannot read {manifest.NAME}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"{manifest.NAME} is not JSON ({error})") from None
        if not isinstance(document, dict) or document.get("format") != manifest.FORMAT:
            raise CompileError(f"{folder} is not a bundle, or is damaged: its {manifest.NAME} is not opspec's.")
        if isinstance(version := document.get("version"), int) and version > manifest.VERSION:
            raise CompileError(
                f"The bundle {folder} is in version {version} of the format, and this opspec reads "
                f"{manifest.VERSION}. Upgrade opspec, or build the bundle again."
            )
        if document.get("checksum") != manifest.checksum(document):
            raise self._damaged(f"{manifest.NAME} does not match its checksum")
        self.files: dict[str, str] = {file["path"]: file["sha256"] for file in document["files"]}
        self._specialisations: list[Json] = [*map(current_specialisation, document["specialisations"])]

    def _damaged(self, how: str) -> CompileError:
        return CompileError(f"The bundle {self.folder} is damaged: {how}. Copy or build it again.")

    def _of(self, op: Declaration) -> list[Json]:
        return [
            entry for entry in self._specialisations if (entry["op"], entry["library"]) == (op.name, is_library(op))
        ]

    def _serving(self, op: Declaration, arch: str) -> list[Json]:
        entries = (entry for entry in self._of(op) if serves(entry["arch"], arch))
        return sorted(entries, key=lambda entry: (entry["arch"] != arch, specific_first(entry["arch"])))

    def architectures(self, op: Declaration) -> list[str]:
        return sorted({entry["arch"] for entry in self._of(op)})

    def plans(self, op: Declaration, arch: str) -> list[Plan]:
        """Every plan that it holds for the op."""
        entries = self._serving(op, arch)
        return [stored.plan for entry in entries for stored in self._stored(op, entry, entry["choices"])]

    def find(self, op: Declaration, choices: Choices, arch: str) -> list[Stored]:
        """The plans for calls with these choices, in the order in which they are tried."""
        entries = (entry for entry in self._serving(op, arch) if _fits(op, entry["choices"], choices))
        return next((self._stored(op, entry, choices) for entry in entries), [])

    def _stored(self, op: Declaration, entry: Json, choices: Choices) -> list[Stored]:
        stored = [
            Stored(manifest.plan_from_json(data, op.name, entry["arch"], choices), data) for data in entry["plans"]
        ]
        for one in stored:
            if change := _changed_argument(op, one.plan) if is_library(op) else _change(op, one):
                raise CompileError(
                    f"The bundle {self.folder} is stale: it was built from an older {change}. Build it again, "
                    f"as with:\n  {build_command(op, one.plan)}"
                )
        return stored

    def binaries(self, stored: Stored) -> tuple[Binary, ...]:
        return tuple(
            Binary(
                self._read(kernel["cubin"]),
                self._read(kernel["ptx"]).decode(),
                f"{kernel['static_shared']} bytes smem",  # all of the compiler's log that a launch needs
            )
            for kernel in stored.data["kernels"]
        )

    def verify(self) -> None:
        """Check every file now, the C library's too."""
        for name in self.files:
            self._read(name)

    def _read(self, name: str) -> bytes:
        try:
            data = (self.folder / name).read_bytes()
        except OSError as error:
            raise self._replaced() or self._damaged(f"cannot read {name}: {error.strerror}") from None
        if not manifest.matches(name, data, self.files[name]):
            raise self._replaced() or self._damaged(f"{name} does not match its checksum")
        return data.replace(b"\r\n", b"\n") if name.endswith(".ptx") else data

    def _replaced(self) -> CompileError | None:
        if Bundle(self.folder).files == self.files:
            return None
        return CompileError(
            f"The bundle {self.folder} was replaced after this process opened it, and no longer holds the kernel for "
            "this call. Restart the process. To change bundles under a running server, build into a new folder."
        )


def _fits(op: Declaration, stored: Choices, choices: Choices) -> bool:
    """A library op may have gained options since. A call that leaves them off is the call that was built."""
    gained = choices.keys() - stored.keys()
    used = (
        choices[name] if name in op.switches else name in op.dtypes and is_set(op, name, choices) for name in gained
    )
    return stored.items() <= choices.items() and not any(used) and (not gained or is_library(op))


def _changed_argument(op: Declaration, plan: Plan) -> str | None:
    """A stored kernel takes its arguments by name. One that it lacks would be ignored, and one that is gone be null."""
    declared = {name: kind for name, kind in {**op.inputs, **op.outputs}.items() if isinstance(kind, _PASSED)}
    present = [name for name in declared if name not in op.switches or plan.choices.get(name)]
    strides = [f"{name}_stride{axis}" for name in present if name in op.tensors for axis in op.tensors[name].strides]
    parameters = plan.kernels[0].parameters
    lacking = {*present, *strides} - {p.name for p in parameters}
    taken = {p.name for p in parameters if p.kind not in ("size", "map")}
    differing = lacking | (taken - {*declared, *(scratch.name for scratch in plan.scratch)})
    return f"{op.name}, whose arguments differ in {', '.join(sorted(differing))}" if differing else None


def _change(op: Declaration, stored: Stored) -> str | None:
    """What differs between a user's op and the one that was built."""
    plan, today = stored.plan, None
    for variant in op.variants:
        if variant.name == plan.variant and op.params_of(variant).keys() == stored.data["params"].keys():
            is_whole = len(plan.kernels) == len(variant.kernels)  # version 1 held even those that never launch
            today = specialise(op, variant, plan.choices, plan.arch, keep_idle=is_whole)
    if today is None or manifest.recipe(today) != stored.data["recipe"]:
        return f"declaration of {op.name}"
    for kernel, data in zip(today.kernels, stored.data["kernels"], strict=True):
        sources = Sources.of(kernel, op.folder)
        for name, digest in manifest.own_digests(sources, data["templates"]).items():
            if digest != data["templates"][name]:
                return f"template of {op.name} ({sources.path(name) or name} has changed)"
    return None
