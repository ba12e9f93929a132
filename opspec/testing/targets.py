"""Find the ops that a command's targets name."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from opspec import ops
from opspec.codegen.migrations import current_name
from opspec.errors import ArgumentError, Error
from opspec.operation import Operation


def library() -> list[Operation]:
    """Every declared op of the library, with those that only its composed functions call."""
    families = [module for name, module in sorted(sys.modules.items()) if name.startswith(f"{ops.__name__}.")]
    return list(dict.fromkeys(op for module in families for op in declared_in(module)))


def _visible_in(module: ModuleType) -> list[Operation]:
    return list(dict.fromkeys(value for value in vars(module).values() if isinstance(value, Operation)))


def declared_in(module: ModuleType) -> list[Operation]:
    """A module's own ops, or the ops that it imports if it declares none."""
    return [op for op in _visible_in(module) if op.__module__ == module.__name__] or _visible_in(module)


def find(targets: Sequence[str] | None) -> list[Operation]:
    """A target is a library op's name, a module, `file.py`, or either with `:name`. None means the whole library."""
    return list(dict.fromkeys(op for target in targets for op in _resolve(target))) if targets else library()


def _resolve(target: str) -> list[Operation]:
    if named := [op for op in library() if op.__name__ == current_name(target)]:
        return named
    if target in ops.__all__ and (used := _visible_in(sys.modules[getattr(ops, target).__module__])):
        return used  # a function composed in Python stands for the ops of its module
    place, colon, name = target.rpartition(":")
    if not (colon and name.isidentifier()):
        place, name = target, ""
    module = _load_file(Path(place)) if place.endswith(".py") else _import(place)
    found = library() if module is ops else declared_in(module)
    if name and not isinstance(getattr(module, name, None), Operation):
        names = ", ".join(op.__name__ for op in found) or "none"
        raise ArgumentError(f"{place} has no op named {name}. It has: {names}.")
    if not found:
        raise ArgumentError(f"{place} declares no op.")
    return [getattr(module, name)] if name else found


def _import(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")
    try:
        exists = importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        exists = False
    if not exists:
        known = [*(op.__name__ for op in library()), *(path.name for path in Path().glob("*.py"))]
        near = difflib.get_close_matches(name, known, 1, 0.5)
        advice = f"Did you mean {near[0]}?" if near else "`opspec list` names the library's."
        raise ArgumentError(f"{name} is not a library op, a module or a .py file. {advice}")
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ArgumentError(f"There is no file {path}.")
    path, name = path.resolve(), path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, Error):
            error.args = (f"{path}: {error}",)
        raise
    return module
