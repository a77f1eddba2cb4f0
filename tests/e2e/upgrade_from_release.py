"""From the last release to this commit, by the manual's steps and under load. Run it by `make e2e-upgrade`.

The tests run in order, each from where the last one ended.
"""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from e2e.harness import models
from e2e.harness.kubectl import HTTP, apply, bearer, kubectl, manifest, until
from e2e.harness.load import Load, reference
from e2e.harness.resource import group
from e2e.harness.site import ON_TESTBED, OPERATOR_IMAGE, SHARD_IMAGE, Site
from support.requirements import missing
from support.tiny import write_with_draft

RELEASE = os.environ.get("LAYERLINE_E2E_RELEASE")
STEADY = {"rebalance": {"enabled": False}, "limits": {"maxTotalTokens": 512}}


@pytest.fixture(scope="module")
def site():
    if not (ON_TESTBED and RELEASE):
        missing("the testbed with a release's images: run `make e2e-upgrade`")
    images = {name: f"localhost/layerline-{name}:{RELEASE}" for name in ("operator", "shard")}
    site = Site()
    try:
        site.set_up(Path(os.environ["TESTBED"], "releases", RELEASE), images=images)
        yield site
    finally:
        site.tear_down()


@pytest.fixture(scope="module")
def expected(site, create, tmp_path_factory):
    """Each resource, with the answers that the release gives."""
    apply(manifest("v1", "Secret", "old-keys", stringData={"ours": "friend\nleaver"}))
    apply(manifest("v1", "Secret", "new-keys", stringData={"ours": "friend"}))
    keyed = create(
        "keyed",
        model={"uri": site.upload(models.small())},
        shards=[group("a", "700Mi", count=2)],
        security={"apiKeysSecretRef": {"name": "old-keys"}},
        **STEADY,
    )
    keyed.key = "friend"
    # Its ranks talk to each other, and its group names no resources.
    tiny, _ = write_with_draft(tmp_path_factory.mktemp("models"), hidden=256, context=1024)
    ranks = create(
        "ranks",
        model={"uri": site.upload(tiny)},
        shards=[{"name": "a", "count": 2}],
        parallelism={"tensor": 2},
        **STEADY,
    )
    for resource in (keyed, ranks):
        resource.await_ready()
        until("the Service to reach it", resource.is_healthy)
        assert {image.rpartition(":")[2] for image in images(resource)} == {RELEASE}
    return {resource: reference(resource) for resource in (keyed, ranks)}


@contextmanager
def unharmed(expected):
    with ExitStack() as stack:
        loads = {resource: stack.enter_context(Load(resource, pause=2)) for resource in expected}
        yield
        for load in loads.values():
            load.next_revisions(8)
    assert {resource: set(load.answers) for resource, load in loads.items()} == expected


def images(resource):
    return {pod["spec"]["containers"][0]["image"] for pod in resource.pods().values()}


def serving_pods(resource):
    return {*resource.pods("shard"), *resource.pods("coordinator")}


def test_the_new_operator_restarts_no_pod(site, expected):
    before = {resource: serving_pods(resource) for resource in expected}
    with unharmed(expected):
        site.apply_crds()
        site.install()
        for resource in expected:
            resource.await_reason("UpdateAvailable", "PodsUpToDate")
            assert resource.await_ready()["rollout"]["number"] == 1
    assert {resource: serving_pods(resource) for resource in expected} == before
    assert [resource.restarts() for resource in expected] == [0, 0]


def test_the_releases_pods_recover_with_a_new_source(expected):
    with unharmed(expected):
        for resource in expected:
            lost = {*resource.pods("source"), resource.stages()[-1]}
            kubectl("delete", "pod", *lost, "--grace-period=1")
            resource.await_ready(
                lambda status, lost=lost: lost.isdisjoint(s["pod"] for s in status["shards"])
            )
            assert resource.condition("TrafficEncrypted")["status"] == "False"


def test_the_releases_coordinator_takes_new_keys_though_rollouts_are_paused(expected):
    keyed, _ = expected
    with unharmed(expected):
        keyed.apply(security={"apiKeysSecretRef": {"name": "new-keys"}}, rollout={"paused": True})
        until("the edit to be observed", lambda: keyed.status, pause=0.05)
        assert HTTP.get(f"{keyed.url}/v1/models", headers=bearer("leaver")).status_code == 401
        keyed.await_ready()


def test_updating_replaces_every_pod(expected):
    with unharmed(expected):
        for resource in expected:
            resource.apply(rollout={"autoUpdate": True})
        for resource in expected:
            resource.await_ready(
                lambda _, r=resource: images(r) == {OPERATOR_IMAGE, SHARD_IMAGE}, seconds=400
            )
            assert resource.condition("PodsUpToDate")["status"] == "True"
            until(
                "TLS everywhere", lambda r=resource: r.condition("TrafficEncrypted").get("status") == "True"
            )
    for resource in expected:
        assert [past["outcome"] for past in resource.status["history"]] == ["Complete", "Complete"]
