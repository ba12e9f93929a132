"""Our gradients beside torch's autograd of the same formulas in f64."""

import pytest

from opspec import ops
from opspec.ops.token_merging.masses import token_saliency
from opspec.testing import Case, replay

torch = pytest.importorskip("torch")


def gradients(function, inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, upstream.to(result.dtype))


def assert_agrees(ours, formula, inputs, upstream, tolerance):
    """`tolerance` is relative to the whole gradient's norm. Return our gradients."""
    found = gradients(ours, inputs, upstream)
    for mine, exact in zip(found, gradients(formula, [tensor.double() for tensor in inputs], upstream), strict=True):
        assert (mine - exact).norm() <= tolerance * exact.norm()
    return found


def entropy(x, scale=None):
    log_p = (x @ x.mT * (scale or x.shape[-1] ** -0.5)).log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1).mean(0)


def means(x, mass, labels, clusters):
    weights = mass[:, None] * (labels[:, None] == torch.arange(clusters, device=x.device)[:, None])
    return weights @ x / weights.sum(-1, keepdim=True).clamp_min(1e-30)


def noise(like, seed):
    return ops.gumbel_logits(torch.zeros(like.shape, device=like.device), 1.0, seed=seed).double()


def merged(x, labels, clusters, seed, temperature):
    h = entropy(x)
    low, high = h.amin(1, keepdim=True), h.amax(1, keepdim=True)
    saliency = 1 - (h - low) / (high - low + 1e-8)
    selection = ((saliency + noise(saliency, seed)) / temperature).softmax(-1)
    return means(x[-1], selection * saliency + (1 - selection) * 0.01, labels, clusters)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_entropys_gradient_takes_a_scale_and_ignores_padding():
    x, upstream = torch.randn(2, 1, 40, 8), torch.randn(1, 40)
    x[:, :, 33:], upstream[:, 33:] = torch.nan, torch.nan
    (found,) = gradients(lambda x: ops.attention_entropy(x, -0.2, lengths=torch.tensor([33])), [x], upstream)
    (exact,) = gradients(lambda x: entropy(x, -0.2), [x[:, :, :33].double()], upstream[:, :33])
    assert (found[:, :, :33] - exact).norm() < 5e-6 * exact.norm() and not found[:, :, 33:].any()


def test_the_entropys_gradient_is_not_lost_in_rounding_where_attention_is_sharp():
    x = 4 * torch.eye(16)[None, None] + 0.1 * torch.randn(1, 1, 16, 16)  # the others get 1e-6 of a token's attention
    assert_agrees(
        lambda x: ops.attention_entropy(x, 1.0, lengths=torch.tensor([16])),
        lambda x: entropy(x, 1.0),
        [x],
        torch.randn(1, 16),
        1e-3,
    )


def test_tokens_that_attend_only_to_themselves_get_no_gradient_whichever_kernel_ran_forward():
    other_kernel = ops.attention_entropy.specialize(variant="portable")
    x, lengths = 10 * torch.randn(1, 8, 82), torch.tensor([8])
    assert not gradients(lambda x: other_kernel(x, 0.1, lengths=lengths), [x], torch.ones(1, 8))[0].any()


def test_the_gradient_of_a_mean_worked_by_hand():
    x, mass = torch.tensor([[[2.0], [6.0], [torch.nan], [5.0]]]), torch.tensor([[3.0, 1.0, 1.0, 0.0]])
    labels = torch.tensor([[0, 0, -1, 1]])  # the first cluster's mean is 3, and the second has no mass
    grad_x, grad_mass = gradients(lambda *both: ops.saliency_merge(*both, labels, 2), [x, mass], torch.ones(1, 2, 1))
    assert grad_x.flatten().tolist() == [0.75, 0.25, 0, 0] and grad_mass.tolist() == [[-0.25, 0.75, 0, 0]]


def test_the_masses_gradient_does_not_see_the_rounding_of_a_bf16_mean():
    x, labels = (8 + torch.randn(1, 12, 8) / 16).bfloat16(), torch.arange(12)[None] % 3  # as alike as a cluster's are
    ours, formula = (lambda mass: ops.saliency_merge(x, mass, labels, 3)), (lambda m: means(x.double(), m, labels, 3))
    assert_agrees(ours, formula, [torch.rand(1, 12)], torch.randn(1, 3, 8).bfloat16(), 1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_quickmerge_trains_with_its_labels_held_fixed(compiled):
    x = 0.5 * torch.randn(2, 2, 12, 16)
    labels = ops.quickmerge(x, 4)[1]

    def ours(x):
        return ops.quickmerge(x, 4, temperature=0.7, seed=3)[0]

    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    (found,) = assert_agrees(ours, lambda x: merged(x, labels, 4, 3, 0.7), [x], torch.randn(2, 4, 16), 2e-5)
    assert found[0].any()  # the first layer acts only through the entropy


def test_padding_gets_no_gradient_and_a_protected_token_gets_its_own():
    x, upstream = 0.5 * torch.randn(1, 12, 16), torch.zeros(1, 4, 16)
    x[:, 9:], upstream[:, 0] = torch.nan, 2
    (found,) = gradients(lambda x: ops.quickmerge(x, 4, lengths=torch.tensor([9]), protect=1)[0], [x], upstream)
    assert (found[:, 0] == 2).all() and not found[:, 1:].any()


def test_jax_gets_the_same_gradient():
    jax = pytest.importorskip("jax")
    x = 0.5 * torch.randn(2, 2, 12, 16)
    (expected,) = gradients(lambda x: ops.quickmerge(x, 4, seed=3)[0], [x], torch.ones(2, 4, 16))
    found = jax.jit(jax.grad(lambda x: ops.quickmerge(x, 4, seed=3)[0].sum()))(jax.numpy.asarray(x.numpy()))
    torch.testing.assert_close(torch.tensor(found.tolist()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 1e-3), ("bfloat16", 6e-3)])
@pytest.mark.parametrize("name", ["entropy", "ragged entropy", "merge", "logits", "softmax"])
def test_full_sizes_agree_and_repeat_bit_for_bit(name, dtype, tolerance):
    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))

    if "entropy" in name:
        shape = (4, 8, 2048, 768) if name == "entropy" else (3, 50, 257, 389)
        ours, formula, inputs, upstream = ops.attention_entropy, entropy, [0.5 * random(*shape)], random(*shape[1:3])
    elif name == "merge":
        labels = torch.randint(-1, 1024, (32, 4096), device="cuda")
        inputs, upstream = [random(32, 4096, 768), random(32, 4096).abs().float() + 0.01], random(32, 1024, 768)
        ours, formula = (
            (lambda *both: ops.saliency_merge(*both, labels, 1024)),
            lambda *both: means(*both, labels, 1024),
        )
    else:
        inputs, upstream, op = [random(32, 4096)], random(32, 4096), getattr(ops, f"gumbel_{name}")

        def ours(saliency):
            return op(saliency, 2.0, seed=1)

        def formula(saliency):
            logits = (saliency + noise(saliency, 1)) / 2
            return logits.softmax(-1) if name == "softmax" else logits

    found = assert_agrees(ours, formula, inputs, upstream, tolerance)
    assert all(map(torch.equal, found, gradients(ours, inputs, upstream)))


@pytest.mark.gpu
def test_quickmerge_trains_at_full_size():
    x = 0.5 * torch.randn(12, 32, 197, 384, device="cuda")
    labels, upstream = ops.quickmerge(x, 98)[1], torch.randn(32, 98, 384, device="cuda")
    ours, formula = (lambda x: ops.quickmerge(x, 98, seed=3)[0]), (lambda x: merged(x, labels, 98, 3, 0.1))
    assert torch.equal(*assert_agrees(ours, formula, [x], upstream, 1e-3), *gradients(ours, [x], upstream))


@pytest.mark.gpu
def test_the_entropys_backward_stores_no_square_array():
    tokens = 2**16
    x = torch.randn(1, tokens, 64, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (found,) = gradients(ops.attention_entropy, [x], torch.ones(1, tokens, device="cuda"))
    assert found.isfinite().all() and torch.cuda.max_memory_allocated() - before < tokens**2 / 32


def test_the_fuzzer_accepts_the_saliencys_gradient_where_all_entropies_tie():
    # A kink, whose one side bends over within a step of the differences.
    case = Case("portable", {"lengths": True, "LENGTH": "i64"}, {"B": 1, "N": 399}, "zeros", 185, gradient=("entropy",))
    arguments = case.arguments(token_saliency)
    assert not arguments["entropy"][0, : arguments["lengths"][0]].any()
    replay(token_saliency, case, backend="sim", arch="sm_90a")


@pytest.mark.parametrize(("batch", "tokens", "seed"), [(2, 3, 611), (3, 2, 1302)], ids=["mirrored", "narrow"])
def test_the_fuzzer_accepts_it_however_the_two_sides_of_that_kink_bend(batch, tokens, seed):
    choices, sizes = {"lengths": False, "LENGTH": "i32"}, {"B": batch, "N": tokens}
    case = Case("portable", choices, sizes, "ties", seed, gradient=("entropy",))
    assert len(set(case.arguments(token_saliency)["entropy"][1])) == 1
    replay(token_saliency, case, backend="sim", arch="sm_90a")
