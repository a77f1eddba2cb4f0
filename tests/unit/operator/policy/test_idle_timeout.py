"""When a resource goes idle, and when it wakes."""

from layerline.protocol.coordinator_state import CoordinatorState
from layerline_operator.policy.idle_timeout import IdleTimer
from support.rollouts import RolloutCluster


def coordinator(**fields):
    blank = dict.fromkeys(("directive", "plan", "changing_to", "problem"))
    return CoordinatorState(phase="Serving", epoch=1, **blank, **fields)


def test_idling_begins_after_the_timeout_and_ends_with_a_request_or_an_edit():
    cluster, timer, idle = RolloutCluster(2), IdleTimer(), coordinator(idle_seconds=1000)

    def asleep(now, other=idle, timeout=60):
        sleeps = timer.asleep(cluster.stored, timeout, [idle, other], settled=True, now=now)
        cluster.stored = cluster.stored.model_copy(update={"asleep": sleeps})
        return sleeps

    assert [asleep(0), asleep(59), asleep(60, coordinator(idle_seconds=59)), asleep(61)] == [0, 0, 0, 1]
    assert asleep(62, coordinator()), "a coordinator that has just been replaced"
    assert [asleep(63, coordinator(requests=1)), asleep(200), asleep(201, timeout=None)] == [0, 1, 0]
    assert asleep(202)
    cluster.edit("b")
    assert not asleep(203)
    cluster.settle()
    assert [asleep(204), asleep(263)] == [False, True]
