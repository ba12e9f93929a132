"""Write the docs' tables and chart from results.json: python -m benchmarks.report"""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
_LIMITS = ("copy", "peak")

Row = dict[str, Any]


def _floor(row: Row, limits: dict[str, float], limit: str) -> float:
    """The microseconds that the case's bytes take at copy speed, or its arithmetic at the GPU's peak."""
    limits = row.get("limits", limits)  # a row that was merged from an earlier run
    return row["bytes"] / limits["copy"] if limit == "copy" else row["flops"] / limits[row["unit"]]


def _is_yardstick(row: Row, peer: str) -> bool:
    """A peer that does less than the op, and is there to be stayed close to."""
    return bool(row["bar"]) and row["bar"]["against"] == peer and row["bar"]["bar"] < 1


def best_peer(row: Row) -> tuple[str, float] | None:
    rivals = {name: time for name, time in row["peers"].items() if not _is_yardstick(row, name)}
    return min(rivals.items(), key=lambda item: item[1], default=None)


def share_of_limit(row: Row, limits: dict[str, float]) -> tuple[str, float] | None:
    if row["clock"] != "device":
        return None
    limit = max(_LIMITS, key=lambda limit: _floor(row, limits, limit))
    return limit, _floor(row, limits, limit) / row["time"]


def verdict(row: Row, limits: dict[str, float]) -> str:
    if not row["bar"]:
        peer = best_peer(row)
        return "over 10% slower than its peer: **missed**" if peer and row["time"] > 1.1 * peer[1] else ""
    against, bar, goal = (row["bar"][key] for key in ("against", "bar", "goal"))
    other = _floor(row, limits, against) if against in _LIMITS else row["peers"].get(against, row["facts"].get(against))
    if other is None:
        return f"{against} is not installed"
    ratio = other / row["time"]
    outcome = "goal met" if ratio >= goal else "met" if ratio >= bar else "**missed**"
    if against in _LIMITS:
        return f"{ratio:.1%} of {against} (bar {bar:.0%}, goal {goal:.0%}): {outcome}"
    if against in row["facts"]:
        return f"under {against}: {'met' if ratio >= bar else outcome}"
    if bar < 1:
        return f"{1 / ratio:.2f} × the time of {against} (bar {1 / bar:.3g}, goal {1 / goal:.3g}): {outcome}"
    return f"{ratio:.2f} × {against} (bar {bar:g}, goal {goal:g}): {outcome}"


def _megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.0f}" if count >= 1e7 else f"{count / 1e6:.1f}"


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.1f}"


def cells(row: Row, limits: dict[str, float]) -> list[str]:
    peer, share = best_peer(row), share_of_limit(row, limits)
    speed = "" if peer is None else f"{peer[1] / row['time']:.2f} ×"
    return [
        f"`{row['op']}`",
        row["case"],
        _time(row["time"]),
        "" if peer is None else f"{peer[0]} {_time(peer[1])}",
        f"**{speed}, slower**" if peer is not None and peer[1] < row["time"] else speed,
        "" if share is None else f"{share[1]:.0%} of {share[0]}",
        _megabytes(row["memory"]),
        verdict(row, limits),
    ]


def line(row: Row, limits: dict[str, float]) -> str:
    peers = ", ".join(f"{name} {_time(time)}" for name, time in row["peers"].items())
    return " | ".join([*cells(row, limits), peers, *([str(row["facts"])] if row["facts"] else [])])


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _headlines(results: dict[str, Any]) -> list[Row]:
    return [
        row for row in results["cases"] if row["kind"] == "headline" and row["clock"] == "device" and best_peer(row)
    ]


def sections(results: dict[str, Any]) -> dict[Path, str]:
    limits, machine = results["limits"], dict(results["machine"])
    card, date = machine.pop("card"), machine.pop("date")
    header = ["Op", "Case", "opspec, µs", "Best peer, µs", "Speed-up", "GPU's limit", "Memory, MB", "Bar"]
    versions = ", ".join(f"{name} {version}" for name, version in machine.items())
    measured = (
        f"Measured on {date} on one {card}, with {versions}. In the same run a copy moved {limits['copy'] / 1e6:.2f} "
        f"TB/s, reads plus writes, and a bf16 matmul reached {limits['tensor'] / 1e6:.0f} TFLOP/s. "
        f"The f32 peak, from the GPU's clock, is {limits['f32'] / 1e6:.0f} TFLOP/s."
    )
    if earlier := sum("limits" in row for row in results["cases"]):
        measured += f" {earlier} rows are from earlier runs on that kind of GPU, each judged by its own run's limits."
    headlines = _table(header[:-2], [cells(row, limits)[:-2] for row in _headlines(results)])
    table = _table(header, [cells(row, limits) for row in results["cases"]])
    return {
        ROOT / "docs/performance.md": f"{measured}\n\n{table}",
        ROOT / "README.md": f"On one {card}:\n\n{headlines}",
    }


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = _headlines(results)[::-1]
    figure = Figure(figsize=(10, 0.55 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        peer, share = best_peer(row), share_of_limit(row, results["limits"])
        assert peer is not None and share is not None
        ours, theirs = 100 * share[1], 100 * share[1] * row["time"] / peer[1]
        bars = axes.barh([place + 0.2, place - 0.2], [ours, theirs], 0.38, color=["#1b6ca8", "#b8b8b8"])
        axes.bar_label(
            bars, [f"opspec, {_time(row['time'])} µs", f"{peer[0]}, {_time(peer[1])} µs"], padding=3, fontsize=8
        )
    axes.axvline(100, color="#d0d0d0", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [f"{row['op']}\n{row['case']}" for row in rows], fontsize=8)
    axes.set_xlim(0, max(130, axes.get_xlim()[1] * 1.2))
    axes.set_xlabel(f"Speed, as % of the limit of one {results['machine']['card']}: copy speed or peak arithmetic")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def with_section(page: str, section: str) -> str:
    return re.sub(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)", lambda _: f"{section}\n", page)


def main() -> None:
    results = json.loads(RESULTS.read_text())
    for page, section in sections(results).items():
        page.write_text(with_section(page.read_text(), section))
    draw(results, ROOT / "docs" / "performance.png")


if __name__ == "__main__":
    main()
