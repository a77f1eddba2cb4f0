"""Pods may be listed from the API server's cache, but never as they were before a known change."""

import asyncio

import pytest

from layerline_operator.kube.client import ApiDown, ApiRefusal
from layerline_operator.manifests.pod_template import pod_template
from support.fake_kube import CLUSTER, FakeKube

TEMPLATE = pod_template(CLUSTER, "shard", "all", {"spec": {"containers": [{"name": "shard"}]}})


class LaggingKube(FakeKube):
    """An API server whose cache is always as far behind as the request allows."""

    def __init__(self):
        super().__init__()
        self.history, self.num_consistent_lists = [[]], 0
        self.answer, self.cache_is_stuck = lambda: asyncio.sleep(0), False

    async def create(self, body):
        body["metadata"]["resourceVersion"] = str(len(self.history))
        self.history.append([*self.history[-1], body])
        await self.answer()
        return body

    async def delete(self, kind, namespace, name, grace_seconds=None):
        self.history.append([body for body in self.history[-1] if body["metadata"]["name"] != name])

    async def select(self, kind, namespace, labels, not_older_than=None):
        if not_older_than and self.cache_is_stuck:
            raise ApiRefusal(504, "Too large resource version")
        self.num_consistent_lists += not not_older_than
        return self.history[int(not_older_than or -1)]


@pytest.fixture
async def kube():
    kube = LaggingKube()
    await kube.children.create(TEMPLATE)
    return kube


async def test_new_pods_and_events_are_seen_without_a_consistent_list(kube):
    await kube.children.create(TEMPLATE)
    first, second = await kube.children.pods()
    await kube.delete("Pod", "team", first.name)
    kube.children.freshness.note_version("3")
    kube.children.invalidate_pods()
    assert await kube.children.pods() == [second]
    assert kube.num_consistent_lists == 0


async def test_a_pod_whose_creation_was_not_answered_is_seen(kube):
    async def fail():
        raise ApiDown

    kube.answer = fail
    with pytest.raises(ApiDown):
        await kube.children.create(TEMPLATE)
    assert len(await kube.children.pods()) == 2


async def test_a_pod_deleted_while_another_is_created_stays_gone(kube):
    [old] = await kube.children.pods()
    kube.answer = lambda: kube.children.retire(old)
    await kube.children.create(TEMPLATE)
    [new] = await kube.children.pods()
    assert new != old


async def test_a_cache_that_is_stuck_is_passed_over(kube):
    kube.cache_is_stuck = True
    assert len(await kube.children.pods()) == 1
