"""Expected gradients come from torch's autograd, on the same formula in plain torch."""

import weakref

import numpy as np
import pytest

import opspec
from opspec import Kernel
from opspec.runtime.call.runner import Runner
from tests.interop.compiling import compiled
from tests.samples.trainable import VECTOR, dropout, shifted_exp, tallied_double, wave, weighted_total

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402


def formula(x, w, bias=None, gain=1.0):
    return gain * torch.sin(x * w + (0 if bias is None else bias)), 2 * x


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, theirs, inputs, **tolerances):
    results = [(loss := function(*inputs), torch.autograd.grad(loss, inputs)) for function in (ours, theirs)]
    torch.testing.assert_close(*results, **tolerances)


WRAPPERS = {
    "eager": lambda function, device: function,
    "compiled": lambda function, device: compiled(function, device, dynamic=True),
    "checkpointed": lambda function, device: lambda *inputs: checkpoint(function, *inputs, use_reentrant=False),
    "compiled and checkpointed": lambda function, device: compiled(WRAPPERS["checkpointed"](function, device), device),
}


@pytest.mark.parametrize("way", WRAPPERS)
def test_gradients_are_autograds(device, way):
    def loss(op):
        def function(x, w, bias):
            y, doubled = op(x, w, bias, gain=3.0)
            return (op(y, w)[0] * doubled).sum()  # with no bias, and no gradient for the second output

        return function

    ours = WRAPPERS[way](loss(wave), device)
    for rows in (2, 5):
        assert_same_gradients(ours, loss(formula), leaves(device, (3, rows, 4), 4, 4), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("stacked", [False, True])
def test_lists_flat_inputs_and_left_out_axes_get_gradients_of_their_own_shapes(device, way, stacked):
    frozen = torch.ones(2, 3, device=device)

    def ours(a, b, base, flat):
        return weighted_total(torch.stack([a, frozen, b]) if stacked else [a, frozen, b], base, flat).square().sum()

    def theirs(a, b, base, flat):
        return (a + 2 * frozen + 3 * b + base[:, None] - flat.view(2, 3)).square().sum()

    assert_same_gradients(WRAPPERS[way](ours, device), theirs, leaves(device, (2, 3), (2, 3), 2, 6))


def test_a_missing_gradient_that_the_backward_needs_is_zero_and_out_is_followed(device):
    def ours(x, w):
        return wave(x, w, out=(torch.empty_like(x), torch.empty_like(x)))[1].square().sum()

    assert_same_gradients(ours, lambda x, w: (2 * x + 0 * w).square().sum(), leaves(device, (2, 3), 3))


def test_nothing_is_saved_or_computed_that_nobody_needs(monkeypatch):
    ran, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, *a: ran.append((list(self.op.outputs), a[0])) or run(self, *a))
    x, w = leaves("cpu", (2, 3), 3)
    with torch.no_grad():
        wave(x, w)
    wave(x, w.detach())[0].sum().backward()
    assert [outputs for outputs, _ in ran] == [["y", "doubled"], ["y", "doubled", "slope"], ["grad_x"]]
    assert ran[-1][1]["grad_doubled"] is None


def test_checkpointing_frees_what_the_backward_takes(device):
    x, w = leaves(device, (2, 3), 3)
    inner = []

    def function(x):
        inner.append(weakref.ref(hidden := x + 1))
        return wave(hidden, w)[0]

    result = checkpoint(function, x, use_reentrant=False)
    assert result.grad_fn is not None and inner[0]() is None


@pytest.mark.parametrize("way", [*WRAPPERS, "reentrant"])
def test_the_backward_gets_the_forwards_draws(device, way):
    def function(x):
        return dropout(dropout(x) * x)

    wrap = WRAPPERS.get(way, lambda function, _: lambda x: checkpoint(function, x, use_reentrant=True))
    wrapped, results = wrap(function, device), set()
    for _ in range(3):
        x = torch.ones(200, device=device, requires_grad=True)
        (y := wrapped(x)).sum().backward()
        assert torch.equal(x.grad, 2 * y) and 20 < y.count_nonzero() < 80
        results.add(tuple(y.tolist()))
    assert len(results) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["graphed", "reduce-overhead"])
def test_a_captured_training_step_draws_afresh_and_shares_its_draws(way):
    x, results = torch.ones(200, device="cuda", requires_grad=True), set()
    if way == "graphed":
        step = torch.cuda.make_graphed_callables(lambda x: dropout(x), (x,))
    else:
        step = torch.compile(lambda x: dropout(x), fullgraph=True, mode=way)
    for _ in range(5):
        y = step(x)
        results.add(draws := tuple(y.tolist()))
        assert tuple(torch.autograd.grad(y.sum(), x)[0].tolist()) == draws
    assert len(results) == 5


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_autocast_promotes_inputs_that_share_a_dtype(device, way):
    def loss(op):
        def function(x, matrix, w):
            with torch.autocast(device, torch.bfloat16):
                return op(x @ matrix, w)[0].sum()

        return function

    inputs = leaves(device, (2, 8), (8, 8), 8)
    assert_same_gradients(WRAPPERS[way](loss(wave), device), loss(formula), inputs, rtol=0.02, atol=0.02)


def test_autocast_changes_only_calls_that_would_be_refused(device):
    x = torch.ones(2, device=device)
    with torch.autocast(device, torch.bfloat16):
        for dtype, expected in [("float32",) * 2, ("bfloat16",) * 2, ("float16", "bfloat16")]:
            assert wave(*[x.to(getattr(torch, dtype))] * 2)[0].dtype == getattr(torch, expected)
        assert dropout(x.bfloat16()).dtype == torch.float32
        with pytest.raises(opspec.ArgumentError, match="has dtype f64"):
            dropout(x.double())
    with pytest.raises(opspec.ArgumentError, match="w has dtype f32, expected bf16"):
        wave(x.bfloat16(), x)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_gradient_that_the_backward_lacks_is_refused_only_when_it_is_asked_for(device, way):
    function = WRAPPERS[way](lambda x, shift: shifted_exp(x, shift), device)
    x, shift = leaves(device, 3, 3)
    function(x, shift.detach())[0].sum().backward()
    torch.testing.assert_close(x.grad, (x + shift).exp())
    with pytest.raises(opspec.Error, match="output total: its backward takes no grad_total"):
        function(x, shift.detach())[1].sum().backward()
    out, _ = function(x, shift)
    with pytest.raises(opspec.Error, match="shifted_exp has no gradient for shift"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_other_derivatives_are_refused(device):
    x, w = leaves(device, (2, 3), 3)
    (gradient,) = torch.autograd.grad(wave(x, w)[0].sum(), x, create_graph=True)
    with pytest.raises(opspec.Error, match=r"wave_backward .* no second derivative"):
        (gradient + x).sum().backward()
    with pytest.raises(opspec.ArgumentError, match=r"torch\.func cannot follow"):
        torch.func.grad(lambda x: wave(x, w)[0].sum())(x)
    with pytest.raises(opspec.ArgumentError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x, w: wave(x, w), (x, w))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(opspec.ArgumentError, match="no tangent can pass"):
        wave(x, torch.autograd.forward_ad.make_dual(w, w.detach()))


def test_autograd_notices_that_a_saved_output_was_overwritten(device):
    out, _ = shifted_exp(*leaves(device, 3), torch.ones(3, device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


def test_only_a_call_that_passes_an_optional_in_place_input_loses_its_gradient(device):
    function = compiled(lambda x, total: tallied_double(x, total), device)
    (x,), total = leaves(device, 3), torch.zeros(3, device=device)
    function(x, None).sum().backward()
    assert x.grad.tolist() == [2] * 3
    y = function(x, total)
    assert torch.equal(total, x)
    with pytest.raises(opspec.Error, match="updated total in place, so no gradient"):
        y.sum().backward()


def test_the_backward_gets_the_scalars_as_they_were_in_the_forward():
    gain, seed, x = np.array(3.0), np.array(1), torch.zeros(32, requires_grad=True)
    y = dropout(wave(x, torch.ones(32), gain=gain)[0] + 1, seed=seed)
    gain += 1
    seed += 1
    y.sum().backward()
    assert torch.equal(x.grad, 3 * y)


def test_meta_tensors_train_after_real_ones():
    for x in (*leaves("cpu", 4), *leaves("meta", 4)):
        assert torch.autograd.grad(dropout(x).sum(), x)[0].device == x.device


def test_a_numpy_input_may_change_before_the_backward_pass():
    x, w = torch.zeros(4, requires_grad=True), np.ones(4, "f4")
    y, _ = wave(x, w)
    w[:] = 100
    y.sum().backward()
    assert x.grad.tolist() == [1, 1, 1, 1]


def test_out_beside_numpy_arrays_is_written_and_refuses_the_gradient():
    (w,), room = leaves("cpu", 4), np.zeros(4, "f4")
    assert (tallied_double(w, out=room) == 2 * w.detach().numpy()).all()
    _, doubled = wave(np.ones(4, "f4"), w, out=(torch.zeros(4), torch.zeros(4)))
    assert (doubled == 2).all()
    with pytest.raises(opspec.Error, match="both out= and arrays that are not torch's"):
        doubled.sum().backward()


@pytest.mark.gpu
def test_autocast_casts_on_the_stream_that_was_given():
    x, w, side = torch.zeros(4, device="cuda", dtype=torch.bfloat16), torch.ones(4, device="cuda"), torch.cuda.Stream()
    wave(x.float(), w), x.fill_(0), torch.cuda.synchronize()  # a first load would wait for the side stream
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
    with torch.autocast("cuda"):
        _, doubled = wave(x, w, stream=side)
    side.synchronize()
    assert (doubled == 2).all()


def test_reload_reaches_the_kernels_that_training_runs(tmp_path):
    def write(factor):
        (tmp_path / "f.cu.j2").write_text(f"{{% call kernel() %}}y[0] = {factor}; if (has_k) k[0] = 1;{{% endcall %}}")
        (tmp_path / "b.cu.j2").write_text(f"{{% call kernel() %}}grad_x[0] = {factor} * k[0];{{% endcall %}}")

    write(2)
    forward, backward = ([Kernel(tmp_path / f"{name}.cu.j2", grid=1, block=1)] for name in "fb")

    @opspec.op(inputs={"k": VECTOR, "grad_y": VECTOR}, outputs={"grad_x": VECTOR}, kernels=backward)
    def edited_backward(k, grad_y):
        return NotImplemented

    @opspec.op(
        inputs={"x": VECTOR}, outputs={"y": VECTOR}, saved={"k": VECTOR}, kernels=forward, backward=edited_backward
    )
    def edited(x):
        return NotImplemented

    for factor in (2, 3):
        write(factor)
        edited.reload()
        y = edited(x := torch.ones(1, requires_grad=True))
        assert y.item() == torch.autograd.grad(y, x)[0].item() == factor
