"""Keep each op's last failing case in the cache folder, to be tried first next time."""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path

from opspec.runtime import settings
from opspec.spec.declaration import Declaration
from opspec.testing.cases import Case
from opspec.testing.fuzz_target import FuzzTarget


def _path(op: Declaration, fuzz_target: FuzzTarget) -> Path:
    origin = hashlib.sha256(f"{op.folder} {op.reference.__module__}".encode()).hexdigest()[:12]
    return settings.cache_folder() / "failures" / f"{op.name}-{origin}-{fuzz_target.backend}-{fuzz_target.arch}.json"


def recall(op: Declaration, fuzz_target: FuzzTarget) -> Case | None:
    try:
        stored = json.loads(_path(op, fuzz_target).read_text())
        return Case(**stored | {"gradient": tuple(stored.get("gradient", ()))})
    except (OSError, ValueError, TypeError):
        return None


def remember(op: Declaration, fuzz_target: FuzzTarget, case: Case) -> None:
    """A folder that cannot be written costs only the head start: the report holds the case too."""
    path = _path(op, fuzz_target)
    draft = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(dataclasses.asdict(case)))
        draft.replace(path)


def forget(op: Declaration, fuzz_target: FuzzTarget) -> None:
    with contextlib.suppress(OSError):
        _path(op, fuzz_target).unlink()
