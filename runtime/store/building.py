"""Compile many kernels at once, through the registry and its cache."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from opspec.codegen.cuda import compiler
from opspec.codegen.cuda.compiler import Build
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import KernelPlan, Plan
from opspec.runtime.store import registry


class Kernels:
    """The distinct kernels of some plans. Plans often share one."""

    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Plan, KernelPlan, Path]] = {}
        self._keys: dict[KernelPlan, str] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, plans: Iterable[Plan], folder: Path) -> None:
        for plan in plans:
            for kernel in plan.kernels:
                self._keys[kernel] = key = compiler.build_key(kernel, plan.arch, Sources.of(kernel, folder))
                self._jobs.setdefault(key, (plan, kernel, folder))

    def build(self, threads: int, advance: Callable[[], object] = lambda: None) -> dict[KernelPlan, Build]:
        """NVRTC lets other threads run. What was compiled before an interruption stays in the cache."""
        pool, builds = ThreadPoolExecutor(threads), {}
        try:
            keys = {pool.submit(registry.current().build, *job, True): key for key, job in self._jobs.items()}
            for future in as_completed(keys):
                builds[keys[future]] = future.result()
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return {kernel: builds[key] for kernel, key in self._keys.items()}
