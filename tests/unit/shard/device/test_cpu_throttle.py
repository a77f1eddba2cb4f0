"""Tests that steps are timed at the rate that a CPU limit allows, even before it has throttled them."""

from statistics import fmean

import pytest

from layerline_shard.device import cpu_throttle
from layerline_shard.device.cgroups import Cgroups
from layerline_shard.device.cpu_throttle import CpuThrottle

FREE = [(0.005, 0.005)]
# At 0.2 cores, four such steps use up a period of 100 ms.
STALLED = [*FREE * 3, (0.085, 0.005)]


@pytest.fixture
def limit(tmp_path):
    for folder in ("proc/self", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    return lambda quota: (tmp_path / "sys/fs/cgroup/cpu.max").write_text(f"{quota} 100000\n")


@pytest.fixture
def mean_seconds(tmp_path):
    throttle = CpuThrottle(Cgroups(tmp_path))
    return lambda steps: fmean(
        [seconds * throttle.stretch(seconds, cpu) for seconds, cpu in steps * 400][-200:]
    )


@pytest.mark.parametrize("steps", [FREE, STALLED], ids=["lightly loaded", "throttled"])
def test_the_rate_is_that_of_the_limit_under_any_load(limit, mean_seconds, steps):
    limit(20_000)
    assert mean_seconds(steps) == pytest.approx(0.025, rel=0.02)


@pytest.mark.parametrize("quota", ["max", 20_000, 400_000])
def test_a_shard_that_something_else_holds_back_keeps_its_own_times(limit, mean_seconds, quota):
    limit(quota)
    assert mean_seconds([(0.05, 0.005)]) == pytest.approx(0.05)


def test_a_resize_is_noticed(limit, mean_seconds, monkeypatch):
    monkeypatch.setattr(cpu_throttle, "_REREAD_SECONDS", 0)
    for quota, seconds in [(25_000, 0.02), (50_000, 0.01), ("max", 0.005)]:
        limit(quota)
        assert mean_seconds(FREE) == pytest.approx(seconds)
