"""Expert dispatch, and with it the cost of a call, of a compile and of a hit in the disk cache."""

import ctypes
import tempfile
from functools import partial
from pathlib import Path

import torch
from cuda.bindings import driver

from benchmarks.cases import Bar, Case, Contest
from benchmarks.peers import Timed, compiled, eager, plain_triton
from opspec.codegen.cuda import nvrtc, render
from opspec.codegen.cuda.sources import Sources
from opspec.codegen.lowering.plan import Plan
from opspec.ops import dispatch_probability
from opspec.runtime.call.checks import check_call
from opspec.runtime.call.device_calls import CommandList
from opspec.runtime.call.selection import Selector
from opspec.runtime.gpu import device, modules
from opspec.runtime.store.disk_cache import DiskCache
from opspec.runtime.store.registry import Registry

_OP = dispatch_probability._declaration
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _inputs(count: int, width: int) -> Inputs:
    """256 experts with one to three copies each, in a table padded to `width`."""
    real = torch.arange(width, device="cuda") < torch.randint(1, 4, (256, 1), device="cuda")
    slots = torch.randint(0, 288, (256, width), device="cuda", dtype=torch.int32)
    ids = torch.randint(0, 256, (count,), device="cuda", dtype=torch.int32)
    return ids, torch.rand(256, width, device="cuda") * real, torch.where(real, slots, -1)


def _check(inputs: Inputs) -> None:
    assert (
        dispatch_probability(*inputs, seed=1).cpu().numpy() == dispatch_probability.reference(*inputs, seed=1)
    ).all()
    _require_fair_draws(inputs, partial(dispatch_probability, *inputs))


def _require_fair_draws(inputs: Inputs, dispatch: Timed) -> None:
    """Each id gets a copy of its own expert, and the first copy is drawn about as often as its weight says."""
    ids, weights, slots = inputs
    drawn = dispatch()[:, None] == slots[ids]
    chances = (weights[ids] * (slots[ids] == slots[ids, :1])).sum(1) / weights[ids].sum(1)
    assert drawn.any(1).all(), "an id got no copy of its expert"
    assert (drawn[:, 0].sum() - chances.sum()).abs() < 3 * len(ids) ** 0.5, "the draws do not follow the weights"


def _torch_dispatch(ids: torch.Tensor, weights: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    running = weights[ids].cumsum(1)
    threshold = torch.rand(len(ids), 1, device=ids.device) * running[:, -1:]
    return slots[ids, (running <= threshold).sum(1).clamp(max=slots.shape[1] - 1)]


def _commands(inputs: Inputs) -> CommandList:
    arguments = dict(zip(_OP.inputs, (*inputs, None, None, 0), strict=True))
    return CommandList(check_call(_OP, arguments), Selector(_OP, {}))


def _call() -> Contest:
    ids, weights, slots = inputs = _inputs(1024, 3)
    peers = eager(_torch_dispatch, partial(_require_fair_draws, inputs), *inputs)
    add = {"torch.add": lambda: torch.add(ids, ids)}
    return Contest(lambda: dispatch_probability(ids, weights, slots), partial(_check, inputs), peers, 0, yardsticks=add)


def _bound() -> Contest:
    """The yardstick is cuda-python's cuLaunchKernel on the same kernel, with every argument made beforehand."""
    inputs = _inputs(1024, 3)
    commands = _commands(inputs)
    (launch,), packet = commands.planned.launches, commands.commands[0](0)
    function = driver.cuKernelGetFunction(packet.kernel.handle)[1]
    fixed = (function, *launch.grid, *launch.block, 0, driver.CUstream(0))
    bare = partial(driver.cuLaunchKernel, *fixed, ctypes.addressof(packet.pointers), 0)

    def check(keep: object = (commands, packet)) -> None:
        _check(inputs)
        assert not bare()[0]

    return Contest(dispatch_probability.bind(*inputs, stream=0), check, {}, 0, yardsticks={"a bare launch": bare})


def _on_device(count: int, width: int, beside_narrow: bool = False) -> Contest:
    inputs, narrow = _inputs(count, width), _inputs(count, 3)
    fair = partial(_require_fair_draws, inputs)
    return Contest(
        ours=partial(dispatch_probability, *inputs),
        check=partial(_check, inputs),
        peers=plain_triton("dispatch.dispatch", fair, *inputs) | compiled(_torch_dispatch, fair, *inputs),
        bytes_moved=8 * count + 1024 * width,
        yardsticks={"a [256, 3] table": partial(dispatch_probability, *narrow)} if beside_narrow else {},
    )


def _fetch(commands: CommandList, folder: str) -> tuple[Plan, nvrtc.Binary]:
    """From the declaration to a binary, with nothing kept from earlier calls but what is in `folder`."""
    render._compiled.cache_clear()
    values = commands.call.values | {"SM_COUNT": commands.device.sm_count}
    plan = Selector(_OP, {}).select(commands.call.match.choices, commands.device.arch, values).program.plan
    return plan, Registry(DiskCache(Path(folder), 2**30)).binary(plan, plan.kernels[0], _OP.folder)


def _cold_compile() -> Contest:
    commands = _commands(_inputs(1024, 3))
    (kernel,) = commands.planned.program.plan.kernels
    source = render.render(kernel, Sources.of(kernel, _OP.folder)).located

    def ours() -> nvrtc.Binary:
        with tempfile.TemporaryDirectory() as folder:
            return _fetch(commands, folder)[1]

    def check() -> None:
        assert ours().cubin == nvrtc.compile_cuda(source, commands.device.arch).cubin

    alone = partial(nvrtc.compile_cuda, source, commands.device.arch)
    return Contest(ours, check, {}, 0, yardsticks={"NVRTC alone": alone})


def _cache_hit() -> Contest:
    commands, folder = _commands(_inputs(1024, 3)), tempfile.TemporaryDirectory()

    def ours() -> None:
        plan, binary = _fetch(commands, folder.name)
        modules.load.__wrapped__(device.get(0), binary.cubin, plan.kernels[0].symbol)

    def check() -> None:
        assert _fetch(commands, folder.name)[1].cubin == commands.planned.program.binaries[0].cubin

    return Contest(ours, check, {}, 0, facts={"10 ms": 10_000})


_case = partial(Case, "dispatch_probability")
CASES = [
    _case("1,024 ids, [256, 3]: host time", "headline", _call, Bar("torch.add", 1 / 1.35, 1), "host"),
    _case("the same, bound: host time", "headline", _bound, Bar("a bare launch", 1 / 1.15, 1 / 1.05), "host"),
    _case("the same: a cold compile", "extra", _cold_compile, Bar("NVRTC alone", 1 / 3, 1 / 1.5), "wall"),
    _case("the same: a load from the disk cache", "extra", _cache_hit, Bar("10 ms", 1, 1), "wall"),
    _case(
        "16,384 ids, [256, 288]",
        "headline",
        partial(_on_device, 16384, 288, True),
        Bar("a [256, 3] table", 1 / 3, 1 / 1.5),
    ),
    _case("8 ids, [256, 3]", "small", partial(_on_device, 8, 3)),
    _case("1,576 ids, [256, 287]", "ragged", partial(_on_device, 1576, 287)),
    _case("163,840 ids, [256, 288]", "large", partial(_on_device, 163840, 288)),
]
