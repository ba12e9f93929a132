"""From a declaration and its choices to plans."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from opspec.codegen.architecture import capability, shared_limit
from opspec.codegen.lowering.choices import Choices, facts, format_of
from opspec.codegen.lowering.entry import entry_of, options_of, with_choices
from opspec.codegen.lowering.plan import LIST_CAPACITY, Attributes, KernelPlan, MapLayout, Parameter, Plan, Scratch
from opspec.errors import CompileError
from opspec.spec.arguments import Flag, Scalar, Seed, Tensor, TensorList
from opspec.spec.declaration import Declaration
from opspec.spec.expr import Node, Size, evaluate, substitute
from opspec.spec.formats import Format
from opspec.spec.kernels import MAX_CLUSTER, Kernel, TensorMap, Variant
from opspec.spec.symbols import Dim, DType, stride


def plans(op: Declaration, choices: Choices, arch: str, pins: Choices | None = None) -> list[Plan]:
    """The plans that a call with these choices might take, in order. `pins` may fix Params and the `variant`."""
    pins = pins or {}
    found = []
    for variant in op.variants:
        if pins.get("variant", variant.name) != variant.name:
            continue
        params = {name: pins.get(name, param.default) for name, param in op.params_of(variant).items()}
        plan = specialise(op, variant, {**choices, **params}, arch)
        if plan is not None:
            found.append(plan)
            if _always(plan.when) and _always(plan.prefer):
                break
    return found


def preference(plan: Plan, pins: Choices) -> Size:
    """The condition on which a plan is taken, if no earlier one was."""
    return plan.when if "variant" in pins else substitute(_both(plan.when, plan.prefer), {})


def candidates(built: Sequence[Plan], pins: Choices) -> list[tuple[Plan, Size]]:
    """How a build's plans are tried, each on its condition: first as preferred, and then as merely correct."""
    preferred = [(plan, preference(plan, pins)) for plan in built if not (pins and plan.tuned)]
    return preferred + [(plan, plan.when) for plan in sorted(built, key=lambda plan: plan.tuned)]


def _always(condition: Size) -> bool:
    return isinstance(condition, int) and bool(condition)


def specialise(op: Declaration, variant: Variant, choices: Choices, arch: str, keep_idle: bool = False) -> Plan | None:
    """Return the variant's plan, or None if these choices rule it out. `choices` includes the variant's Params.

    A kernel whose grid these choices make empty is left out, and so never compiled, unless it is to be kept.
    """
    known = facts(op, choices) | {"ARCH": capability(arch), "SHARED_LIMIT": shared_limit(arch)}
    when = substitute(functools.reduce(_both, (condition for condition, _ in op.requires_arch), variant.when), known)
    if isinstance(when, int) and not when:
        return None
    scratch = tuple(
        Scratch(name, format_of(tensor.dtype, choices), substitute(_product(tensor.sizes), known), tensor.fill)
        for name, tensor in variant.scratch.items()
    )
    grids = [[substitute(size, known) for size in kernel.grid] for kernel in variant.kernels]
    busy = [i for i, grid in enumerate(grids) if keep_idle or not any(isinstance(n, int) and n <= 0 for n in grid)]
    kernels = tuple(_kernel_plan(op, variant, index, choices, known) for index in busy or [0])
    prefer = substitute(_preference(op, variant), {name: p.default for name, p in op.params.items()} | known)
    return Plan(op.name, variant.name, arch, dict(choices), when, prefer, scratch, kernels)


def _both(first: Size, second: Size) -> Size:
    return Node("and", (first, second))


def _preference(op: Declaration, variant: Variant) -> Size:
    """Variants are tried in order, so the cheapest is the first that no later one undercuts."""
    prefer = variant.prefer
    for later in op.variants[op.variants.index(variant) + 1 :]:
        if variant.cost is not None and later.cost is not None:
            undercuts = _both(_both(later.when, later.prefer), Node("<", (later.cost, variant.cost)))
            prefer = _both(prefer, Node("not", (undercuts,)))
    return prefer


def _attributes(op: Declaration, kernel: Kernel, known: Mapping[str, int]) -> Attributes:
    """Before Hopper no kernel starts early, so `pdl` has nothing to ask for."""
    cluster = tuple(evaluate(size, known) for size in kernel.cluster)
    if min(cluster) < 1 or math.prod(cluster) > MAX_CLUSTER:
        raise CompileError(f"{op.name}: {kernel.template} has a cluster of {cluster}, expected 1 to 8 blocks.")
    if math.prod(cluster) > 1 and known["ARCH"] < 90:
        raise CompileError(
            f"{op.name}: {kernel.template} uses clusters, which sm_{known['ARCH']} lacks. "
            "Put ARCH >= 90 into `requires`, or into the variant's `when`."
        )
    return Attributes(cluster, kernel.cooperative, kernel.pdl and known["ARCH"] >= 90)


def _product(sizes: Sequence[Size]) -> Size:
    product = sizes[0] if sizes else 1
    for size in sizes[1:]:
        product = product * size
    return product


def _kernel_plan(
    op: Declaration, variant: Variant, index: int, choices: Choices, known: Mapping[str, int]
) -> KernelPlan:
    kernel = variant.kernels[index]
    defined = {**variant.define, **kernel.define}
    sizes: dict[str, Size] = {**op.dims, **op.params_of(variant)}
    sizes |= {name: value for name, value in defined.items() if not isinstance(value, str)}
    sizes |= {name: kind for name, kind in op.inputs.items() if isinstance(kind, Dim)}
    sizes = {name: substitute(size, known) for name, size in sizes.items()}
    block = tuple(substitute(size, known) for size in kernel.block)
    fixed_block = [size for size in block if isinstance(size, int)]
    bounds = [math.prod(fixed_block)] if len(fixed_block) == 3 else []
    if kernel.min_blocks is not None:
        bounds = [*(bounds or [1024]), evaluate(kernel.min_blocks, known)]
    stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in kernel.template.split("/")[-1].split(".")[0])
    attributes = _attributes(op, kernel, known)
    plan = KernelPlan(
        symbol=f"{op.name}_kernel" if len(variant.kernels) == 1 else f"{op.name}_{index}_{stem}",
        template=kernel.template,
        parameters=(
            *_argument_parameters(op, variant, choices, attributes),
            *(
                Parameter(name, "size", "const int64_t", size=size)
                for name, size in sizes.items()
                if not isinstance(size, int)
            ),
            *_map_parameters(op, variant, kernel, choices, known),
        ),
        grid=tuple(substitute(size, known) for size in kernel.grid),
        block=block,
        shared=substitute(kernel.shared, known),
        launch_bounds=tuple(bounds),
        types={name: str(choices[name]) for name in op.dtypes},
        constants={"ARCH": known["ARCH"]} | {name: size for name, size in sizes.items() if isinstance(size, int)},
        switches={
            name if isinstance(op.inputs[name], Flag) else f"has_{name}": bool(choices[name]) for name in op.switches
        },
        texts={name: value for name, value in defined.items() if isinstance(value, str)},
        attributes=attributes,
        source=kernel.source,
        include=kernel.include,
        shared_type=kernel.shared_type,
    )
    if kernel.entry is not None:
        arrays = {**op.tensors, **op.outputs, **variant.scratch}
        formats = {name: format_of(tensor.dtype, choices) for name, tensor in arrays.items()}
        plan = dataclasses.replace(plan, entry=entry_of(kernel, plan, known, formats))
    if plan.is_plain and plan.shared_type:
        plan = dataclasses.replace(plan, shared_type=with_choices(plan.shared_type, plan))
    return dataclasses.replace(plan, options=options_of(kernel, plan)) if kernel.options else plan


def _c_type(dtype: Format | DType) -> str:
    return dtype.name if isinstance(dtype, DType) else dtype.c_type


def _argument_parameters(
    op: Declaration, variant: Variant, choices: Choices, attributes: Attributes
) -> Iterator[Parameter]:
    # __restrict__ lets the compiler move a load above griddepcontrol.wait, where it would read what is not yet written.
    restrict = "" if attributes.pdl else " __restrict__"
    for name, kind in {**op.inputs, **op.outputs, **variant.scratch}.items():
        if isinstance(kind, TensorList):
            yield Parameter(name, "list", f"const __grid_constant__ ArrayList<{_c_type(kind.dtype)}, {LIST_CAPACITY}>")
        elif isinstance(kind, Tensor):
            const = "const " if name in op.inputs and not kind.inplace else ""
            yield Parameter(name, "pointer", f"{const}{_c_type(kind.dtype)}*{restrict}")
            for axis in kind.strides:
                yield Parameter(f"{name}_stride{axis}", "size", "const int64_t", size=stride(name, axis))
        elif isinstance(kind, Scalar):
            c_type = _c_type(kind.dtype) if kind.count is None else f"Tuple<{_c_type(kind.dtype)}, {kind.count}>"
            yield Parameter(name, "scalar", f"const {c_type}", format_of(kind.dtype, choices), kind.count or 1)
        elif isinstance(kind, Seed):
            yield Parameter(name, "seed", "const Seed")


def _map_parameters(
    op: Declaration, variant: Variant, kernel: Kernel, choices: Choices, known: Mapping[str, int]
) -> Iterator[Parameter]:
    arrays = {**op.tensors, **op.outputs, **variant.scratch}
    for name, map in kernel.maps.items():
        tensor = arrays[map.array]
        if tensor.optional and not choices[map.array]:
            continue
        format = format_of(tensor.dtype, choices)
        shape = tensor.sizes if map.shape is None else map.shape
        layout = MapLayout(
            map.array,
            format,
            shape=tuple(substitute(size, known) for size in shape),
            strides=tuple(substitute(size * format.size, known) for size in _map_strides(map, tensor, shape)),
            box=tuple(evaluate(size, known) for size in map.box),
            swizzle=evaluate(map.swizzle, known),
        )
        yield Parameter(name, "map", "const __grid_constant__ TensorMap", map=layout)


def _map_strides(map: TensorMap, tensor: Tensor, shape: Sequence[Size]) -> Sequence[Size]:
    if map.strides is not None:
        return map.strides
    return [
        stride(map.array, axis) if tensor.strides else _product(shape[axis + 1 :]) for axis in range(len(shape) - 1)
    ]
