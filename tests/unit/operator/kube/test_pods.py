"""What the operator reads from a pod's status."""

from layerline_operator.kube.pods import read_pod


def read(container, **metadata):
    status = {"containerStatuses": [{"name": "shard", "image": "shard:1", **container}]}
    metadata = {"name": "a1", "labels": {"layerline.dev/role": "shard"}, **metadata}
    return read_pod({"metadata": metadata, "spec": {"containers": [{}]}, "status": status})


def test_a_kubelets_retries_do_not_change_the_problem():
    pulling = [
        read({"state": {"waiting": {"reason": r, "message": r}}})
        for r in ("ErrImagePull", "ImagePullBackOff")
    ]
    assert pulling[0].problem == pulling[1].problem
    assert pulling[0].problem.reason == "ImagePullFailed"

    killed = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "containerID": "c2"}}
    dead = read({"restartCount": 2, "state": killed})
    backing_off = read(
        {"restartCount": 2, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": killed}
    )
    running = read({"restartCount": 3, "started": True, "state": {"running": {}}, "lastState": killed})
    assert dead.oom_kills == backing_off.oom_kills == running.oom_kills == {"c2"}
    assert dead.problem == backing_off.problem
    assert (dead.problem.reason, running.problem) == ("OutOfMemory", None)
    # The first is a GPU that ran out of memory, and the second one that faulted.
    for code, counted in ((71, {"c3"}), (70, set())):
        ended = {"terminated": {"reason": "Error", "exitCode": code, "containerID": "c3"}}
        assert read({"restartCount": 1, "state": ended}).oom_kills == counted


def test_only_a_pod_deleted_without_grace_is_written_off():
    assert not read({}, deletionTimestamp="t", deletionGracePeriodSeconds=300).written_off
    assert read({}, deletionTimestamp="t", deletionGracePeriodSeconds=1).written_off
