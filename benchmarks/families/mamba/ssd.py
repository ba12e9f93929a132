"""ssd_scan."""

import functools
import itertools
from functools import partial
from typing import Any

import torch

from benchmarks.cases import NAMES, Bar, Case, Contest
from benchmarks.peers import TOLERANCE as PEER_TOLERANCE
from benchmarks.peers import LessAccurateError, Peer, Timed, imported, replayed, vllm
from opspec.ops import ssd_scan
from tests.ops.mamba.ssd_oracle import TOLERANCE, arguments, errors, exact

MOST_ERROR_OVER_MAMBA = 1.5
CHUNK = 256  # mamba_ssm's default, and that of its models
LAYER = 5120  # the channels of all heads together


def mamba_call(a: dict[str, Any]) -> Timed:
    """The same call to mamba_ssm. It returns y first and the final states last."""
    scan = imported("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    if a["cu_seqlens"] is None:
        return partial(scan, **a, chunk_size=CHUNK, return_final_states=True)
    sequence = torch.repeat_interleave(a["cu_seqlens"].diff()).int()[None]
    return partial(scan, **a, chunk_size=CHUNK, seq_idx=sequence, return_varlen_states=True)


def _vllm_call(a: dict[str, Any]) -> Timed:
    """As `mamba_call`. vLLM takes all tokens in one row, with a table of chunks that each lie in one sequence."""
    scan, (batch, length) = vllm("ssd_combined", "mamba_chunk_scan_combined_varlen"), a["x"].shape[:2]
    bounds = list(range(0, batch * length + 1, length)) if a["cu_seqlens"] is None else a["cu_seqlens"].tolist()
    starts = [range(start, end, CHUNK) for start, end in itertools.pairwise(bounds)]
    tables = {
        "cu_seqlens": bounds,
        "cu_chunk_seqlens": [*itertools.chain(*starts), bounds[-1]],
        "last_chunk_indices": [total - 1 for total in itertools.accumulate(map(len, starts))],
        "seq_idx": [sequence for sequence, own in enumerate(starts) for _ in own],
    }
    b = a | {name: a[name].flatten(0, 1) for name in ("x", "dt", "B", "C")}
    b |= {name: torch.tensor(table, dtype=torch.int32, device="cuda") for name, table in tables.items()}
    y = a["x"].new_empty(a["x"].shape)
    return lambda: (y, scan(**b, chunk_size=CHUNK, out=y.flatten(0, 1)))


def _calls(p: int, n: int, dtype: torch.dtype) -> dict[str, Any]:
    """vLLM runs only at the usual head size, since each further one is sixty more configurations to compile."""
    return {"mamba_ssm": mamba_call} | ({"vLLM": _vllm_call} if (p, n, dtype) == (64, 128, torch.bfloat16) else {})


@functools.cache
def _tuning(p: int, n: int, dtype: torch.dtype) -> tuple[Timed, ...]:
    def tune(call: Any) -> None:
        call(arguments(4, 4096, LAYER // p, p, n, dtype=dtype))()

    return tuple(partial(tune, call) for call in _calls(p, n, dtype).values())


def judge_peer(name: str, theirs: dict[str, float], ours: dict[str, float], facts: dict[str, float]) -> None:
    """Note a peer's errors against f64. It fails if they are gross, and we fail if ours are well above mamba_ssm's."""
    if not all(error <= PEER_TOLERANCE for error in theirs.values()):
        raise AssertionError(f"its errors against f64 are {theirs}")
    facts[f"{name}'s error"] = max(theirs.values())
    if name == "mamba_ssm":
        facts["error over mamba_ssm's"] = ratio = max(ours[result] / theirs[result] for result in ours)
        if ratio > MOST_ERROR_OVER_MAMBA:
            raise LessAccurateError(f"the errors against f64 are {ours}, and mamba_ssm's only {theirs}")


def _contest(*sizes: int, variant: str | None = None, **options: Any) -> Contest:
    a = arguments(*sizes, **options)
    x, n, facts = a["x"], a["B"].shape[3], dict[str, float]()
    ours = partial(ssd_scan.specialize(variant=variant) if variant else ssd_scan, **a)
    heads = slice(x.shape[2] - 1 >> 3 if x.numel() > 2**28 else 0, None, 9 if x.numel() > 2**28 else 1)
    expected = functools.cache(partial(exact, a, heads))

    def errors_of(function: Timed) -> dict[str, float]:
        return dict(zip(("y", "final_state"), errors(function(), expected(), heads), strict=True))

    def check() -> None:
        found = errors_of(ours)
        facts["error"] = max(found.values())
        if not all(error <= TOLERANCE[x.dtype] for error in found.values()):
            raise AssertionError(f"the errors against f64 are {found}, above {TOLERANCE[x.dtype]}")

    def peer(name: str, call: Any) -> Peer:
        return Peer(
            lambda: replayed(call(a)), lambda theirs: judge_peer(name, errors_of(theirs), errors_of(ours), facts)
        )

    arrays = (*ours(), *(array for array in a.values() if isinstance(array, torch.Tensor)))
    return Contest(
        ours=ours,
        check=check,
        peers={name: peer(name, call) for name, call in _calls(x.shape[3], n, x.dtype).items()},
        bytes_moved=sum(array.nbytes for array in arrays),
        flops=4 * x.numel() * n * matmul_cost(x.dtype),
        facts=facts,
    )


def matmul_cost(dtype: torch.dtype) -> int:
    """f32 takes three tf32 matmuls for each, at half the rate."""
    return 6 if dtype == torch.float32 else 1


def _case(label: str, kind: Any, *sizes: int, bar: Bar | None = None, **options: Any) -> Case:
    dtype, prepare = options.get("dtype", torch.bfloat16), partial(_contest, *sizes, **options)
    return Case(
        "ssd_scan", f"{NAMES[dtype]}, {label}", kind, prepare, bar, tuning=_tuning(*sizes[3:5] or (64, 128), dtype)
    )


PROMPTS = (1, 255, 257, 3001, 17, 1290, 64, 777, 2049, 481)

HEADLINE, FALCON = "batch 4, L 4096, H 80, P 64, N 128", "batch 4, L 4096, H 24, P 128, N 256 (Falcon-H1 7B)"
PORTABLE = "on `mma.sync`"

CASES = [
    _case(HEADLINE, "headline", 4, 4096, bar=Bar("mamba_ssm", 2, 4)),
    _case("batch 1, L 16384, H 80", "headline", 1, 16384, bar=Bar("mamba_ssm", 1.8, 3.5)),
    _case("batch 1, L 512, H 80", "small", 1, 512),
    _case("10 packed prompts of 1 to 3001, H 80", "ragged", 1, sum(PROMPTS), lengths=PROMPTS),
    _case("batch 10, L 16384, H 80", "large", 10, 16384),
    _case("batch 5, L 4096, H 80", "extra", 5, 4096),
    _case("batch 1, L 16384, H 24", "extra", 1, 16384, 24),
    _case("batch 4, L 4096, H 320, P 16, N 16", "extra", 4, 4096, 320, 16, 16),
    _case(FALCON, "extra", 4, 4096, 24, 128, 256),
    _case("batch 4, L 4096, H 20, P 256, N 256", "extra", 4, 4096, 20, 256, 256),
    _case(HEADLINE, "headline", 4, 4096, dtype=torch.float32),
    _case(f"{HEADLINE}, {PORTABLE}", "headline", 4, 4096, variant="mma"),
    _case(f"{FALCON}, {PORTABLE}", "headline", 4, 4096, 24, 128, 256, variant="mma"),
]
