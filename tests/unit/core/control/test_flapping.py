"""When a shard that keeps failing is set aside, and for how long."""

from layerline.control.flapping import FlapTracker
from support.planning import state


def test_a_shard_that_flaps_is_set_aside_for_longer_each_time_and_then_forgiven():
    flaps, penalties = FlapTracker(), []
    for time in (*range(10), 2000):
        flaps.observe(["a"], {"a": state("a", 1, incarnation=str(time))}, time)
        penalties.append(sum(flaps.is_set_aside("a", time + seconds) for seconds in range(1000)))
    assert penalties == [0, 0, 0, 30, 60, 120, 240, 480, 600, 600, 0]


def test_one_long_silence_is_one_failure():
    flaps = FlapTracker()
    for time, states in enumerate(
        [{"a": state("a", 1)}, *[{}] * 9, {"a": state("a", 1, incarnation="next")}]
    ):
        flaps.observe(["a"], states, time)
    assert not flaps.is_set_aside("a", 10)
