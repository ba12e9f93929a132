"""Progress on standard error, for a launch that turns out to be slow."""

from __future__ import annotations

import sys
import time

QUIET_SECONDS = 5.0
_LOG_SECONDS, _TERMINAL_SECONDS = 15.0, 0.5


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


class Progress:
    def __init__(self, kernel: str, blocks: int) -> None:
        self._kernel, self._blocks = kernel, blocks
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._line_open = False

    def update(self, done: int, steps: int = 0) -> None:
        now = time.monotonic()
        if now < self._due or done == self._blocks:
            return
        elapsed = now - self._start
        text = f"opspec: simulating {self._kernel}: {done:,} of {self._blocks:,} blocks in {_span(elapsed)}"
        text += f", about {_span(elapsed * (self._blocks / done - 1))} left" if done else f", {steps:,} instructions"
        self._line_open = sys.stderr.isatty()
        self._due = now + (_TERMINAL_SECONDS if self._line_open else _LOG_SECONDS)
        sys.stderr.write(f"\r{text} (Ctrl-C stops it)\x1b[K" if self._line_open else f"{text}\n")
        sys.stderr.flush()

    def close(self) -> None:
        if self._line_open:
            sys.stderr.write("\r\x1b[K")
