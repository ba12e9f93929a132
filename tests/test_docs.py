"""Run the code in the docs.

Each page runs in a folder of its own. A block whose first line is a comment with a file's name is saved as that file.
Other Python blocks run as one program. On pages written to be followed, the shell commands run too.
"""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from opspec.runtime.gpu import device

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLLOWED = ("README.md", "tutorial.md", "calling.md", "existing-cuda.md")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:#|\{#|//) (\w+\.[\w.]+)( #\})?\n")


def run(command, folder, fails=False):
    folders = [str(ROOT), str(ROOT / "examples" / "axpy"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    environment["OPSPEC_TUNING"] = str(folder / "tuning.json")
    done = subprocess.run(
        command, shell=isinstance(command, str), cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == int(fails), done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_on_the_page_runs(page, tmp_path):
    program, printed = "", ""
    for language, code in BLOCK.findall(page.read_text()):
        if named := FILE_NAME.match(code):
            (tmp_path / named[1]).write_text(code)
        elif language == "python":
            program += "" if code.startswith("# needs a GPU") and device.absence() else code
        elif language == "text" and page.name in FOLLOWED:
            assert all(" ".join(part.split()) in printed for line in code.splitlines() for part in line.split("…")), (
                printed
            )
        elif language == "sh" and page.name in FOLLOWED:
            for line in code.splitlines():
                if not (line.endswith("needs a GPU") and device.absence()):
                    line = re.sub("^python ", f"{sys.executable} ", line.replace("opspec ", "python -m opspec ", 1))
                    printed = run(line.replace(" python -m", f" {sys.executable} -m"), tmp_path, line.endswith("fails"))
    for module in set(re.findall(r"^import (torch|jax|cupy)", program, re.MULTILINE)):
        pytest.importorskip(module)
    run([sys.executable, "-c", program], tmp_path)


def test_the_readmes_op_is_the_demos():
    python, template = (code.split("\n", 1)[1] for _, code in BLOCK.findall(PAGES[0].read_text())[:2])
    assert [python, template] == [(ROOT / "examples/axpy" / name).read_text() for name in ("axpy.py", "axpy.cu.j2")]


def test_the_op_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run: python docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", BLOCK.sub("", page.read_text())):
        assert (page.parent / target).exists(), target


def test_the_figures_are_those_of_the_stored_run():
    for page, section in report.sections(json.loads(report.RESULTS.read_text())).items():
        assert report.with_section(page.read_text(), section) == page.read_text(), "run: python -m benchmarks.report"
