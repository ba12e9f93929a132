import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from opspec import ArgumentError, Error  # noqa: E402
from opspec.integrations import mamba_ssm as ours  # noqa: E402

# The mixer's sizes in models.py, so that the kernels are shared.
BATCH, LENGTH, HEADS, HEAD_DIM, GROUPS, STATE_DIM = 2, 6, 4, 8, 2, 8
INNER = HEADS * HEAD_DIM
CONVOLVED = INNER + 2 * GROUPS * STATE_DIM


def leaves(device="cpu", **shapes):
    return {name: torch.randn(shape, device=device, requires_grad=True) for name, shape in shapes.items()}


def assert_same_results_and_gradients(results, expected, inputs):
    torch.testing.assert_close(results, expected, rtol=2e-4, atol=2e-4)
    weights = [torch.randn_like(result) for result in expected]
    mine, exact = (torch.autograd.grad(found, list(inputs.values()), weights) for found in (results, expected))
    torch.testing.assert_close(mine, exact, rtol=1e-3, atol=1e-3)


def scan(x, step, A, B, C, D, state, restarts=()):
    """The recurrence, token by token."""
    B, C = (array.repeat_interleave(HEADS // GROUPS, dim=2)[:, :, :, None] for array in (B, C))
    results = []
    for t in range(x.shape[1]):
        state = (step[:, t] * A).exp()[..., None, None] * state * (t not in restarts)
        state = state + (step[:, t, :, None] * x[:, t])[..., None] * B[:, t]
        results.append((state * C[:, t]).sum(-1) + D.reshape(HEADS, -1) * x[:, t])
    return torch.stack(results, dim=1), state


def scan_inputs(device="cpu", batch=BATCH, length=LENGTH):
    by_group = (batch, length, GROUPS, STATE_DIM)
    shapes = {"x": (batch, length, HEADS, HEAD_DIM), "dt": (batch, length, HEADS), "A": HEADS, "B": by_group}
    a = leaves(device, **shapes, C=by_group, D=HEADS, dt_bias=HEADS, initial_states=(batch, HEADS, HEAD_DIM, STATE_DIM))
    a["A"].data.abs_().neg_()
    return a


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_convolution_takes_either_layout_and_returns_it(channels_last, device):
    a = leaves(device, x=(BATCH, CONVOLVED, LENGTH), weight=(CONVOLVED, 4), bias=CONVOLVED)
    a |= leaves(device, initial_states=(BATCH, CONVOLVED, 3))
    x, target = a["x"].mT.contiguous().mT if channels_last else a["x"], torch.empty_like(a["initial_states"])
    results = ours.causal_conv1d_fn(
        **a | {"x": x}, return_final_states=True, final_states_out=target, activation="silu"
    )
    assert results[0].stride() == x.stride() and results[1] is target
    inputs = torch.cat([a["initial_states"], x], dim=2)
    y = functional.silu(functional.conv1d(inputs, a["weight"][:, None], a["bias"], groups=CONVOLVED))
    assert_same_results_and_gradients(results, (y, inputs[..., -3:]), a)


@pytest.mark.parametrize("channels_last", [True, False])
def test_an_update_overwrites_the_oldest_entries_of_a_ring(channels_last, device):
    state = torch.arange(10.0, device=device).view(2, 1, 5).repeat(1, 4, 1)
    state = state.mT.contiguous().mT if channels_last else state
    x, weight = torch.tensor([20.0, 30], device=device).repeat(2, 4, 1), torch.tensor([100.0, 1]).repeat(4, 1)
    places = {"cache_seqlens": [9, 0], "conv_state_indices": [1, -1]}
    places = {name: torch.tensor(value, dtype=torch.int32, device=device) for name, value in places.items()}
    y = ours.causal_conv1d_update(x, state, weight.to(device), **places)
    assert y[:, 3].tolist() == [[820, 2030], [0, 0]]
    assert state[:, 3].tolist() == [[0, 1, 2, 3, 4], [30, 6, 7, 8, 20]]


def test_the_norm_gates_last_by_default(device):
    a = leaves(device, x=(BATCH, LENGTH, INNER), weight=INNER, bias=INNER, z=(BATCH, LENGTH, INNER))
    normalised = functional.rms_norm(a["x"].unflatten(-1, (2, -1)), (INNER // 2,), eps=1e-6).flatten(2)
    expected = (normalised * a["weight"] + a["bias"]) * functional.silu(a["z"])
    assert_same_results_and_gradients([ours.rmsnorm_fn(**a, group_size=INNER // 2)], [expected], a)


def test_the_scan_gives_results_final_states_and_gradients(device):
    a = scan_inputs(device)
    results = ours.mamba_chunk_scan_combined(**a, chunk_size=256, dt_softplus=True, return_final_states=True)
    step = functional.softplus(a["dt"] + a["dt_bias"])
    assert_same_results_and_gradients(results, scan(a["x"], step, *(a[n] for n in "ABCD"), a["initial_states"]), a)


@torch.no_grad()
def test_the_scan_returns_the_state_of_each_packed_sequence(device):
    a = scan_inputs(device, batch=1)
    marks = {"seq_idx": [[0, 0, 1, 1, 1, 1]], "cu_seqlens": [0, 2, 6]}
    marks = {name: torch.tensor(value, dtype=torch.int32, device=device) for name, value in marks.items()}
    y, states = ours.mamba_chunk_scan_combined(**a, **marks, chunk_size=64, dt_softplus=True, return_varlen_states=True)
    others = (functional.softplus(a["dt"] + a["dt_bias"]), *(a[name] for name in "ABCD"), a["initial_states"])
    (_, first), (exact, last) = (scan(a["x"][:, :end], *others, restarts=[2]) for end in (2, 6))
    torch.testing.assert_close((y, states), (exact, torch.cat([first, last])), rtol=2e-4, atol=2e-4)


def test_the_initial_state_passes_an_empty_first_sequence():
    x, B = torch.ones(1, 2, 1, 4), torch.ones(1, 2, 1, 8)
    marks = {"seq_idx": torch.ones(1, 2).int(), "cu_seqlens": torch.tensor([0, 0, 2]).int()}
    arguments = (x, torch.ones(1, 2, 1), torch.zeros(1), B, B, 64)
    _, states = ours.mamba_chunk_scan_combined(
        *arguments, initial_states=torch.full((1, 1, 4, 8), 5.0), **marks, return_varlen_states=True
    )
    assert states[:, 0, 0, 0].tolist() == [5, 7]


def step_arguments(a):
    repeated = {"dt": a["dt"][:, 0, :, None].expand(-1, -1, HEAD_DIM)}
    repeated |= {name: a[name][:, None].expand(-1, HEAD_DIM) for name in ("D", "dt_bias")}
    repeated["A"] = a["A"][:, None, None].expand(-1, HEAD_DIM, STATE_DIM)
    return {"state": a["initial_states"].detach().clone(), **{name: a[name][:, 0] for name in "xBC"}, **repeated}


def test_a_step_keeps_a_negative_dt(device):
    a = scan_inputs(device, length=1)
    step, arguments = a["dt"] + a["dt_bias"], step_arguments(a)
    assert step.min() < 0
    y, state = scan(a["x"], step, *(a[name] for name in "ABCD"), a["initial_states"])
    torch.testing.assert_close((ours.selective_state_update(**arguments), arguments["state"]), (y[:, 0], state))


@pytest.mark.parametrize("name", ["A", "dt", "dt_bias"])
def test_a_step_refuses_mamba_1s_values_for_each_channel(name):
    arguments = step_arguments(scan_inputs(length=1))
    with pytest.raises(ArgumentError, match=f"{name} has a value for each channel, as in Mamba-1"):
        ours.selective_state_update(**arguments | {name: arguments[name].contiguous()})


def layer_inputs(device="cpu", swiglu=0, **more):
    a = {name: value for name, value in scan_inputs(device).items() if name in ("A", "D", "dt_bias", "initial_states")}
    projected = (BATCH, LENGTH, 2 * swiglu + INNER + CONVOLVED + HEADS)
    return a | leaves(device, zxbcdt=projected, conv1d_weight=(CONVOLVED, 4), conv1d_bias=CONVOLVED, **more)


LAYER = {"chunk_size": 256, "headdim": HEAD_DIM, "ngroups": GROUPS}


@pytest.mark.parametrize("has_norm", [True, False])
def test_the_whole_layer_with_a_swiglu_beside_it(has_norm, device):
    a = layer_inputs(
        device, 4, outproj_weight=(5, 4 + INNER), outproj_bias=5, **{"rmsnorm_weight": INNER} if has_norm else {}
    )
    results = ours.mamba_split_conv1d_scan_combined(**a, **LAYER, return_final_states=True, norm_before_gate=False)
    gate, up, z, inputs, dt = a["zxbcdt"].split([4, 4, INNER, CONVOLVED, HEADS], dim=-1)
    inputs = functional.pad(inputs.mT, (3, 0))
    convolved = functional.conv1d(inputs, a["conv1d_weight"][:, None], a["conv1d_bias"], groups=CONVOLVED).mT
    x, B, C = functional.silu(convolved).unflatten(-1, (-1, 8)).split([HEADS, GROUPS, GROUPS], dim=2)
    y, state = scan(x, functional.softplus(dt + a["dt_bias"]), a["A"], B, C, a["D"], a["initial_states"])
    y = y.flatten(2) * functional.silu(z)
    if has_norm:
        y = functional.rms_norm(y.unflatten(-1, (GROUPS, -1)), (INNER // GROUPS,), eps=1e-6).flatten(2)
        y = y * a["rmsnorm_weight"]
    y = functional.linear(torch.cat([functional.silu(gate) * up, y], dim=-1), a["outproj_weight"], a["outproj_bias"])
    assert_same_results_and_gradients(results, (y, state), a)


def test_a_second_derivative_of_the_layer_is_an_error(device):
    a = layer_inputs(device, rmsnorm_weight=INNER)
    y = ours.mamba_split_conv1d_scan_combined(**a, **LAYER, norm_before_gate=False)
    with pytest.raises(Error, match="No second derivative"):
        torch.autograd.grad(y.sum(), a["zxbcdt"], create_graph=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"A": torch.ones(HEADS, STATE_DIM)}, r"A has shape \[4, 8\], expected one value for each head"),
        ({"headdim": None}, "headdim is needed"),
        ({"ngroups": 3}, "do not split"),
        ({"outproj_bias": torch.ones(5)}, "outproj_bias needs outproj_weight"),
        ({"state_dtype": torch.float16}, "state_dtype is torch.float16"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_the_layer_refuses_what_it_cannot_honour(changes, message):
    with pytest.raises(ArgumentError, match=message):
        ours.mamba_split_conv1d_scan_combined(**layer_inputs() | LAYER | changes)


def test_cu_seqlens_alone_is_refused_since_it_would_let_sequences_mix():
    with pytest.raises(ArgumentError, match="Pass seq_idx too"):
        ours.mamba_chunk_scan_combined(**scan_inputs(batch=1), chunk_size=64, cu_seqlens=torch.tensor([0, 2, 6]))
