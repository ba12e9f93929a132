"""Prefill into a pool of states, and decoding by many steps in one CUDA graph, where a time is that of one step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.families.mamba.selective import as_vllm
from benchmarks.families.mamba.ssd import PROMPTS
from benchmarks.peers import Peer, Timed, agrees_with, imported, replayed, require_close
from opspec.ops import ssd_prefill, ssd_scan
from opspec.ops.mamba.ssd_arguments import INPUTS
from tests.ops.mamba.deferred_oracle import CAPACITY, check_deferred, check_drafts, deferred
from tests.ops.mamba.prefill_oracle import check_prefill, pooled
from tests.ops.mamba.selective_oracle import check_head_step, head_step, torch_head_step

LAYERS, DRAFTS = 32, 4
_REPLAY_SSM = "selective_state_update_replayssm_output_only"


def layers_contest(*sizes: Any) -> Contest:
    layers = [head_step(*sizes) for _ in range(LAYERS)]
    arguments = [(*one.args, one.keywords["dt_bias"]) for one in layers]
    ours, formula = replayed(*layers), torch.compile(torch_head_step, dynamic=False)

    def in_triton() -> list[Timed]:
        step = imported("benchmarks.triton_peers.mamba_steps", "ssd_step")
        return [replayed(*calls) for calls in zip(*(step(*one) for one in arguments), strict=True)]

    same = agrees_with(ours, *(one[0] for one in arguments))
    peers = {
        "Triton": Peer(in_triton, same),
        "vLLM": Peer(lambda: replayed(*map(as_vllm, layers)), same),
        "torch.compile": Peer(lambda: replayed(*(partial(formula, *one) for one in arguments)), same),
    }
    return Contest(ours, partial(check_head_step, layers[0]), peers, 2 * layers[0].args[0].nbytes, calls=LAYERS)


def _replay_ssm(plain: partial) -> Peer:
    """vLLM's step that defers its write: as many steps as fill its cache, of which the last folds it into the state."""

    def start() -> Timed:
        _, x_cache, dt_cache, B_cache, counts = (array.zero_() for array in deferred(plain).args[:5])
        caches = {"x_cache": x_cache, "dt_cache": dt_cache, "B_cache": B_cache}
        step = partial(as_vllm, plain, **caches, bc_pre=dt_cache.new_zeros(B_cache.shape[:3]), module=_REPLAY_SSM)
        places = [counts[:, 0] + place for place in range(CAPACITY)]
        return replayed(*(step(write_pos=place, is_flush=place == CAPACITY - 1) for place in places))

    def check(theirs: Timed) -> None:
        state, *token = plain.args
        exact = state.to(torch.float32, copy=True)
        outputs = [plain.func(exact, *token, **plain.keywords) for _ in range(CAPACITY)]
        require_close([theirs(), state], [outputs[-1], exact])

    return Peer(start, check)


def _plain_steps(plain: partial, count: int) -> dict[str, Peer]:
    return {"ssd_step": Peer(partial(replayed, *[plain] * count), lambda _: check_head_step(plain))}


def deferred_contest(*sizes: Any, staggered: bool = False) -> Contest:
    """Any 16 steps hold one fold of each sequence: all in one step, or spread over them if `staggered`."""
    plain = head_step(*sizes)
    step = deferred(plain)
    state, x_cache, *_, counts, x = step.args[:6]

    ours = replayed(*[step] * CAPACITY)

    def fill_caches() -> None:
        ours()
        counts[:, 1] = 0
        counts[:, 0] = 1 + torch.arange(len(counts), device="cuda") % CAPACITY if staggered else CAPACITY

    def check() -> None:
        check_deferred(step)
        fill_caches()

    fill_caches()  # also here, since a case that another process has checked is timed without its check
    peers = _plain_steps(plain, CAPACITY) | ({} if staggered else {"vLLM ReplaySSM": _replay_ssm(plain)})
    moved = state.nbytes + state.nbytes // CAPACITY + x_cache.nbytes // 2 + 3 * x.nbytes
    return Contest(ours, check, peers, moved, calls=CAPACITY)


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
    peers = _plain_steps(plain, DRAFTS * steps)
    return Contest(replayed(*[step] * steps), partial(check_drafts, step), peers, moved, calls=steps)


def prefill_contest(lengths: Sequence[int], checkpoints: bool) -> Contest:
    """The peer is the same scan with torch's gather and scatter around it, and no checkpoints."""
    a = pooled(lengths, torch.float32, checkpoints)
    plain = {name: value for name, value in a.items() if name in INPUTS}
    pool, slots, resume = a["pool"], a["slots"], a["resume"][:, None, None, None]

    def gathered() -> torch.Tensor:
        y, pool[slots] = ssd_scan(**plain, initial_state=torch.where(resume, pool[slots], 0))
        return y

    without_checkpoints = {name: value for name, value in a.items() if not name.startswith("checkpoint")}
    same = agrees_with(partial(ssd_prefill, **without_checkpoints), pool)
    peers = {"ssd_scan and torch's indexing": Peer(lambda: gathered, same)}
    moved = 2 * a["x"].nbytes + (2 + checkpoints) * len(lengths) * pool[0].nbytes
    return Contest(partial(ssd_prefill, **a), partial(check_prefill, a), peers, moved)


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
