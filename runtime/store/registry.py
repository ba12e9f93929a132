"""The kernel registry: binaries from memory, then from disk, and only then from the compiler."""

import functools
import os
import threading
import time
from collections import OrderedDict
from pathlib import Path

from opspec.codegen.cuda import compiler
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.nvrtc import Binary
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.entry import bound
from opspec.codegen.lowering.plan import KernelPlan, Plan
from opspec.errors import CompileError
from opspec.runtime import settings
from opspec.runtime.store.disk_cache import DiskCache

_KEPT_IN_MEMORY = 256


class Registry:
    def __init__(self, disk: DiskCache) -> None:
        self.disk = disk
        self.compiles = 0
        self._builds: OrderedDict[str, Build] = OrderedDict()
        self._table_lock = threading.Lock()
        self._key_locks = [threading.Lock() for _ in range(64)]  # threads that want one kernel compile it once

    def binary(self, plan: Plan, kernel: KernelPlan, folder: Path) -> Binary:
        return self.build(plan, kernel, folder, settings.may_compile()).binary

    def build(self, plan: Plan, kernel: KernelPlan, folder: Path, may_compile: bool) -> Build:
        sources = Sources.of(kernel, folder)
        key = compiler.build_key(kernel, plan.arch, sources)
        with self._key_locks[int(key[:4], 16) % len(self._key_locks)]:
            build = self._builds.get(key)
            if build is None or not build.is_current(sources):
                build = self._load_or_compile(key, plan, kernel, folder, may_compile)
            with self._table_lock:
                self._builds[key] = build
                self._builds.move_to_end(key)
                if len(self._builds) > _KEPT_IN_MEMORY:
                    self._builds.popitem(last=False)
        try:
            bound(kernel, build.binary.signature)  # one binary serves any `args`, so they are checked each time
        except CompileError as error:
            raise CompileError(f"{plan} does not fit {kernel.template}.\n{error}") from None
        return build

    def _load_or_compile(self, key: str, plan: Plan, kernel: KernelPlan, folder: Path, may_compile: bool) -> Build:
        label = f"{plan}, {Path(kernel.template).name}"
        stored = self.disk.read(key)
        if stored is not None and stored[1].is_current(Sources.of(kernel, folder)):
            self.disk.touch(key)
            settings.logger().debug("loaded %s from the cache", label)
            return stored[1]
        cause = "not in the cache"
        if self.disk.holds(key):
            cause = "an included template changed" if stored else "its cache entry was damaged"
        if not may_compile:
            raise CompileError(f"{label} has to be compiled ({cause}), which OPSPEC_JIT=0 forbids.")
        started = time.perf_counter()
        try:
            build = compiler.build(kernel, plan.arch, Sources.of(kernel, folder))
        except CompileError as error:
            raise CompileError(f"{plan} did not compile.\n{error}") from None
        self.compiles += 1
        settings.logger().info("compiled %s in %.0f ms: %s", label, 1000 * (time.perf_counter() - started), cause)
        self.disk.write(key, label, build)
        return build


@functools.cache
def _registry(folder: Path, limit: int) -> Registry:
    return Registry(DiskCache(folder, limit))


def current() -> Registry:
    """The registry that the environment asks for."""
    return _registry(settings.cache_folder(), settings.cache_limit())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_registry.cache_clear)  # another thread may have held a lock
