"""Fences, and the memory order and scope of an access."""

from __future__ import annotations

from opspec.runtime.sim.engine.cohort import Step
from opspec.runtime.sim.engine.decoder import Decoder
from opspec.runtime.sim.engine.table import instruction
from opspec.runtime.sim.sanitizer.clocks import clocks_of
from opspec.runtime.sim.sanitizer.flags import Flags
from opspec.runtime.sim.sanitizer.history import CLUSTER, CTA, GPU
from opspec.runtime.sim.sanitizer.proxy import add_fence

STRONG = ("volatile", "relaxed", "acquire", "release")
_SCOPES = {"cta": CTA, "cluster": CLUSTER, "gpu": GPU, "gl": GPU, "sys": GPU}


def take_ordering(op: Decoder) -> tuple[str, int]:
    """Return an access's memory order, or "" if it gives none, and its scope. Cache hints are dropped."""
    op.ignore("L1::", "L2::")
    op.take("weak", "mmio")
    return op.take(*STRONG, "acq_rel"), _SCOPES[op.take(*_SCOPES) or "gpu"]


@instruction("fence", "membar")
def _fence(op: Decoder) -> Step:
    """One that is restricted to barriers or to shared memory counts as a whole fence."""
    op.ignore("mbarrier_init", "sync_restrict")
    order, scope = op.take("sc", "acq_rel", "acquire", "release"), _SCOPES[op.need(*_SCOPES)]
    return lambda c: c.wave.state(Flags).fence(c, scope, acquires=order != "release", releases=order != "acquire")


@instruction("fence.proxy.async", "fence.proxy.async::generic")
def _fence_proxy(op: Decoder) -> Step:
    space = op.take_space()
    op.ignore("acquire", "release", "sync_restrict", "cluster")
    return lambda c: add_fence(c, op.instruction, space)


@instruction("fence.proxy.alias", "membar.proxy.alias", "fence.proxy.tensormap::generic", first="read")
def _fence_other_proxy(op: Decoder) -> Step:
    """No array has two addresses here, and tensor maps have no cache."""
    op.modifiers.clear()
    return lambda c: None


@instruction("griddepcontrol.wait")
def _await_previous_launch(op: Decoder) -> Step:
    return lambda c: clocks_of(c).await_previous_launch(c)
