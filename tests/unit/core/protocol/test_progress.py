"""Rates and times left, on a clock that the test moves."""

from layerline.protocol.progress import Progress, RateMeter

MIB = 1 << 20


def test_the_rate_is_that_of_the_last_twenty_seconds_and_starts_over_with_each_job():
    now = 0.0
    meter = RateMeter(lambda: now)
    assert meter.measure(500 * MIB, 10_000 * MIB).describe() == "5% (500.0 MiB of 9.8 GiB)"
    for now in range(1, 61):
        progress = meter.measure((500 + 100 * min(now, 30) + 10 * max(0, now - 30)) * MIB, 10_000 * MIB)
    assert progress.describe() == "38% (3.7 GiB of 9.8 GiB, 10.0 MiB/s, 10 min left)"
    assert progress.seconds_left == 620
    for now in range(61, 82):  # noqa: B007
        stalled = meter.measure(progress.done, progress.total)
    assert (stalled.bytes_per_second, stalled.seconds_left) == (0, None)
    now += 1
    assert meter.measure(9000 * MIB, 10_000 * MIB, "Hashing").bytes_per_second is None
    now += 1
    assert meter.measure(0, 10_000 * MIB, "Hashing").bytes_per_second is None


def test_shards_rates_add_up_and_the_slowest_sets_the_time():
    fast = Progress(done=50, total=100, bytes_per_second=10, seconds_left=5)
    slow = Progress(done=1000, total=9000, bytes_per_second=1, seconds_left=8000)
    whole = Progress.together([fast, slow, Progress(done=7, total=7)])
    assert whole == Progress(done=1057, total=9107, bytes_per_second=11, seconds_left=8000)
    assert whole.pace() == "11 B/s, 2 h 13 min left"
    assert Progress.together([fast, Progress(done=1, total=2)]).seconds_left is None
