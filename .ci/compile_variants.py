"""Compile each variant of each library op to a cubin for every tested architecture, and each dtype once."""

import itertools
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from opspec import CompileError
from opspec.codegen.architecture import TESTED
from opspec.codegen.choices import call_choices, example_size
from opspec.codegen.plan import Plan
from opspec.codegen.specialisation import plans
from opspec.runtime import registry
from opspec.spec.declaration import Declaration
from opspec.testing.targets import find, library

SLOW_SECONDS = 2  # what a first call should wait at most; only reported, since it depends on the machine


def possible(op: Declaration, variant: str, arch: str, narrowed: dict) -> Iterator[Plan]:
    sizes = {
        name: [n for n in (example_size(op, name), *(2**power for power in range(11)), 3) if not dim.objection(n)]
        for name, dim in op.dims.items()
        if dim.static
    }
    for choices in call_choices(op, sizes | narrowed):
        yield from plans(op, choices, arch, {"variant": variant})


def compile_op(name: str) -> tuple[list[tuple[float, str]], list[str]]:
    """Return the processor seconds that each kernel took, and the failures."""
    op, times, failures = find([name])[0]._declaration, [], []
    wanted = [next(possible(op, v.name, arch, {}), None) for v in op.variants for arch in TESTED]
    for dtype in op.dtypes.values():
        for format in dtype.formats:
            found = (possible(op, v.name, "sm_90a", {dtype.name: [format.name]}) for v in op.variants)
            wanted.append(next((p for p in itertools.chain(*found) if p.choices[dtype.name] == format.name), None))
    chosen = {str(plan): plan for plan in wanted if plan}
    reached = {plan.variant for plan in chosen.values()}
    failures += [f"{name}: variant {v.name} fits no tested architecture" for v in op.variants if v.name not in reached]
    for plan in chosen.values():
        for kernel in plan.kernels:
            started, before = time.process_time(), registry.current().compiles
            try:
                registry.current().binary(plan, kernel, op.folder)
            except CompileError as error:
                failures.append(str(error))
            if registry.current().compiles > before:
                times.append((time.process_time() - started, f"{kernel.template} of {plan}"))
    return times, failures


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(compile_op, sys.argv[1:] or [op.__name__ for op in library()]))
    all_times = sorted((entry for times, _ in results for entry in times), reverse=True)
    slow = sum(seconds > SLOW_SECONDS for seconds, _ in all_times)
    total = sum(seconds for seconds, _ in all_times)
    print(f"Compiled {len(all_times)} kernels in {total:.0f} processor seconds; {slow} took over {SLOW_SECONDS} s.")
    for seconds, what in all_times[: max(slow, 5)]:
        print(f"  {seconds:.2f} s  {what}")
    sys.exit("\n".join(failure for _, failures in results for failure in failures) or None)
