import importlib

import pytest

from opspec.ops import selective_scan, selective_step, ssd_step

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    return torch


@pytest.fixture(scope="module")
def oracle(torch):
    return importlib.import_module("tests.ops.mamba.selective_oracle")


def require_memory(torch, gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.parametrize(
    ("tokens", "channels", "n", "dtype"),
    [
        ((4, 4096), 2048, 64, "float32"),
        ((1, 65536), 256, 64, "float32"),
        ((3, 1001), 1537, 256, "bfloat16"),
        ((70_000, 3), 5, 16, "float16"),
    ],
)
def test_a_scan_at_full_size_is_accurate(torch, oracle, tokens, channels, n, dtype):
    arguments = oracle.channel_arguments(tokens, channels, n, getattr(torch, dtype))
    assert oracle.scan_error(selective_scan, arguments) <= oracle.TOLERANCE[getattr(torch, dtype)]


@pytest.mark.parametrize(("batch", "n"), [(1, 64), (5, 64), (11, 16)])
def test_a_stream_k_split_gives_the_bits_of_whole_sequences(torch, oracle, batch, n):
    *arguments, start = oracle.channel_arguments((batch, 2001), 2048, n, torch.float32)
    final, stream_k = start.clone(), selective_scan.specialize(variant="relay")
    y = selective_scan.specialize(variant="whole")(*arguments, final)
    for _ in range(20):
        state = start.clone()
        assert torch.equal(stream_k(*arguments, state), y) and torch.equal(state, final)


@pytest.mark.parametrize("variant", ["whole", "split"])
def test_a_million_tokens_stay_finite_and_accurate(torch, oracle, variant):
    arguments = oracle.channel_arguments((1, 2**20 + 3), 64, 64, torch.float32)
    assert oracle.scan_error(selective_scan.specialize(variant=variant), arguments) <= oracle.TOLERANCE[torch.float32]


def test_a_state_that_never_decays_does_not_drift_over_a_million_tokens(torch, oracle):
    arguments = oracle.channel_arguments((1, 2**20), 64, 64, torch.float32)
    arguments[2].zero_()
    # Adding up 2**17 chunks in f32 walks at random by sqrt(2**17) roundings; a bias would be hundreds of times that.
    assert oracle.scan_error(selective_scan.specialize(variant="whole"), arguments) <= 2**8.5 * 2**-24


def test_a_scan_of_more_than_2_to_the_31_elements_reaches_the_last_token(torch):
    require_memory(torch, 10)
    batch, length, channels = 33, 2**15, 2048
    u = torch.zeros(batch, length, channels, dtype=torch.bfloat16, device="cuda")
    u[-1, -1, -1] = 32
    ones = torch.ones(batch, length, 16, dtype=torch.bfloat16, device="cuda")
    A, state = torch.zeros(channels, device="cuda"), torch.zeros(batch, channels, 16, device="cuda")
    y = selective_scan(u, u, A, ones, ones, A + 2, state)
    assert y[-1, -1, -1] == 16 * 32 * 32 + 2 * 32
    assert state[-1, -1, 0] == 32 * 32 and state.count_nonzero() == 16


def test_a_step_reaches_a_slot_beyond_2_to_the_31_elements(torch, oracle):
    require_memory(torch, 6)
    step = oracle.head_step(1, 80, 64, 128, 1, torch.bfloat16)
    state, *token = step.args
    pool = torch.zeros(3300, *state.shape[1:], dtype=state.dtype, device="cuda")
    pool[-1] = state[0]
    y = ssd_step(pool, *token, **step.keywords, slots=torch.tensor([3299], device="cuda"))
    assert torch.equal(y, step()) and torch.equal(pool[-1], state[0]) and not pool[:-1].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_at_full_size_are_accurate(torch, oracle, dtype):
    oracle.check_head_step(oracle.head_step(128, 80, 64, 128, 1, getattr(torch, dtype)))
    oracle.check_channel_step(oracle.channel_arguments((128,), 5120, 64, getattr(torch, dtype)))


def test_a_captured_step_follows_new_tokens_and_slots(torch, oracle):
    step = oracle.head_step(3, 24, 64, 128, 1, torch.float32)
    pool, *token = step.args
    eager, slots, graph = pool.clone(), torch.arange(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(slots=slots)
    for chosen in ([0, -1, 2], [2, 1, -1]):
        slots.copy_(torch.tensor(chosen))
        token[0].normal_()
        graph.replay()
        assert torch.equal(y, ssd_step(eager, *token, **step.keywords, slots=slots))
        assert torch.equal(pool, eager) and not y[chosen.index(-1)].any()


@pytest.mark.parametrize(
    ("op", "tokens"), [(selective_step, (5,)), (selective_scan, (1, 2000)), (selective_scan, (40, 2000))]
)
def test_a_captured_channel_op_advances_its_state_on_each_replay(torch, oracle, op, tokens):
    *arguments, state = oracle.channel_arguments(tokens, 200, 64, torch.float32)
    eager, graph = state.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(*arguments, state)
    for _ in range(2):
        arguments[0].normal_()
        graph.replay()
        assert torch.equal(y, op(*arguments, eager)) and torch.equal(state, eager)
