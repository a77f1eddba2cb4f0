"""Edits of the keys while a coordinator or the API server answers badly."""

import base64

import pytest

from layerline.errors import UNREACHABLE, LayerlineError
from layerline.key_files import KeyOverrides, digest_of
from layerline.spec.cluster import KIND
from layerline_operator.children import key_enforcement
from layerline_operator.kube.client import ApiRefusal
from support.sized_world import NAME, SizedWorld, group
from support.world import operated, until

KEYED = {"apiKeysSecretRef": {"name": "clients"}}
CLIENTS = KeyOverrides(digests={"api": frozenset([digest_of(b"friend")])})


class KeyedWorld(SizedWorld):
    """A world with no room for a second coordinator, so the first stays and keeps what it was last told."""

    def __init__(self):
        super().__init__()
        self.told, self.reply, self.secret_status = KeyOverrides(), None, None
        self.objects["Secret", "clients"] = {"data": {"ours": base64.b64encode(b"friend").decode()}}

    async def create(self, body):
        if "-coordinator-" in body["metadata"]["name"] and self.pods("coordinator"):
            raise ApiRefusal(403, "exceeded quota")
        return await super().create(body)

    async def get(self, kind, namespace, name):
        if name == "clients" and self.secret_status:
            raise ApiRefusal(self.secret_status, "no")
        return await super().get(kind, namespace, name)

    async def set_security(self, security):
        """Returns whether the edit has been observed after a few reconciles."""
        body = self.objects[KIND, NAME]
        generation = body["metadata"]["generation"] + 1
        self.objects[KIND, NAME] = body | {
            "spec": body["spec"] | {"security": security},
            "metadata": body["metadata"] | {"generation": generation},
        }
        self.manager.wake(NAME)
        await until(lambda: self.condition("Ready")["observedGeneration"] == generation)
        return self.status["observedGeneration"] == generation

    async def override_keys(self, overrides):
        if not (self.reply and self.reply.reason == "PeerFailed"):
            self.told = overrides
        if self.reply:
            raise self.reply

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass


@pytest.fixture
async def world(monkeypatch):
    world = KeyedWorld()
    monkeypatch.setattr(key_enforcement, "CoordinatorClient", lambda _: world)
    async with operated(world, monkeypatch):
        yield world


async def test_an_override_whose_reply_was_lost_is_taken_back_with_its_edit(world):
    await world.start(shards=[group("a", 2000)], security=KEYED)
    world.reply = LayerlineError(UNREACHABLE, "too late")
    assert not await world.set_security({})
    assert world.told == KeyOverrides(digests={"api": None})
    assert not await world.set_security(KEYED)
    world.reply = None
    assert await world.set_security(KEYED)
    assert world.told == KeyOverrides()


async def test_a_coordinator_that_takes_no_overrides_has_none_to_take_back(world):
    world.reply = LayerlineError("PeerFailed", "no such method")
    await world.start(shards=[group("a", 2000)])
    assert not await world.set_security(KEYED)
    assert await world.set_security({})


async def test_a_fault_of_the_api_server_neither_drops_the_keys_nor_passes_for_their_being_in_force(world):
    await world.start(shards=[group("a", 2000)])
    world.secret_status = 500
    assert (await world.set_security(KEYED), world.told) == (False, KeyOverrides())
    world.secret_status = None
    assert (await world.set_security(KEYED), world.told) == (True, CLIENTS)
    world.secret_status = 500
    assert (await world.set_security(KEYED), world.told) == (False, CLIENTS)


async def test_a_secret_that_the_operator_may_not_read_lets_nobody_in(world):
    await world.start(shards=[group("a", 2000)])
    world.secret_status = 403
    assert await world.set_security(KEYED)
    assert world.told == KeyOverrides(digests={"api": frozenset()})


@pytest.mark.parametrize("source", [{"csi": {"driver": "vault"}}, {"secret": {"secretName": "own"}}])
async def test_keys_that_a_pod_template_mounts_are_not_taken_off(world, source):
    container = {
        "name": "coordinator",
        "args": ["coordinator", "--api-keys=/api-keys"],
        "volumeMounts": [{"name": "api-keys", "mountPath": "/api-keys"}],
    }
    template = {"spec": {"containers": [container], "volumes": [{"name": "api-keys", **source}]}}
    await world.start(shards=[group("a", 2000)], coordinator={"podTemplate": template})
    assert world.told == KeyOverrides()
