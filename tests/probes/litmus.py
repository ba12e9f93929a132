"""Litmus tests of the memory model. Each leaves a count of stale or lost values."""

from dataclasses import replace

import numpy as np

from tests.probes.catalogue import Probe

FENCE, BLOCK_FENCE = "fence.acq_rel.gpu;", "fence.acq_rel.cta;"
FENCED = {
    "STORE": "st",
    "RELEASE": FENCE,
    "RAISE": "st.volatile",
    "POLL": "ld.volatile",
    "ACQUIRE": FENCE,
    "LOAD": "ld",
}
VOLATILE = {"STORE": "st.volatile", "LOAD": "ld.volatile"}
HAND_OVERS = {
    "fences": ("ok", {}),
    "release and acquire": ("ok", {"RELEASE": "", "RAISE": "st.release.gpu", "POLL": "ld.acquire.gpu", "ACQUIRE": ""}),
    "volatile data, no acquire": ("ok", VOLATILE | {"ACQUIRE": ""}),
    "no acquire, volatile load": ("note", {"ACQUIRE": "", "LOAD": "ld.volatile"}),
    "no acquire, load from L2": ("note", {"ACQUIRE": "", "LOAD": "ld.cg"}),
    "no acquire": ("fault", {"ACQUIRE": ""}),
    "no acquire, relaxed flag": ("fault", {"ACQUIRE": "", "POLL": "ld.relaxed.gpu"}),
    "release fence for an acquire": ("fault", {"ACQUIRE": "fence.release.gpu;"}),
    "acquire fence of block scope": ("fault", {"ACQUIRE": BLOCK_FENCE}),
    "no release": ("fault", {"RELEASE": ""}),
    "no release, load from L2": ("fault", {"RELEASE": "", "LOAD": "ld.cg"}),
    "release fence of block scope": ("fault", {"RELEASE": BLOCK_FENCE}),
    "volatile data, no fence": ("fault", VOLATILE | {"RELEASE": "", "ACQUIRE": ""}),
    "read-only load": ("fault", {"LOAD": "ld.global.nc"}),
}


def _probe(name, template, variables):
    return Probe(f"litmus: {name}", template, np.zeros(4, np.int32), 0, variables=variables)


def sized(probe, pairs, rounds):
    """A GPU needs many tries to show a stale value, and the simulator needs one."""
    return replace(probe, grid=2 * pairs, table=np.array([rounds], np.int32), out_bytes=1024 + pairs * 34 * 256)


def wrong_values(output):
    return int(output[:1024].view(np.uint32).sum(dtype=np.uint32))


def tests():
    """Yield each probe with the simulator's verdict."""
    for name, (verdict, changes) in HAND_OVERS.items():
        yield _probe(name, "litmus", FENCED | changes), verdict
    for scope, verdict in (("gpu", "ok"), ("cta", "fault")):
        yield _probe(f"counter of {scope} scope", "counter", {"SCOPE": scope}), verdict
