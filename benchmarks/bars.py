"""What a run prints of each row: all its times, and how it stands against its bar."""

from benchmarks.report import Limits, Row, floors, microseconds, share_of_limit


def verdict(row: Row, limits: Limits) -> str:
    if not row["bar"]:
        missed = row["time"] > 1.1 * min(row["peers"].values(), default=row["time"])
        return "over 10% slower than a peer: MISSED" if missed else ""
    against, bar, goal = (row["bar"][key] for key in ("against", "bar", "goal"))
    other = (floors(row, limits) | row["peers"] | row["yardsticks"] | row["facts"]).get(against)
    if other is None:
        return f"no time of {against} to judge it by"
    ratio = other / row["time"]
    outcome = "goal met" if ratio >= goal else "met" if ratio >= bar else "MISSED"
    return f"{ratio:.3g} × the speed of {against} (bar {bar:.3g}, goal {goal:.3g}): {outcome}"


def line(row: Row, limits: Limits) -> str:
    share = share_of_limit(row, limits)
    parts = [
        f"{row['op']}, {row['case']}: {microseconds(row['time'])} µs",
        share and f"{share[1]:.0%} of {share[0]}",
        ", ".join(f"{name} {microseconds(time)}" for name, time in (row["peers"] | row["yardsticks"]).items()),
        verdict(row, limits),
        ", ".join(f"{name} {value:.3g}" for name, value in row["facts"].items()),
        *(f"no {name}, since {reason}" for name, reason in row["absent"].items()),
    ]
    return " | ".join(filter(None, parts))
