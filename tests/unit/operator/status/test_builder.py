"""The phase, the conditions and the Events that each state of a resource gives."""

from unittest.mock import patch

import pytest

from layerline.control.report import Report
from layerline.errors import Problem
from layerline.protocol.plan import Plan, Sizing
from layerline.protocol.progress import Progress
from layerline.spec.pod_resources import ShardResources
from layerline_operator.kube.pods import Pod
from layerline_operator.policy.observations import ClusterObservation, ReplicaObservation
from layerline_operator.state.records import ModelPin
from layerline_operator.status.builder import build_status
from layerline_operator.status.conditions import condition_events
from support.fake_kube import CLUSTER
from support.planning import LOCATION
from support.rollouts import RolloutCluster

PLAN = Plan(model=LOCATION, sizing=Sizing(context=16, pages=1, step_tokens=16), assignments=())
SERVING = Report("Ready", serving=True, plan=PLAN)
WAITING = Report("Pending", Problem(reason="WaitingForShards", message="waiting"))
UP = [Pod("a1", group="a", ready=True, resources=ShardResources(request=1 << 30))]


def problem(reason, message="why"):
    return Problem(reason=reason, message=message)


def status_of(report, pods=UP, before=None, now="t1", generation=1, cluster=None, **found):
    cluster, source = cluster or RolloutCluster(), found.pop("source", None)
    plaintext, progress = found.pop("plaintext_source", False), found.pop("source_progress", None)
    pin = ModelPin(model=cluster.spec.model, location=LOCATION)
    pins = {cluster.stored.desired.model: pin} if found.pop("resolved", True) else {}
    stored = cluster.stored.model_copy(update={"pins": pins, "asleep": found.get("asleep", False)})
    replicas = [
        ReplicaObservation(index, (), pods, report, coordinator="c", **found) for index in stored.replicas
    ]
    resource = {"metadata": {"generation": generation}, "status": before or {}}
    observed = ClusterObservation(
        cluster.spec,
        stored,
        cluster.strategy,
        replicas,
        source,
        plaintext_source=plaintext,
        source_progress=progress,
    )
    return build_status(observed, CLUSTER, resource, now)


def condition(status, kind):
    return next(one for one in status["conditions"] if one["type"] == kind)


@pytest.mark.parametrize(
    ("report", "found", "expected"),
    [
        (SERVING, {}, ("Ready", "True", "Ready")),
        (SERVING, {"source": problem("ModelChanged")}, ("Ready", "True", "Ready")),
        (
            SERVING,
            {"source": problem("ModelNotFound"), "resolved": False},
            ("Failed", "True", "ModelNotFound"),
        ),
        (SERVING, {"source": problem("Converting"), "resolved": False}, ("Loading", "True", "Converting")),
        (SERVING, {"refusal": problem("ModelDoesNotFit")}, ("Failed", "True", "ModelDoesNotFit")),
        (SERVING, {"behind": True}, ("Pending", "True", "Updating")),
        (SERVING, {"pods": [Pod("a1")]}, ("Loading", "True", "Loading")),
        (WAITING, {}, ("Pending", "False", "WaitingForShards")),
        (
            WAITING,
            {"pods": [Pod("a1", problem=problem("Unschedulable"))]},
            ("Pending", "False", "Unschedulable"),
        ),
        (WAITING, {"refusal": problem("PodRefused")}, ("Failed", "False", "PodRefused")),
    ],
)
def test_phase_availability_and_the_reason_for_not_being_ready(report, found, expected):
    status = status_of(report, **found)
    ready = condition(status, "Ready")
    assert (status["phase"], condition(status, "Available")["status"], ready["reason"]) == expected
    assert (ready["status"] == "True") == (status["phase"] == "Ready")


def test_a_transition_time_moves_only_with_its_condition():
    first = status_of(SERVING)
    assert status_of(SERVING, before=first, now="t2") == first
    edited = status_of(SERVING, before=first, now="t2", generation=2, behind=True)
    times = [condition(edited, kind)["lastTransitionTime"] for kind in ("Available", "Ready")]
    assert times == ["t1", "t2"]
    assert {one["observedGeneration"] for one in edited["conditions"]} == {2}


def test_free_memory_that_wavers_causes_no_write_but_an_edit_brings_new_figures():
    def short_of(amount):
        return Report("Failed", problem("ModelDoesNotFit", f"{amount} are missing on a1"))

    first = status_of(short_of("1023.9 KiB"))
    assert status_of(short_of("1.1 MiB"), before=first, now="t2") == first
    edited = status_of(short_of("1.1 MiB"), before=first, generation=2)
    assert condition(edited, "Ready")["message"] == "1.1 MiB are missing on a1"


def test_each_new_problem_is_one_event_and_progress_is_none():
    converting = status_of(WAITING, source=problem("Converting"), resolved=False)
    missing = status_of(WAITING, source=problem("ModelNotFound"), resolved=False)
    assert condition_events({}, converting) == condition_events(missing, missing) == []
    assert [(event.reason, event.warning) for event in condition_events(converting, missing)] == [
        ("ModelNotFound", True)
    ]
    assert [(event.reason, event.warning) for event in condition_events(missing, status_of(SERVING))] == [
        ("Ready", False)
    ]


CANARY = {"canary": {"percent": 10}}


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        (lambda: RolloutCluster(2).edit("b"), ("Loading", "Updating", "Progressing", 0)),
        (lambda: RolloutCluster(2).edit("b").step().step(), ("Loading", "Updating", "Progressing", 1)),
        (lambda: RolloutCluster(2).edit("b").settle(), ("Ready", "Ready", "Complete", 2)),
        (
            lambda: RolloutCluster(2).edit("b", paused=True).settle(),
            ("Pending", "RolloutPaused", "Paused", 0),
        ),
        (
            lambda: RolloutCluster(2, **CANARY).edit("b").settle(),
            ("Pending", "AwaitingPromotion", "Canary", 1),
        ),
        (
            lambda: RolloutCluster(1, **CANARY).edit("b").settle(),
            ("Pending", "CanaryNeedsReplica", "Waiting", 0),
        ),
        (lambda: RolloutCluster(2).edit("bad").step().step(), ("Failed", "CheckFailed", "RollingBack", 0)),
        (lambda: RolloutCluster(2).edit("bad").settle(), ("Failed", "CheckFailed", "RolledBack", 0)),
        (
            lambda: RolloutCluster(2).edit("bad").settle().edit("a").settle(),
            ("Ready", "Ready", "Complete", 2),
        ),
        (lambda: RolloutCluster(1).edit(replicas=2).step(), ("Loading", "Updating", "Complete", 1)),
        (lambda: RolloutCluster(2).edit(replicas=1).step(), ("Pending", "Draining", "Complete", 1)),
    ],
)
def test_ready_waits_for_the_edit_although_every_replica_serves(cluster, expected):
    status = status_of(SERVING, cluster=cluster())
    ready, rollout = condition(status, "Ready"), status["rollout"]
    assert (status["phase"], ready["reason"], rollout["phase"], rollout["updatedReplicas"]) == expected
    assert (ready["status"] == "True") == (status["phase"] == "Ready")
    assert condition(status, "Available")["status"] == "True"


def test_the_history_is_short_and_says_why():
    cluster = RolloutCluster()
    for model in [*"bcdefghij", "bad"]:
        cluster.edit(model).settle()
    history = status_of(SERVING, cluster=cluster)["history"]
    assert [past["number"] for past in history] == list(range(11, 3, -1))
    assert [(past["uri"], past["outcome"], past.get("reason")) for past in history[:2]] == [
        ("hf://org/bad", "RolledBack", "CheckFailed"),
        ("hf://org/j", "Complete", None),
    ]


def test_no_replicas_and_idling_are_both_what_the_spec_asks_for():
    def summary(status):
        states = [condition(status, kind)["status"] for kind in ("Ready", "Available")]
        return status["phase"], *states, status["replicas"], status["readyShards"]

    stopped = status_of(SERVING, cluster=RolloutCluster().edit(replicas=0).settle())
    assert summary(stopped) == ("Stopped", "True", "False", 0, "0/0")
    assert summary(status_of(SERVING, pods=[], asleep=True)) == ("Asleep", "True", "True", 1, "0/0")


def test_traffic_is_not_called_encrypted_while_the_source_answers_plain_text():
    shut, opened = status_of(SERVING), status_of(SERVING, plaintext_source=True)
    assert [condition(one, "TrafficEncrypted")["status"] for one in (shut, opened)] == ["True", "False"]
    assert [(event.reason, event.warning) for event in condition_events(shut, opened)] == [
        ("PlaintextSource", True)
    ]


@pytest.mark.parametrize("what", ["loading layers", "downloading the model"])
def test_bytes_rate_and_time_left_are_written_only_when_the_percentage_changes(what):
    def at(mib, before=None):
        progress = Progress(done=mib << 20, total=1000 << 20, bytes_per_second=mib << 10, seconds_left=mib)
        if what == "loading layers":
            with patch.object(Report, "progress", progress):
                return status_of(Report("Loading", problem("Loading"), busy=True), before=before)
        source = problem("Downloading", f"{what}: {progress.percent}%")
        return status_of(WAITING, before=before, source=source, source_progress=progress, resolved=False)

    first = at(30)
    assert first["progress"] == f"{what}: 3% (30.0 MiB of 1000.0 MiB, 30.0 KiB/s, 30 s left)"
    figures = {"doneBytes": 30 << 20, "totalBytes": 1000 << 20, "bytesPerSecond": 30 << 10, "secondsLeft": 30}
    assert first["transfer"] == figures
    assert at(39, first) == first
    assert at(300, first)["transfer"]["secondsLeft"] == 300
    assert "transfer" not in status_of(SERVING, before=first)
