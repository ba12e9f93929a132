"""`import opspec` should take at most twice as long as `import numpy`: python -m benchmarks.startup"""

import os
import statistics
import subprocess
import sys
import tempfile

PROGRAM = "import time; start = time.thread_time(); import {}; print(time.thread_time() - start)"


def import_time(module: str, bytecode: str) -> float:
    """An installed package has its bytecode, so a checkout gets a folder for some."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM.format(module)], env=environment))


if __name__ == "__main__":
    modules = ("numpy", "opspec", "opspec.ops")
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[import_time(module, folder) for module in modules] for _ in range(15)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for module, time in zip(modules, times, strict=True):
        print(f"import {module:12} {1000 * time:4.0f} ms  {time / times[0]:.2f} × numpy")
