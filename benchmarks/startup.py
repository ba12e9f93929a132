"""`import opspec` should take at most twice as long as `import numpy`: python -m benchmarks.startup"""

import statistics
import subprocess
import sys

PROGRAM = "import time; start = time.thread_time(); import {}; print(time.thread_time() - start)"

if __name__ == "__main__":
    modules = ("numpy", "opspec", "opspec.ops")
    rounds = [
        [float(subprocess.check_output([sys.executable, "-c", PROGRAM.format(m)])) for m in modules] for _ in range(15)
    ]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for module, time in zip(modules, times, strict=True):
        print(f"import {module:12} {1000 * time:4.0f} ms  {time / times[0]:.2f} × numpy")
