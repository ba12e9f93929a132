import ctypes
import itertools
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from opspec.runtime import sim
from opspec.runtime.arrays.numpy_arrays import aligned_empty
from opspec.runtime.gpu import device, driver
from opspec.runtime.tuner import clock
from opspec.spec.formats import u8
from opspec.templates import ROOT
from opspec.testing import limits
from tests.runtime.gpu.fake_driver import OK, FakeDriver, Launched


@pytest.fixture
def fake(monkeypatch):
    """The host's clock moves only when a test adds to `now`, and events are `elapsed` milliseconds apart."""
    fake, numbers = FakeDriver().install(monkeypatch), itertools.count(1)
    fake.now, fake.elapsed, fake.living = 0.0, itertools.repeat(0.25), set()
    fake.cuMemAlloc = lambda size: (OK, next(numbers) << 32)
    fake.cuMemFree = lambda _: (OK,)
    fake.cuEventCreate = lambda _: (OK, fake.living.add(event := next(numbers)) or event)
    fake.cuEventDestroy = fake.living.remove
    fake.cuEventRecord = lambda *_: fake.events.append("record") or (OK,)

    def synchronize(stream):
        fake.now += 1e-6
        return (OK,)

    def elapsed(result, *events):
        result._obj.value = next(fake.elapsed)
        return 0

    fake.cuStreamSynchronize = synchronize
    monkeypatch.setattr(driver, "raw", lambda name, raw=driver.raw: elapsed if "Elapsed" in name else raw(name))
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: fake.now))
    return fake


def taking(fake, seconds):
    def work():
        fake.now += seconds
        fake.events.append("work")

    return work


def test_each_run_follows_a_wait_and_a_flush_and_only_the_work_is_between_the_events(fake):
    clock.Clock(device.get(0)).time(taking(fake, 1e-4), lambda: fake.events.append("before"))
    run = ["before", "opspec_wait", "opspec_flush", "record", "work", "record"]
    assert [getattr(event, "symbol", event) for event in fake.events] == ["before", "work"] * 2 + run * 25
    flush = fake.events[6]
    assert 16 * flush.geometry[0] * flush.geometry[3] == 256 * 2**20 and flush.parameters == [struct.pack("Q", 1 << 32)]


@pytest.mark.parametrize(("seconds", "runs", "cycles"), [(1e-4, 25, 3e5), (0.0049, 10, 12e6), (2, 3, 12e6)])
def test_slow_work_runs_fewer_times_and_the_wait_covers_the_hosts_time(fake, seconds, runs, cycles):
    assert len(clock.Clock(device.get(0)).samples(taking(fake, seconds))) == runs
    wait = next(event for event in fake.events if isinstance(event, Launched))
    assert struct.unpack("Q", wait.parameters[0])[0] == pytest.approx(cycles, abs=1)


def test_the_time_is_the_median_in_microseconds(fake):
    fake.elapsed = iter([8, 0.5, 0.25])
    assert clock.Clock(device.get(0)).time(taking(fake, 1)) == 500


def test_work_that_fails_leaves_no_event_behind(fake):
    calls = iter(range(3))
    with pytest.raises(StopIteration):
        clock.Clock(device.get(0)).time(lambda: next(calls))
    assert "record" in fake.events and not fake.living


def test_the_flush_writes_its_whole_buffer_and_the_wait_ends():
    module, memory = sim.load((ROOT / "limits/clock.ptx.j2").read_text()), sim.Memory()
    buffer = aligned_empty((3 * 64 * 16,), u8)
    buffer[...] = 1
    address = struct.pack("Q", memory.map("buffer", buffer, "inout"))
    sim.launch(module, "opspec_flush", (3, 1, 1), (64, 1, 1), 0, [address], memory)
    sim.launch(module, "opspec_wait", (1, 1, 1), (1, 1, 1), 0, [struct.pack("Q", 100)], memory)
    assert not buffer.any()


def test_copy_speed_counts_the_reads_and_writes_of_a_buffer_that_is_random_throughout(fake, monkeypatch):
    buffers = []
    fake.cuMemAlloc = lambda size: (OK, buffers.append(np.zeros(size, "u1")) or buffers[-1].ctypes.data)
    fake.cuMemcpyHtoDAsync = fake.cuMemcpyDtoDAsync = lambda *copy: ctypes.memmove(*copy[:3]) and (OK,)
    monkeypatch.setattr(limits, "_COPIED_BYTES", 2**22)
    assert limits._copied_bytes(device.get(0)) == 2 * 2**22 / 250
    assert np.count_nonzero(buffers[1]) > 0.99 * 2**22
