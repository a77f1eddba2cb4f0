"""Which edits and releases replace pods, and when a replica with new pods is given up."""

from dataclasses import replace

import pytest

from layerline.control.report import Report, UpgradeProgress
from layerline.errors import Problem
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import UpgradePolicy
from layerline.spec.cluster import parse_spec
from layerline_operator.children.image_prepull import ImagePrePuller
from layerline_operator.children.source_pods import SourcePods
from layerline_operator.kube.pods import Pod, read_pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.shard_pod import shard_body
from layerline_operator.policy.idle_timeout import IdleTimer
from layerline_operator.policy.lost_pods import LostPodDetector
from layerline_operator.policy.observations import ReplicaObservation
from layerline_operator.policy.replica_goal import ReplicaGoal
from layerline_operator.policy.rollout_analysis import RolloutAnalysis
from layerline_operator.state import replica_template
from support.fake_kube import CLUSTER, FakeKube
from support.planning import LOCATION
from support.rollouts import Fleet

FIRST, SECOND = OperatorConfig("operator:1", "shard:1"), OperatorConfig("operator:2", "shard:2")
NO_IMAGE = Problem(reason="ImagePullFailed", message="cannot pull")
NO_ROOM = Problem(reason="Unschedulable", message="0/2 nodes are available: 2 Insufficient nvidia.com/gpu.")


def spec_with(**fields):
    return parse_spec({"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a"}, {"name": "b"}]} | fields)


def draft(images, *earlier, **fields):
    return replica_template.build_replica_template(CLUSTER, spec_with(**fields), images, earlier)


def images_of(drafted):
    coordinator = drafted.coordinator(CLUSTER, 0, drafted.spec.security)
    return [pod.image for pod in (coordinator, *drafted.shards(CLUSTER, 0).values())]


def test_thread_limits_start_no_rollout_and_leave_the_revision_alone():
    plain = draft(FIRST)
    limited = draft(FIRST, plain, runtime={"prefillThreads": 6, "decodeThreads": 2})
    assert limited == plain
    assert limited.served(LOCATION).revision == LOCATION.content


def test_thread_limits_stay_in_the_revision_until_the_pods_of_the_first_release_are_replaced():
    runtime, today = {"prefillThreads": 6, "decodeThreads": 2}, draft(FIRST)
    bodies = {group: body | {"metadata": {}} for group, body in today.bodies.items()}
    old = replica_template.ReplicaTemplate(
        model=today.model, choices=today.choices | {"runtime": runtime}, bodies=bodies
    )
    assert draft(SECOND, old, runtime=runtime) == old
    assert old.served(LOCATION).revision == f"{LOCATION.content}+7278e05e"  # as release 0.1.0 computes it
    assert draft(SECOND, old, runtime={"decodeThreads": 3}).served(LOCATION).options.decode_threads == 3
    assert draft(SECOND, runtime=runtime).served(LOCATION).revision == LOCATION.content


def test_a_release_with_other_images_and_other_pods_changes_nothing_unasked(monkeypatch):
    running, body = draft(FIRST), shard_body
    monkeypatch.setattr(
        replica_template, "shard_body", lambda *arguments: body(*arguments) | {"new": "field"}
    )
    assert draft(SECOND, running) == running
    assert draft(SECOND, running, model={"uri": "hf://org/other"}).bodies == running.bodies
    assert draft(FIRST).id != running.id


def test_only_the_pods_that_an_edit_replaces_get_the_new_release_and_undoing_it_brings_the_old_back():
    running = draft(FIRST)
    edited = draft(SECOND, running, shards=[{"name": "a"}, {"name": "b", "nodeSelector": {"disk": "ssd"}}])
    assert images_of(edited) == ["operator:1", "shard:1", "shard:2"]
    assert draft(SECOND, edited, running) == running


def test_what_needs_no_rollout():
    fields = {"replicas": 3, "rollout": {"paused": True}, "service": {"idleTimeoutSeconds": 5}}
    spelt_out = {"shards": [{"name": "a", "count": 1}, {"name": "b"}], "limits": {"maxStepTokens": 256}}
    token = {"model": {"uri": "hf://org/repo", "tokenSecretRef": {"name": "hub", "key": "token"}}}
    assert draft(FIRST, **fields, **spelt_out, **token).id == draft(FIRST).id
    assert draft(FIRST, cache={"keyType": "q8_0"}).id != draft(FIRST).id
    shortcuts = {"cache": {"prefixes": False}, "runtime": {"speculation": {"maxGuesses": 0}}}
    assert draft(FIRST, **shortcuts) == draft(FIRST)
    api = {"limits": {"maxBatchSize": 2, "maxInputTokens": 9}, "runtime": {"structuredOutput": False}}
    assert draft(FIRST, **api) == draft(FIRST)
    keyed = draft(FIRST, security={"stateKeySecretRef": {"name": "a", "key": "b"}})
    assert keyed == draft(FIRST)
    assert draft(FIRST, parallelism={"objective": "latency"}).intent != draft(FIRST).intent


async def test_a_source_is_replaced_for_an_edit_but_for_a_release_only_if_asked():
    kube = FakeKube()

    async def image_after(images, update=False, **model):
        sources = SourcePods(CLUSTER, kube.children, images, LostPodDetector())
        await sources.observe(await kube.children.pods())
        await sources.ensure_pods(
            {"key": spec_with(model={"uri": "hf://org/repo"} | model).model}, {}, update=update
        )
        (pod,) = await kube.children.pods()
        return pod.image

    assert await image_after(FIRST) == await image_after(SECOND) == "operator:1"
    assert await image_after(SECOND, update=True) == "operator:2"
    assert await image_after(FIRST, source={"nodeSelector": {"disk": "ssd"}}) == "operator:1"


async def test_a_new_image_is_pulled_once_on_each_node_by_a_pod_that_needs_no_gpu():
    kube, group = FakeKube(), {"name": "a", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    pullers, wanted = (
        ImagePrePuller(CLUSTER, kube.children, SECOND),
        draft(SECOND, shards=[group]).shards(CLUSTER, 0),
    )
    shards = [Pod(f"a{i}", group="a", image="shard:1", node=f"n{i % 2}", started=True) for i in range(3)]

    async def pulled(**fields):
        return await pullers.pull(
            shards, wanted, [replace(read_pod(p), **fields) for p in kube.objects.values()]
        )

    assert not await pulled()
    assert not await pulled(problem=NO_IMAGE)
    pods = sorted(map(read_pod, kube.objects.values()), key=lambda pod: pod.node)
    assert [(pod.node, pod.image) for pod in pods] == [("n0", "shard:2"), ("n1", "shard:2")]
    assert "gpu" not in str(kube.objects)
    assert await pulled(ended=True)
    assert await pulled()
    assert kube.objects == {}


async def test_a_pod_that_is_still_starting_is_deleted_without_its_grace_period():
    kube = FakeKube()
    for pod in (Pod("serving", started=True), Pod("starting")):
        await kube.children.retire(pod)
    assert kube.graces == {"serving": None, "starting": 1}


def verdicts(times, pods, report, *, served=True, alone=True, due=True):
    trial, found = RolloutAnalysis(proven={"old"}, served=served), ReplicaObservation(0, (), pods, report)
    failures = [trial.failure(found, spec_with(), due=due, alone=alone, now=now) for now in times]
    return [failure and failure.reason for failure in failures]


LOADING = Report("Loading", serving=True)
OVERDUE = "ProgressDeadlineExceeded"


def test_a_new_pod_that_cannot_run_fails_the_rollout_soon_and_an_old_one_does_not():
    assert verdicts([0, 5, 20], [Pod("a1", problem=NO_IMAGE)], LOADING) == [None, None, "ImagePullFailed"]
    assert verdicts([0, 20], [Pod("a1", version="old", problem=NO_IMAGE)], LOADING) == [None, None]


@pytest.mark.parametrize(
    ("report", "options", "expected"),
    [
        (LOADING, {}, [None, None, OVERDUE]),
        (LOADING, {"due": False}, [None, None, None]),
        (Report("Recovering"), {}, [None, OVERDUE, OVERDUE]),
        (Report("Recovering"), {"alone": False}, [None, None, OVERDUE]),
        (Report("Recovering"), {"served": False}, [None, None, OVERDUE]),
    ],
    ids=["serving", "paused", "requests are held", "others take them", "it was down before"],
)
def test_how_long_a_pod_may_wait_for_room(report, options, expected):
    assert verdicts([0, 150, 600], [Pod("a1", problem=NO_ROOM)], report, **options) == expected


def test_an_upgrade_is_left_to_its_coordinator_only_while_that_lives():
    def reasons(restarts, coordinator):
        trial, report = (
            RolloutAnalysis(proven=[""], served=True),
            replace(LOADING, upgrading=UpgradeProgress(None, True, "Loading")),
        )
        pods = [[Pod("c1", role="coordinator", restarts=count)] for count in restarts]
        found = [ReplicaObservation(0, (), listed, report, coordinator=coordinator) for listed in pods]
        failures = [
            trial.failure(one, spec_with(), due=True, alone=True, now=400 * i) for i, one in enumerate(found)
        ]
        return [failure and failure.reason for failure in failures]

    assert reasons([5, 5, 6], "c1") == [None, None, None]
    assert reasons([5, 6, 7], "c1") == [None, None, "CrashLoop"]
    assert reasons([5, 5, 5], None) == [None, None, OVERDUE]


def test_the_new_models_check_and_deadline_do_not_bar_the_way_back():
    fleet = Fleet(2, check={"expect": "Paris"}, progressDeadlineSeconds=5).edit("b").step()
    back, forth = (
        ReplicaGoal(fleet.spec, fleet.stored, slot, None, False, (), {}).upgrade_policy
        for slot in fleet.stored.replicas.values()
    )
    assert (forth.check.expect, forth.progress_deadline_seconds) == ("Paris", 5)
    assert back == UpgradePolicy()


def test_a_pod_that_comes_and_goes_is_no_progress():
    trial = RolloutAnalysis(proven=(), served=True)

    def failure(now, started):
        found = ReplicaObservation(0, (), [Pod("a1", started=started)], LOADING)
        return trial.failure(found, spec_with(), due=True, alone=True, now=now)

    assert [failure(now, now % 400 > 0) for now in range(0, 800, 200)] == [None] * 4
    assert failure(800, False).reason == OVERDUE


def coordinator(**fields):
    blank = dict.fromkeys(("directive", "plan", "changing_to", "problem"))
    return CoordinatorState(phase="Serving", epoch=1, **blank, **fields)


def test_sleep_comes_after_the_timeout_and_ends_with_a_request_or_an_edit():
    fleet, idleness, idle = Fleet(2), IdleTimer(), coordinator(idle_seconds=1000)

    def asleep(now, other=idle, timeout=60):
        sleeps = idleness.asleep(fleet.stored, timeout, [idle, other], settled=True, now=now)
        fleet.stored = fleet.stored.model_copy(update={"asleep": sleeps})
        return sleeps

    assert [asleep(0), asleep(59), asleep(60, coordinator(idle_seconds=59)), asleep(61)] == [0, 0, 0, 1]
    assert asleep(62, coordinator()), "a coordinator that has just been replaced"
    assert [asleep(63, coordinator(requests=1)), asleep(200), asleep(201, timeout=None)] == [0, 1, 0]
    assert asleep(202)
    fleet.edit("b")
    assert not asleep(203)
    fleet.settle()
    assert [asleep(204), asleep(263)] == [False, True]
