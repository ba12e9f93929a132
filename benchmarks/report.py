"""Write the docs' tables and chart from results.json: python -m benchmarks.report"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"

Row = dict[str, Any]
Limits = dict[str, float]
Results = dict[str, Any]

# Kernels that someone wrote for the op. Any other peer is a baseline.
HAND_WRITTEN = ("mamba_ssm", "vLLM", "causal-conv1d", "FLA", "Triton")
TABLES = {
    "Mamba-2: the scan and the whole layer": "kernelize ssd_scan ssd_prefill",
    "Mamba-2: decoding": "ssd_step ssd_deferred_step causal_conv1d_step",
    "Mamba-2: convolution and norm": "causal_conv1d gated_rms_norm",
    "Mamba-2: one decay for each channel": "selective_scan selective_step",
    "FP8 quantisation": "fused_stack_quant fused_stack_transpose_quant block_dequant group_quant swiglu_quant "
    "group_dequant",
    "Expert dispatch": "dispatch_probability",
    "Token merging": "attention_entropy cosine_similarity average_linkage saliency_merge gumbel_logits gumbel_softmax "
    "quickmerge",
    "Token merging: backward passes": "attention_entropy_backward saliency_merge_backward gumbel_logits_backward "
    "gumbel_softmax_backward",
    "KV-cache quality": "compare_attention attention_logits softmax value_aggregation",
    "The copy that a call makes of a strided array": "strided_copy",
}
_LAYER = "bf16, batch 4, L 4096, H 80, P 64, N 128"
HEADLINES = {
    "Training the Mamba-2 scan": ("ssd_scan", f"forward and backward, {_LAYER}"),
    "Training a whole layer": ("kernelize", "a 2.7B layer, forward and backward, bf16, batch 4, L 4096"),
    "Prefill of a whole layer": ("kernelize", "a 2.7B layer, prefill, bf16, batch 4, L 4096"),
    "Decoding with deferred writes": ("ssd_deferred_step", "f32 state [128, 80, 64, 128], G 1, mean of 16 steps"),
    "Decoding": ("ssd_step", "f32 state [128, 80, 64, 128], G 1"),
    "The scan's forward": ("ssd_scan", _LAYER),
    "Block FP8 quantisation": ("fused_stack_quant", "8 × bf16 [7168, 4096]"),
    "Attention entropy": ("attention_entropy", "bf16 [4, 8, 2048, 768]"),
    "Merging tokens": ("saliency_merge", "f32 [32, 4096, 768] into 1,024"),
    "KV-cache quality": ("compare_attention", "f16 [256, 8192, 128], G 1, k 16"),
}
_PORTABLE = "on `mma.sync`"
_TIE_SHARE, _TIE_MICROSECONDS = 0.02, 0.3


def floors(row: Row, limits: Limits) -> dict[str, float]:
    """The microseconds that the case's bytes take at copy speed, and its matmuls at the tensor cores' peak."""
    return {"copy": row["bytes"] / row.get("copy", limits["copy"]), "peak": row["flops"] / limits["tensor"]}


def share_of_limit(row: Row, limits: Limits) -> tuple[str, float] | None:
    limit, floor = max(floors(row, limits).items(), key=lambda item: item[1])
    return (limit, floor / row["time"]) if row["clock"] == "device" else None


def fastest(row: Row, hand_written: bool) -> tuple[str, float] | None:
    peers = (peer for peer in row["peers"].items() if peer[0].startswith(HAND_WRITTEN) == hand_written)
    return min(peers, key=lambda peer: peer[1], default=None)


def headline_peer(row: Row, limits: Limits) -> tuple[str, float] | None:
    """The fastest of all. But where memory is the limit, a lead over a baseline alone says little, and is left out."""
    kernel, baseline, share = fastest(row, True), fastest(row, False), share_of_limit(row, limits)
    if kernel is None and share is not None and share[0] == "copy":
        return None
    return min(filter(None, (kernel, baseline)), key=lambda peer: peer[1], default=None)


def microseconds(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.1f}"


def standing(ours: float, theirs: float) -> str:
    if abs(ours - theirs) <= max(_TIE_SHARE * theirs, _TIE_MICROSECONDS):
        return "a tie"
    ratio = max(ours, theirs) / min(ours, theirs)
    times = f"{ratio:.2f} ×" if ratio < 10 else f"{ratio:,.0f} ×"
    return f"{times} as fast" if ours < theirs else f"**{times} as slow**"


def _named(peer: str) -> str:
    return peer.replace("mamba_ssm", "`mamba_ssm`")


def _beside(row: Row, peer: tuple[str, float] | None) -> str:
    return "" if peer is None else f"{_named(peer[0])} {microseconds(peer[1])}: {standing(row['time'], peer[1])}"


def _share(row: Row, limits: Limits) -> str:
    share = share_of_limit(row, limits)
    return "" if share is None else f"{share[1]:.0%} of {share[0]}"


def _baselines(row: Row) -> str:
    yardsticks = (f"({name} {microseconds(time)})" for name, time in row["yardsticks"].items())
    return " ".join(filter(None, (_beside(row, fastest(row, False)), *yardsticks)))


def _table(rows: list[Row], columns: dict[str, Callable[[Row], str]]) -> str:
    """A column that would be empty is left out."""
    columns = {name: cell for name, cell in columns.items() if any(map(cell, rows))}
    lines = (columns, ["---"] * len(columns), *([cell(row) for cell in columns.values()] for row in rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _absences(rows: list[Row]) -> str:
    ops: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for absence in row["absent"].items():
            ops.setdefault(absence, []).append(row["op"])

    def where(absent: list[str]) -> str:
        counts = Counter(row["op"] for row in rows)
        return _listed(f"`{op}`{' (some cases)' * (absent.count(op) < counts[op])}" for op in absent)

    return "\n".join(f"- {_named(peer)} has no time for {where(found)}: {why}." for (peer, why), found in ops.items())


def _columns(limits: Limits) -> dict[str, Callable[[Row], str]]:
    return {
        "Op": lambda row: f"`{row['op']}`",
        "Case": lambda row: row["case"],
        "opspec, µs": lambda row: microseconds(row["time"]),
        "GPU's limit": lambda row: _share(row, limits),
        "Hand-written kernel, µs": lambda row: _beside(row, fastest(row, True)),
        "Baseline, µs": _baselines,
        "Memory, MB": lambda row: f"{row['memory'] / 1e6:,.{int(row['memory'] < 1e7)}f}" if row["memory"] else "",
    }


def _find(results: Results, op: str, case: str) -> Row | None:
    return next((row for row in results["cases"] if (row["op"], row["case"]) == (op, case)), None)


def _headlines(results: Results) -> list[Row]:
    return [row | {"work": work} for work, name in HEADLINES.items() if (row := _find(results, *name))]


def portable_standing(results: Results) -> str:
    said = []
    for row in results["cases"]:
        if row["case"].endswith(_PORTABLE) and "mamba_ssm" in row["peers"]:
            work = "training" if row["case"].startswith("forward and backward") else "the forward"
            sizes = re.findall(r"P \d+, N \d+", row["case"])[0]
            said.append(f"{work} at {sizes}, {standing(row['time'], row['peers']['mamba_ssm'])}")
    opening = "Every GPU but Hopper gets the scan's portable `mma.sync` kernels"
    if not said:
        return (
            f"{opening}. The stored run does not time them at these sizes, and the figures above do not hold for them."
        )
    return f"{opening}. On this GPU, beside `mamba_ssm`: {'; '.join(said)}."


def _f32_scan(results: Results) -> str:
    said = [
        f"in {work}, {row['facts']['error']:.1e} against `mamba_ssm`'s {theirs:.1e}"
        for work, prefix in (("the forward", ""), ("training", "forward and backward, "))
        if (row := _find(results, "ssd_scan", prefix + _LAYER.replace("bf16", "f32")))
        and (theirs := row["facts"].get("mamba_ssm's error"))
    ]
    opening = "In f32, `ssd_scan` keeps f32's accuracy with three tf32 matmuls for each, where `mamba_ssm` makes one."
    if not said:
        return f"{opening} The stored run does not compare them, and the bf16 figures do not hold for f32."
    return f"{opening} The largest relative error against f64 is, {'; '.join(said)}."


def _the_run(results: Results) -> str:
    limits, machine, rows = results["limits"], dict(results["machine"]), results["cases"]
    card, date = machine.pop("card"), machine.pop("date")
    versions = _listed(f"{_named(name)} {version}" for name, version in machine.items())
    timed = [name for name in HAND_WRITTEN if any(peer.startswith(name) for row in rows for peer in row["peers"])]
    facts = [
        f"Measured on {date} on one {card}, with {versions}.",
        f"A copy moved {limits['copy'] / 1e6:.2f} TB/s, reads plus writes. The tensor cores' peak was "
        f"{limits['tensor'] / 1e6:.0f} TFLOP/s.",
        f"The hand-written kernels in it are those of {_listed(map(_named, timed or ['no one else']))}."
        + " Peers with no time are listed under each table." * any(row["absent"] for row in rows),
    ]
    for day, count in Counter(row["date"] for row in rows if "copy" in row).items():
        facts.append(f"{count} rows are from an earlier run on such a GPU, on {day}, and use its copy speed.")
    return "\n".join(f"- {fact}" for fact in facts)


def _page(results: Results) -> str:
    parts, columns = ["## The stored run", _the_run(results)], _columns(results["limits"])
    on_device = [row for row in results["cases"] if row["clock"] == "device"]
    tables = {
        title: [row for op in ops.split() for row in on_device if row["op"] == op] for title, ops in TABLES.items()
    }
    tables["Host time"] = [row for row in results["cases"] if row["clock"] != "device"]
    for title, rows in tables.items():
        if rows:
            parts += [f"## {title}", _table(rows, columns), _absences(rows)]
        if any(row["op"] == "ssd_scan" and row["clock"] == "device" for row in rows):
            parts += [portable_standing(results), _f32_scan(results)]
    return "\n\n".join(filter(None, parts))


def _readme(results: Results) -> str:
    limits, usual = results["limits"], _columns(results["limits"])
    columns = {
        "Work": lambda row: row["work"],
        "Op and case": lambda row: f"`{row['op']}`, {row['case']}",
        **{name: usual[name] for name in ("opspec, µs", "GPU's limit")},
        "Fastest other, µs": lambda row: (
            _beside(row, headline_peer(row, limits)) or "no hand-written kernel in the run"
        ),
    }
    opening = (
        f"On one {results['machine']['card']}. The GPU's limit is the time that a plain *copy* of the op's bytes\n"
        "takes, or its matmuls at the tensor cores' *peak*, whichever is longer, as a share of the op's time.\n"
        "L is the sequence length, H the number of heads, P a head's size, N the state size and G the number of groups."
    )
    return f"{opening}\n\n{_table(_headlines(results), columns)}\n\n{portable_standing(results)}"


def sections(results: Results) -> dict[Path, str]:
    return {ROOT / "docs/performance.md": _page(results), ROOT / "README.md": _readme(results)}


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows, limits = _headlines(results)[::-1], results["limits"]
    figure = Figure(figsize=(10, 0.5 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        shown = list(filter(None, [("opspec", row["time"]), headline_peer(row, limits)]))
        floor, places = max(floors(row, limits).values()), [place + 0.2, place - 0.2] if shown[1:] else [place]
        bars = axes.barh(places, [100 * floor / time for _, time in shown], 0.38, color=["#1b6ca8", "#b8b8b8"])
        axes.bar_label(bars, [f"{name}, {microseconds(time)} µs" for name, time in shown], padding=3, fontsize=9)
    axes.axvline(100, color="#d0d0d0", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [f"{row['work']}\n{row['op']}" for row in rows], fontsize=9)
    axes.set_xlim(0, 125)
    axes.set_xticks(range(0, 101, 20))
    axes.set_xlabel(
        f"Speed, as % of the limit of one {results['machine']['card']}: copy speed or the tensor cores' peak"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def with_section(page: str, section: str) -> str:
    return re.sub(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)", lambda _: f"{section}\n", page)


def main() -> None:
    results = json.loads(RESULTS.read_text())
    for page, section in sections(results).items():
        page.write_text(with_section(page.read_text(), section))
    draw(results, ROOT / "docs" / "performance.png")


if __name__ == "__main__":
    main()
