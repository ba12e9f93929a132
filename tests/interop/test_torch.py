import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import opspec
from examples.axpy.axpy import axpy
from opspec.ops import block_dequant, dispatch_probability, fused_stack_quant
from tests.interop.compiling import compiled
from tests.runtime.gpu.fake_driver import FakeDriver
from tests.samples.ops import histogram, update
from tests.samples.trainable import dropout, wave

torch = pytest.importorskip("torch")


def test_a_cold_op_compiles_into_one_graph_for_every_size(device, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path))
    cold = opspec.Operation(axpy._declaration)
    function = compiled(lambda x: cold(x + 1, x, a=2.0) * 2, device, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (5, 300, 77):
            x = torch.arange(size, dtype=torch.float32, device=device)
            assert torch.equal(function(x), 6 * x + 4)


def test_lists_dtypes_sizes_and_out_are_traced(device):
    def function(a, b, labels, out):
        q, scale = fused_stack_quant([a, b], pow2=True)
        block_dequant(q, scale, dtype=opspec.f32, out=out)
        return histogram(labels, labels.shape[0] - 1, 2)[0]

    a, out = torch.full((128, 8), 1.5, device=device), torch.zeros(256, 8, device=device)
    counts = compiled(function, device, dynamic=True)(a, -a, torch.tensor([1, 1, 0], device=device).int(), out)
    assert torch.equal(out, torch.cat([a, -a])) and counts.tolist() == [2, 4]


def test_updates_in_place_are_kept_and_ordered(device):
    def twice(state, x):
        update(state, x)
        return update(state, x, limits=(0.0, 1.0)) + state

    state = torch.zeros(2, 3, device=device)
    assert (compiled(twice, device)(state, torch.full_like(state, 2)) == 5).all() and (state == 3).all()


def test_two_unseeded_calls_are_not_merged_and_a_large_seed_survives(device):
    ids = torch.zeros(200, dtype=torch.int32, device=device)
    table = torch.ones(1, 4, device=device), torch.arange(4, device=device)[None]
    draw = compiled(lambda ids: [dispatch_probability(ids, *table, seed=s) for s in (None, None, 2**64 - 1)], device)
    first, second, seeded = draw(ids)
    assert not torch.equal(first, second) and torch.equal(seeded, dispatch_probability(ids, *table, seed=2**64 - 1))


@pytest.mark.gpu
def test_cuda_graph_mode_follows_new_input():
    function = torch.compile(lambda x: axpy(x + 1, x) * 2, fullgraph=True, mode="reduce-overhead")
    for value in range(4):
        assert (function(torch.full((99,), float(value), device="cuda")) == 4 * value + 2).all()


@pytest.mark.parametrize("op", [axpy, update, fused_stack_quant])
def test_opcheck_passes(op, device):
    from opspec.interop import torch_ops

    x = torch.randn(2, 4, device=device)
    passed = {axpy: (x[0], x[1]), update: (x.clone(), x), fused_stack_quant: ([x, x + 1],)}[op]
    arguments = op._name_arguments(passed, {}, op._declaration.signature)
    overload = getattr(torch_ops.register(op._runner), "mutating" if op is update else "default")
    report = torch.library.opcheck(overload, torch_ops.flatten(op._declaration, arguments, {}))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiling", [False, True])
def test_a_backward_pass_is_refused_but_the_forward_pass_works(device, compiling):
    def function(x):
        return axpy(x, x) + x

    x = torch.ones(4, device=device)
    axpy(x, x), axpy(x, x)  # a launcher for these shapes must not take the call
    result = (compiled(function, device) if compiling else function)(x.requires_grad_())
    assert result.tolist() == [3] * 4
    with pytest.raises(opspec.Error, match="axpy is forward-only"):
        result.sum().backward()


def test_updated_state_carries_the_refusal_too(device):
    state, x = torch.zeros(2, 2, device=device), torch.ones(2, 2, device=device, requires_grad=True)
    update(state, x)
    with pytest.raises(opspec.Error, match="update is forward-only"):
        (state + x).sum().backward()
    with pytest.raises(opspec.ArgumentError, match="leaf tensor"):
        update(x, state.detach())
    with pytest.raises(opspec.ArgumentError, match="hidden from autograd"):
        axpy.bind(x[0], x[1])


def test_autograd_notices_a_saved_tensor_that_an_op_overwrote(device):
    weight, x = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    for _ in range(2):
        product = (weight * x).sum()
        axpy(torch.ones_like(x), torch.ones_like(x), out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_meta_tensors_give_shapes():
    q, scale = fused_stack_quant(torch.empty(2, 576, 7168, device="meta"))
    assert (q.shape, q.dtype, scale.shape) == ((1152, 7168), torch.float8_e4m3fn, (10, 56))


def test_functional_is_traced(device):
    state = torch.zeros(2, 3, device=device)
    before, after = compiled(lambda state: update.functional(state, state + 2), device)(state)
    assert (before == 0).all() and (after == 2).all() and (state == 0).all()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("place", ["cpu", "fake driver", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_launch_is_never_hidden_from_a_tracer_or_a_tangent(place, monkeypatch):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    if place == "fake driver":
        FakeDriver().install(monkeypatch).with_torch(monkeypatch)
    op = opspec.Operation(dataclasses.replace(axpy._declaration))  # with launchers and a custom op of its own
    x, y = torch.ones(2, 4, device="cuda" if place == "cuda" else "cpu")
    for _ in range(3):
        op(x, y)  # so that a launcher knows these shapes
    with pytest.raises(opspec.ArgumentError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x, y: op(x, y), (x, y))
    with forward_ad.dual_level(), pytest.raises(opspec.ArgumentError, match="no tangent can pass"):
        op(forward_ad.make_dual(x, y), y)
    graph = make_fx(lambda x, y: op(x, y))(x, y)
    assert "opspec.axpy" in graph.code
    assert place == "fake driver" or graph(5 * x, y).tolist() == [6] * 4


def test_meta_tensors_are_refused_beside_real_arrays():
    real, meta = torch.ones(3), torch.ones(3, device="meta")
    for call, words in [
        (lambda: axpy(real, meta), "y is on meta, but x is on cpu"),
        (lambda: axpy(meta, real), "y is on cpu, but x is on meta"),
        (lambda: axpy(real, real, out=meta), "out is on meta"),
        (lambda: axpy(meta, np.ones(3, "f4")), "y is a ndarray"),
        (lambda: fused_stack_quant([real[None], meta[None]]), "is on meta"),
    ]:
        with pytest.raises(opspec.ArgumentError, match=words):
            call()


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_wrap_others_are_refused():
    from torch import distributed
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    x = torch.ones(4)
    with pytest.raises(opspec.ArgumentError, match="a MaskedTensor cannot run an op"):
        axpy(torch.masked.masked_tensor(x, x > 0), x)

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(x, init_device_mesh("cpu", (1,)))
        with pytest.raises(opspec.ArgumentError, match=r"a DTensor cannot run an op. Pass its to_local\(\)"):
            axpy(sharded, sharded)
    finally:
        distributed.destroy_process_group()


def test_an_exported_program_loads_and_trains_in_another_process(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return wave.specialize(variant="portable")(x, w)[0]

    torch.export.save(torch.export.export(Model(), (torch.ones(2, 3), torch.ones(3))), tmp_path / "model.pt2")
    program = f"""
import torch, opspec, tests.samples.trainable
opspec.register_torch_ops()
x = torch.full((2, 3), 0.25, requires_grad=True)
y = torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x, torch.full((3,), 2.0))
y.sum().backward()
torch.testing.assert_close((y, x.grad), ((2 * x).sin(), 2 * (2 * x).cos()))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("compiling", [False, True])
def test_unseeded_draws_follow_torchs_generator(device, compiling):
    draw, x = compiled(lambda x: dropout(x), device) if compiling else dropout, torch.ones(200, device=device)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([draw(x).tolist() for _ in range(3)])
    assert runs[0] == runs[1] and len({tuple(draws) for draws in runs[0] + runs[2]}) == 6


@pytest.mark.gpu
def test_a_graphs_replays_draw_afresh_and_follow_torchs_generator():
    x, graph = torch.ones(200, device="cuda"), torch.cuda.CUDAGraph()
    dropout(x), dropout(x)
    with torch.cuda.graph(graph):
        first, second = dropout(x), dropout(x)
    runs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        runs.append((tuple(first.tolist()), tuple(second.tolist())))
    assert runs[0] == runs[2] and len({*runs[0], *runs[1]}) == 4


def test_a_compiled_call_follows_scalars_that_change(device):
    function, x = compiled(lambda x, a: axpy(x, x, a) + axpy(x, x, a=len(x)), device), torch.ones(4, device=device)
    for size, a in [(2, 0.5), (3, 1.5), (4, 1.5), (4, -np.inf)]:
        assert function(x[:size], a).tolist() == [a + size + 2] * size
    with pytest.raises(opspec.ArgumentError, match="a is 'much', expected a number"):
        axpy(x.to("meta"), x.to("meta"), "much")


def test_a_compiled_call_follows_a_seed_into_the_upper_half_of_its_range(device):
    x, draw = torch.ones(32, device=device), compiled(lambda x, seed: dropout(x, seed=seed), device)
    for seed in (1, 2, 2**63 + 5, 3):  # the second makes it symbolic
        assert torch.equal(draw(x, seed), dropout(x, seed=seed))


@pytest.mark.parametrize("is_bound", [False, True])
def test_autograd_notices_a_write_beside_numpy_arrays(is_bound):
    x, out = np.ones(4, "f4"), torch.ones(4)
    loss = (out * torch.ones(4, requires_grad=True)).sum()
    axpy.bind(x, x, out=out)() if is_bound else axpy(x, x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
