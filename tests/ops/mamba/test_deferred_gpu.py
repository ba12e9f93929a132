import importlib

import pytest

from opspec.ops import ssd_deferred_step, ssd_flush, ssd_step

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch for CUDA")]
steps = importlib.import_module("tests.ops.mamba.selective_oracle")
oracle = importlib.import_module("tests.ops.mamba.deferred_oracle")


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((128, 80, 64, 128, 1), torch.float32),
        ((128, 80, 64, 128, 1), torch.bfloat16),
        ((37, 96, 80, 128, 8), torch.float16),
        ((5, 24, 128, 256, 1), torch.float32),
    ],
)
def test_steps_at_full_size_are_accurate(sizes, dtype):
    oracle.check_deferred(oracle.deferred(steps.head_step(*sizes, dtype)))


def test_one_graph_serves_every_step_of_speculation():
    batch, drafts = 6, 4
    plain = steps.head_step(batch * drafts, 24, 64, 128, 2, torch.float32)
    true, x, dt, A, B, C, D = plain.args
    step = oracle.deferred(plain)
    slots, accepted = torch.zeros(2, batch, dtype=torch.int32, device="cuda")
    offsets, graph = torch.zeros(batch + 1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(slots=slots, pad_slot=0, cu_seqlens=offsets, accepted=accepted)
    standing = torch.zeros(len(true), dtype=torch.int32, device="cuda")
    for _ in range(30):
        slots.copy_(torch.randperm(batch + 2)[:batch])  # sequences come and go, and slot 0 is padding
        accepted.copy_(standing[slots])
        lengths = torch.randint(1, drafts + 1, (batch,), device="cuda")
        offsets[1:] = lengths.cumsum(0)
        for array in (x, dt, B, C):
            array.normal_()
        graph.replay()
        standing[slots] = torch.minimum(lengths, torch.randint_like(lengths, 1, drafts + 1)).int()
        drafted = true.clone()
        for i in range(drafts):
            rows = (offsets[:-1] + i).clamp(max=len(x) - 1)
            token = (x[rows], dt[rows], A, B[rows], C[rows], D)
            expected = ssd_step(drafted, *token, **plain.keywords, slots=slots * (i < lengths), pad_slot=0)
            torch.testing.assert_close(y[rows][i < lengths], expected[i < lengths], rtol=2**-7, atol=1e-4)
            ssd_step(true, *token, **plain.keywords, slots=slots * (i < standing[slots]), pad_slot=0)
    ssd_flush(*step.args[:5], A, accepted=standing)
    torch.testing.assert_close(step.args[0], true)


def test_a_slot_beyond_2_to_the_31_elements_is_reached():
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    step = oracle.deferred(steps.head_step(1, 80, 64, 128, 1, torch.bfloat16))
    pool = [array.new_zeros(3300, *array.shape[1:]) for array in step.args[:5]]
    pool[0][-1], slots = step.args[0][0], torch.tensor([3299], device="cuda")
    for _ in range(18):
        assert torch.equal(ssd_deferred_step(*pool, *step.args[5:], **step.keywords, slots=slots), step())
    assert torch.equal(pool[0][-1], step.args[0][0]) and not pool[0][:-1].any()


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_step_waits_for_a_kernel_that_lets_it_start_early(is_deferred):
    """Each step's x is the y of the step before, which also writes its state, and which it overlaps in a graph."""
    plain = steps.head_step(2, 24, 64, 128, 1, torch.float32)
    step, first = (oracle.deferred(plain), 5) if is_deferred else (plain, 1)
    slots = torch.tensor([1, 0], device="cuda")

    def chain(pool, between):
        y = step.args[first]
        for _ in range(40):
            y = step.func(*pool, y, *step.args[first + 1 :], **step.keywords, slots=slots)
            between()
        return y

    pools, graph = [[array.clone() for array in step.args[:first]] for _ in range(2)], torch.cuda.CUDAGraph()
    expected = chain(pools[0], torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        y = chain(pools[1], lambda: None)
    graph.replay()
    assert expected.isfinite().all() and torch.equal(y, expected) and torch.equal(pools[0][0], pools[1][0])
