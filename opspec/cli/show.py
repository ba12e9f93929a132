"""`opspec show`"""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from opspec.cli.console import AsJson, print_json
from opspec.cli.narrowing import narrow
from opspec.cli.targets import find
from opspec.codegen.architecture import canonical
from opspec.codegen.cuda import compiler
from opspec.codegen.lowering.choices import Choice, call_choices
from opspec.codegen.lowering.plan import Plan
from opspec.codegen.lowering.specialisation import plans
from opspec.errors import ArgumentError, CompileError
from opspec.runtime.call import host_calls
from opspec.runtime.store import registry
from opspec.spec.declaration import Declaration
from opspec.spec.summary import summary

_LISTINGS = ("cuda", "ptx")


def run(
    target: Annotated[str, typer.Argument(help="A library op, a module, file.py or file.py:name.")],
    arch: Annotated[str | None, typer.Option(help="As sm_90a. The default is the GPU's, or the simulator's.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=V1,V2", help="Choose a dtype, flag, optional input, static size, Param or variant."
        ),
    ] = None,
    cuda: Annotated[bool, typer.Option("--cuda", help="Print only the CUDA.")] = False,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print only the PTX.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an op's declaration, and one specialisation's CUDA, PTX, registers and spills."""
    try:
        arch = canonical(arch or host_calls.default_backend(announce=False).arch)
    except CompileError as error:
        raise ArgumentError(str(error)) from None
    ops = [op._declaration for op in find([target])]
    reports = [
        _report(op, _plan(op, combination, arch))
        for op, narrowed in zip(ops, narrow(ops, settings), strict=True)
        for combination in _combinations(narrowed)
    ]
    if as_json:
        return print_json(reports)
    only = [listing for listing, wanted in zip(_LISTINGS, (cuda, ptx), strict=True) if wanted]
    for report in reports:
        for listing in only or _LISTINGS:
            for kernel in report["kernels"]:
                print(f"// {listing.upper()} of {kernel['symbol']}\n{kernel[listing]}")
        if not only:
            _print_summary(report)  # last, where a terminal leaves it in view


def _combinations(narrowed: dict[str, list[Choice]]) -> Iterator[dict[str, list[Choice]]]:
    """One for each combination of the values that were set. A name with no value that fits the op stays empty."""
    alternatives = [[[value] for value in values] or [[]] for values in narrowed.values()]
    return (dict(zip(narrowed, values, strict=True)) for values in itertools.product(*alternatives))


def _plan(op: Declaration, narrowed: dict[str, list[Choice]], arch: str) -> Plan:
    pins = {name: values[0] for name, values in narrowed.items() if values and name in (*op.params, "variant")}
    for choices in call_choices(op, narrowed):
        for plan in plans(op, choices, arch, pins):
            if "variant" in pins or not isinstance(plan.prefer, int) or plan.prefer:
                return plan
    raise ArgumentError(f"{op.name} has no kernel for these settings on {arch}.")


def _report(op: Declaration, plan: Plan) -> dict[str, Any]:
    kernels = []
    for kernel in plan.kernels:
        binary = registry.current().binary(plan, kernel, op.folder)
        figures = ("registers", "spill_bytes", "stack_bytes", "static_shared_bytes")
        listings = {"cuda": compiler.source_text(kernel, op.folder), "ptx": binary.ptx}
        warnings = [line for line in binary.log.splitlines() if "warning" in line or "Performance Loss" in line]
        measured = {figure: getattr(binary, figure) for figure in figures}
        kernels.append(
            {
                "symbol": binary.symbol or kernel.symbol,
                "template": kernel.template,
                **measured,
                "warnings": warnings,
                **listings,
            }
        )
    return summary(op) | {"specialisation": str(plan), "kernels": kernels}


def _print_summary(report: dict[str, Any]) -> None:
    print(f"{report['call']}\n\n{report['doc']}")
    for section in ("inputs", "outputs", "saved", "dims", "dtypes", "params", "variants"):
        if report[section]:
            width = max(map(len, report[section]))
            print(f"\n{section}", *(f"  {name:{width}}  {text}" for name, text in report[section].items()), sep="\n")
    if report["backward"]:
        print(f"\nbackward\n  {report['backward']}, for the gradients of {', '.join(report['gradients'])}")
    if report["requires"]:
        print("\nrequires", *report["requires"], sep="\n  ")
    print(f"\n{report['specialisation']}")
    for kernel in report["kernels"]:
        print(
            f"  {kernel['template']}: {kernel['registers']} registers, {kernel['spill_bytes']} bytes spilled, "
            f"{kernel['stack_bytes']} bytes of stack, {kernel['static_shared_bytes']} bytes of static shared memory",
            *kernel["warnings"],
            sep="\n    ",
        )
