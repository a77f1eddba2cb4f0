"""What the client sends for each verb and how it reports failures, against a stand-in HTTP server."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import ApiClient, Configuration

from layerline_operator.kube import client
from layerline_operator.kube.client import ApiDown, ApiRefusal, KubeClient

PODS = "/api/v1/namespaces/ns/pods"
MANAGED = {"fieldManager": "layerline-operator"}


def body_of(kind):
    return {"kind": kind, "metadata": {"namespace": "ns", "name": "a"}}


@pytest.fixture
async def api():
    """Records each request, and gives the reply that `api.status` and `api.text` name."""
    api = SimpleNamespace(requests=[], status=200, text='{"items": []}', may_reply=asyncio.Event())
    api.may_reply.set()

    async def handle(request):
        body = await request.json() if request.can_read_body else None
        api.requests.append((request.method, request.path, dict(request.query), body))
        api.content_type = request.content_type
        await api.may_reply.wait()
        return web.Response(status=api.status, text=api.text, content_type="application/json")

    async with RawTestServer(handle) as server:
        settings = Configuration(host=f"http://{server.host}:{server.port}")
        settings.proxy, settings.client_session_kwargs = None, {"trust_env": False}
        api.kube = KubeClient(ApiClient(settings))
        yield api
        api.may_reply.set()
        await api.kube.close()


async def test_each_verb_is_one_request_and_nothing_is_discovered(api):
    pod, lease, resource = map(body_of, ("Pod", "Lease", "InferenceCluster"))
    await api.kube.get("Pod", "ns", "a")
    await api.kube.select("Pod", "ns", {"k": "v", "l": "w"})
    await api.kube.select("Pod", "ns", {"k": "v"}, "7")
    await api.kube.create(pod)
    await api.kube.dry_run(pod)
    await api.kube.replace(lease)
    await api.kube.delete("Pod", "ns", "a")
    await api.kube.delete("Pod", "ns", "a", 1)
    await api.kube.apply(resource, "status")
    cached = {"resourceVersion": "7", "resourceVersionMatch": "NotOlderThan"}
    status = "/apis/layerline.dev/v1alpha1/namespaces/ns/inferenceclusters/a/status"
    assert api.requests == [
        ("GET", f"{PODS}/a", {}, None),
        ("GET", PODS, {"labelSelector": "k=v,l=w"}, None),
        ("GET", PODS, {"labelSelector": "k=v"} | cached, None),
        ("POST", PODS, MANAGED | {"fieldValidation": "Strict"}, pod),
        ("POST", PODS, MANAGED | {"dryRun": "All"}, pod),
        ("PUT", "/apis/coordination.k8s.io/v1/namespaces/ns/leases/a", MANAGED, lease),
        ("DELETE", f"{PODS}/a", {}, None),
        ("DELETE", f"{PODS}/a", {"gracePeriodSeconds": "1"}, None),
        ("PATCH", status, MANAGED | {"force": "true"}, resource),
    ]
    assert api.content_type == "application/apply-patch+yaml"


async def test_an_absent_object_is_no_error_unless_it_is_written_to(api):
    api.status, api.text = 404, '{"message": "no such pod"}'
    assert await api.kube.get("Pod", "ns", "a") is None
    await api.kube.delete("Pod", "ns", "a")
    with pytest.raises(ApiRefusal, match=r"^no such pod$") as caught:
        await api.kube.replace(body_of("Pod"))
    assert caught.value.status == 404


@pytest.mark.parametrize(
    ("status", "text", "error"),
    [
        (403, "{}", ApiRefusal),
        (500, "{}", ApiRefusal),
        (429, "{}", ApiDown),
        (503, "{}", ApiDown),
        (404, "<html>", ApiDown),
        (502, "", ApiDown),
        (200, '{"cut', ApiDown),
    ],
)
async def test_only_the_api_servers_own_verdict_is_a_refusal(api, status, text, error):
    api.status, api.text = status, text
    with pytest.raises(error):
        await api.kube.get("Pod", "ns", "a")


async def test_a_silent_server_is_down(api, monkeypatch):
    monkeypatch.setattr(client, "_REQUEST_SECONDS", 0.05)
    api.may_reply.clear()
    with pytest.raises(ApiDown, match="TimeoutError"):
        await api.kube.get("Pod", "ns", "a")


async def test_calls_beyond_the_limit_wait_their_turn(api):
    api.may_reply.clear()
    calls = asyncio.gather(*(api.kube.get("Pod", "ns", "a") for _ in range(40)))
    while len(api.requests) < 32:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    assert len(api.requests) == 32
    api.may_reply.set()
    assert len(await calls) == 40
