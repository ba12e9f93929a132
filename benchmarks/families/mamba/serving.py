"""Prefill into a pool of states, and decoding by many steps in one CUDA graph, where a time is that of one step."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.families.mamba.ssd import PROMPTS
from opspec.ops import ssd_prefill, ssd_scan
from opspec.ops.mamba.ssd_arguments import INPUTS
from tests.ops.mamba.deferred_oracle import CAPACITY, check_deferred, check_drafts, deferred
from tests.ops.mamba.prefill_oracle import check_prefill, pooled
from tests.ops.mamba.selective_oracle import check_head_step, head_step, torch_head_step

LAYERS, DRAFTS = 32, 4


def _vllm(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"vllm.model_executor.layers.mamba.ops.{module}"), name)
    except ImportError:
        return None


def _captured(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return lambda calls=calls: graph.replay()  # the calls keep their arrays alive


def _as_vllm(update: Any, step: partial, **options: object) -> partial:
    """vLLM takes each head's values repeated, by strides of 0."""
    (state, x, dt, A, B, C, D), bias = step.args, step.keywords["dt_bias"]
    steps, rates = dt[..., None].expand_as(x), A[:, None, None].expand(state.shape[1:])
    skips, biases = (array[:, None].expand(x.shape[1:]) for array in (D, bias))
    options |= {"dt_softplus": True, "out": torch.empty_like(x)}
    return partial(update, state, x, steps, rates, B, C, skips, biases, **options)


def layers_contest(*sizes: Any) -> Contest:
    layers = [head_step(*sizes) for _ in range(LAYERS)]
    compiled = torch.compile(torch_head_step, dynamic=False)
    peers = {"torch.compile": _captured([partial(compiled, *one.args, one.keywords["dt_bias"]) for one in layers])}
    if update := _vllm("mamba_ssm", "selective_state_update"):
        peers["vLLM"] = _captured([_as_vllm(update, one) for one in layers])
    moved = 2 * layers[0].args[0].nbytes
    return Contest(_captured(layers), partial(check_head_step, layers[0]), peers, moved, calls=LAYERS)


def _replay_ssm(update: Any, plain: partial) -> list[partial]:
    _, x_cache, dt_cache, B_cache, counts = (array.zero_() for array in deferred(plain).args[:5])
    caches = {"x_cache": x_cache, "dt_cache": dt_cache, "B_cache": B_cache}
    caches["bc_pre"] = dt_cache.new_zeros(B_cache.shape[:3])
    places = [counts[:, 0] + place for place in range(CAPACITY)]
    return [_as_vllm(update, plain, **caches, write_pos=place, is_flush=place == CAPACITY - 1) for place in places]


def deferred_contest(*sizes: Any, staggered: bool = False) -> Contest:
    """Any 16 steps hold one fold of each sequence: all in one step, or spread over them if `staggered`."""
    plain = head_step(*sizes)
    step = deferred(plain)
    state, x_cache, *_, counts, x = step.args[:6]

    def check() -> None:
        check_deferred(step)
        counts[:, 0] = 1 + torch.arange(len(counts), device="cuda") % CAPACITY if staggered else CAPACITY

    peers = {"ssd_step": _captured([plain] * CAPACITY)}
    name = "selective_state_update_replayssm_output_only"
    if not staggered and (update := _vllm(name, name)):
        peers["vLLM ReplaySSM"] = _captured(_replay_ssm(update, plain))
    moved = state.nbytes + state.nbytes // CAPACITY + x_cache.nbytes // 2 + 3 * x.nbytes
    return Contest(_captured([step] * CAPACITY), check, peers, moved, calls=CAPACITY)


def speculation_contest(batch: int, *sizes: Any) -> Contest:
    """Each step has four tokens of each sequence, of which three are accepted. The plain step takes them in turn."""
    plain, many = head_step(batch, *sizes), head_step(batch * DRAFTS, *sizes)
    pool = deferred(plain)
    options = {"cu_seqlens": torch.arange(batch + 1, device="cuda") * DRAFTS, **many.keywords}
    step = partial(
        pool.func, *pool.args[:5], *many.args[1:], **options, accepted=torch.full((batch,), 3, device="cuda")
    )
    steps = 5  # from one fold to the next
    moved = plain.args[0].nbytes * (steps + 1) // steps + pool.args[1].nbytes // 2 + 3 * many.args[1].nbytes
    peers = {"ssd_step": _captured([plain] * DRAFTS * steps)}
    return Contest(_captured([step] * steps), partial(check_drafts, step), peers, moved, calls=steps)


def prefill_contest(lengths: Sequence[int], checkpoints: bool) -> Contest:
    """The peer is the same scan with torch's gather and scatter around it, and no checkpoints."""
    a = pooled(lengths, torch.float32, checkpoints)
    plain = {name: value for name, value in a.items() if name in INPUTS}
    pool, slots, resume = a["pool"], a["slots"], a["resume"][:, None, None, None]

    def gathered() -> None:
        pool[slots] = ssd_scan(**plain, initial_state=torch.where(resume, pool[slots], 0))[1]

    moved = 2 * a["x"].nbytes + (2 + checkpoints) * len(lengths) * pool[0].nbytes
    return Contest(
        partial(ssd_prefill, **a), partial(check_prefill, a), {"ssd_scan and torch's indexing": gathered}, moved
    )


def _case(op: str, kind: Any, contest: Any, sizes: tuple[Any, ...], note: str, bar: Bar | None = None) -> Case:
    *shape, groups, dtype = sizes
    return Case(op, f"{NAMES[dtype]} state {shape}, G {groups}, {note}", kind, partial(contest, *sizes), bar)


def _deferred(kind: Any, *sizes: Any, bar: Bar | None = None) -> Case:
    return _case("ssd_deferred_step", kind, deferred_contest, sizes, f"mean of {CAPACITY} steps", bar)


_LAYER = (80, 64, 128, 1)
CASES = [
    Case("ssd_prefill", "bf16, 10 packed prompts, f32 pool", "extra", partial(prefill_contest, PROMPTS, False)),
    Case(
        "ssd_prefill",
        "bf16, 10 packed prompts, f32 pool, a checkpoint each",
        "extra",
        partial(prefill_contest, PROMPTS, True),
    ),
    _case("ssd_step", "small", layers_contest, (1, *_LAYER, torch.float32), f"{LAYERS} layers in a graph"),
    _deferred("headline", 128, *_LAYER, torch.float32, bar=Bar("ssd_step", 1.65, 1.85)),
    _deferred("headline", 128, *_LAYER, torch.bfloat16, bar=Bar("ssd_step", 1.45, 1.7)),
    _deferred("small", 1, *_LAYER, torch.float32),
    _deferred("ragged", 37, 128, 80, 128, 8, torch.bfloat16),
    _deferred("large", 1280, *_LAYER, torch.bfloat16),
    _case(
        "ssd_deferred_step",
        "extra",
        partial(deferred_contest, staggered=True),
        (128, *_LAYER, torch.bfloat16),
        "folds staggered",
    ),
    _case("ssd_deferred_step", "extra", speculation_contest, (128, *_LAYER, torch.float32), f"{DRAFTS} tokens a step"),
]
