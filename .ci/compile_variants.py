"""Compile each variant of each library op to a cubin for every tested architecture, and each dtype once."""

import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from opspec import ARCH, CompileError
from opspec.codegen.architecture import TESTED, capability
from opspec.codegen.lowering.choices import call_choices, example_size
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import plans
from opspec.runtime.store import registry
from opspec.spec.declaration import Declaration
from opspec.spec.expr import substitute
from opspec.spec.kernels import Variant
from opspec.testing.targets import find

SLOW_SECONDS = 2  # what a first call should wait at most; only reported, since it depends on the machine


def possible(op: Declaration, variant: Variant, arch: str) -> Iterator[Plan]:
    when = substitute(variant.when, {str(ARCH): capability(arch)})
    if isinstance(when, int) and not when:
        return  # there may be millions of choices to try in vain
    sizes = {
        name: [n for n in (example_size(op, name), *(2**power for power in range(11)), 3) if not dim.objection(n)]
        for name, dim in op.dims.items()
        if dim.static
    }
    for choices in call_choices(op, sizes):
        yield from plans(op, choices, arch, {"variant": variant.name})


def chosen(op: Declaration) -> list[Plan]:
    wanted = [next(possible(op, variant, arch), None) for variant in op.variants for arch in TESTED]
    for name, dtype in op.dtypes.items():
        for format in dtype.formats:
            # Options go on first, since the dtype may be that of an optional input.
            narrowed = dict.fromkeys(op.switches, (True, False)) | {name: [format.name]}
            found = (plan for c in call_choices(op, narrowed) for plan in plans(op, c, "sm_90a")[:1])
            wanted.append(next((plan for plan in found if plan.choices[name] == format.name), None))
    distinct = {str(plan): plan for plan in wanted if plan}
    for variant in op.variants:
        if not any(plan.variant == variant.name for plan in distinct.values()):
            sys.exit(f"{op.name}: variant {variant.name} fits no tested architecture.")
    return list(distinct.values())


def compile_plan(index: int) -> tuple[list[tuple[float, str]], list[str]]:
    """Return the processor seconds of each kernel that was not in the cache, and the failures."""
    (op, plan), times, failures = JOBS[index], [], []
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
    JOBS = [(op._declaration, plan) for op in find(sys.argv[1:]) for plan in chosen(op._declaration)]
    print(f"Compiling {len(JOBS)} plans", flush=True)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(compile_plan, range(len(JOBS))))
    all_times = sorted((entry for times, _ in results for entry in times), reverse=True)
    slow = sum(seconds > SLOW_SECONDS for seconds, _ in all_times)
    total = sum(seconds for seconds, _ in all_times)
    print(f"Compiled {len(all_times)} kernels in {total:.0f} processor seconds; {slow} took over {SLOW_SECONDS} s.")
    for seconds, what in all_times[: max(slow, 5)]:
        print(f"  {seconds:.2f} s  {what}")
    sys.exit("\n".join(failure for _, failures in results for failure in failures) or None)
