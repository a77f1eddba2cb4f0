"""The operator's keys on a real coordinator process that was started with none, or with others."""

import base64
from contextlib import contextmanager

import httpx
import pytest

from layerline.protocol.proto.layerline_pb2 import HttpRequest
from layerline.rpc.clients import CoordinatorClient
from layerline.spec.cluster import parse_security, parse_spec
from layerline_operator.children import key_enforcement
from layerline_operator.children.key_enforcement import KeyEnforcer
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER, FakeKube
from support.processes import eventually, free_port, started

KEYED = parse_security({"security": {"apiKeysSecretRef": {"name": "clients"}}})
OPEN = parse_security({})


class Replica:
    """One coordinator pod in an API server that only stores, and the process that stands behind it."""

    def __init__(self, folder):
        self.kube, self.folder = FakeKube(), folder
        self.port, self.control_port = free_port(), free_port()

    async def list_pod(self, security, started=True, **placement):
        spec = parse_spec(
            {"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a"}], "coordinator": placement}
        )
        pod = (
            build_replica_template(CLUSTER, spec, OperatorConfig("operator:1", "shard:1"))
            .coordinator(CLUSTER, 0, security)
            .pod("a")
        )
        container = {"name": "coordinator", "started": started, "state": {"running": {}}}
        await self.kube.apply(pod | {"status": {"podIP": "127.0.0.1", "containerStatuses": [container]}})
        return pod

    async def set_secret(self, **entries):
        data = {name: base64.b64encode(text.encode()).decode() for name, text in entries.items()}
        await self.kube.apply({"kind": "Secret", "metadata": {"name": "clients"}, "data": data})

    def enforcer(self):
        return KeyEnforcer(self.kube, CLUSTER, self.kube.children)

    @contextmanager
    def running(self):
        ports = ["--port", self.port, "--control-port", self.control_port]
        with started("coordinator", *ports, "--state-file", self.folder / "directive.json") as process:
            eventually(lambda: "listening" in process.log())
            yield

    def answer(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        reply = httpx.get(f"http://127.0.0.1:{self.port}/v1/models", headers=headers, trust_env=False)
        return reply.json()["error"]["code"]


@pytest.fixture
def replica(tmp_path, monkeypatch):
    replica = Replica(tmp_path)
    monkeypatch.setattr(key_enforcement, "CONTROL_PORT", replica.control_port)
    return replica


async def test_keys_count_at_once_and_outlast_a_restart(replica):
    await replica.list_pod(OPEN)
    enforcer = replica.enforcer()
    with replica.running():
        assert replica.answer(None) == "Unavailable"  # it is let in, and there is no model
        assert await enforcer.enforce(KEYED) is None
        assert replica.answer(None) == "NoKey"
        await replica.set_secret(**{"ci": "# ours\none\n", "ci.bak": "revoked"})
        assert await enforcer.enforce(KEYED) is None
        assert [replica.answer(key) for key in (None, "# ours", "revoked")] == ["Unauthorized"] * 3

        async with CoordinatorClient(f"127.0.0.1:{replica.control_port}") as client:
            passed_on = client.stub.Answer(HttpRequest(path="/v1/completions", body=b"{}"))
            assert [reply.status async for reply in passed_on if reply.status] == [401]
    with replica.running():
        assert [replica.answer(key) for key in (None, "one")] == ["Unauthorized", "Unavailable"]
        assert await replica.enforcer().enforce(OPEN) is None
        assert replica.answer(None) == "Unavailable"


async def test_a_pod_that_cannot_be_told_is_reported_unless_it_has_the_keys(replica):
    await replica.list_pod(OPEN)
    assert "smol-coordinator-a" in (await replica.enforcer().enforce(KEYED)).message
    await replica.list_pod(KEYED)
    replica.kube.children.invalidate_pods()
    assert await replica.enforcer().enforce(KEYED) is None


async def test_a_pod_that_has_yet_to_start_with_other_keys_is_deleted(replica):
    await replica.list_pod(OPEN, started=False)
    assert await replica.enforcer().enforce(KEYED) is None
    assert not replica.kube.objects


async def test_a_pod_template_cannot_drop_the_keys(replica):
    containers = [{"name": "coordinator", "args": ["coordinator", "--host=0.0.0.0"]}]
    pod = await replica.list_pod(KEYED, podTemplate={"spec": {"containers": containers}})
    assert pod["spec"]["containers"][0]["args"][-1] == "--api-keys=/api-keys"
