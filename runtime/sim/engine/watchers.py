"""How a check that follows values through registers takes part in a run."""

from __future__ import annotations

from opspec.runtime.sim.engine.cohort import Cohort, Step
from opspec.runtime.sim.engine.decoder import Decoder


class Watcher:
    """Steps are decoded once for each set of watchers, so a watcher keeps its state in the wave, not in itself."""

    def wrap(self, op: Decoder, step: Step) -> Step:
        """Return the step to run in place of an instruction's own."""
        return step

    def decide(self, op: Decoder, c: Cohort) -> None:
        """Called before a guard, a branch's index or a call's target is read."""

    def repeat(self, head: object, live: int, c: Cohort) -> None:
        """Called when threads go back to the head of a loop, where these registers are live."""


class AddWatcher(Exception):
    """Raised by a step that has changed nothing yet. It and the rest of the wave run under this watcher too."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
