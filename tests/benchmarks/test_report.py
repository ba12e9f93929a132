import json

import pytest

from benchmarks import report

README, PAGE = report.ROOT / "README.md", report.ROOT / "docs/performance.md"


@pytest.fixture
def stored():
    return json.loads(report.RESULTS.read_text())


def row_of(results, work):
    return next(row for row in results["cases"] if (row["op"], row["case"]) == report.HEADLINES[work])


def line_of(text, start):
    return next(line for line in text.splitlines() if line.startswith(f"| {start} |"))


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [(100, 250, "2.50 × as fast"), (200, 100, "**2.00 × as slow**"), (119, 118, "a tie"), (5.1, 4.9, "a tie")],
)
def test_a_loss_is_marked_and_noise_is_a_tie(ours, theirs, said):
    assert report.standing(ours, theirs) == said


def test_the_readme_has_each_headline_and_at_most_ten(stored):
    assert len([row_of(stored, work) for work in report.HEADLINES]) <= 10


def test_the_readme_sets_an_op_that_is_bound_by_memory_beside_no_baseline_alone(stored):
    row = row_of(stored, work := "Block FP8 quantisation")
    row |= {"time": 240, "peers": {"torch.compile": 720}}
    assert "×" not in line_of(report.sections(stored)[README], work).split("|")[-2]
    row["peers"]["Triton"] = 241
    assert "Triton 241: a tie" in line_of(report.sections(stored)[README], work)


def test_the_portable_kernels_standing_comes_from_their_rows(stored):
    row = row_of(stored, "Training the Mamba-2 scan")
    assert "does not time them" in report.portable_standing({"cases": [row]})
    row |= {"case": f"{row['case']}, on `mma.sync`", "time": 300, "peers": {"mamba_ssm": 200}}
    assert "training at P 64, N 128, **1.50 × as slow**" in report.portable_standing({"cases": [row]})


def test_a_peer_with_no_time_is_named_with_the_reason(stored):
    row_of(stored, "Merging tokens")["absent"] = {"Triton": "it failed: no kernel"}
    assert (
        "Triton has no time for `saliency_merge` (some cases): it failed: no kernel." in report.sections(stored)[PAGE]
    )
