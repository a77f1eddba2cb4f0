"""Certificates and the NetworkPolicy. API keys are in test_serving.py, restrictions in test_operator.py."""

import base64
import json
import time

import pytest

from e2e.harness import models
from e2e.harness.kubectl import NAMESPACE, get, kubectl, until
from e2e.harness.resource import group
from e2e.harness.site import ON_TESTBED
from e2e.harness.streams import TOPICS, Streams, undisturbed
from support.tls import assert_admits_only, assert_serves_only, outcome

reaches_pods = pytest.mark.skipif(not ON_TESTBED, reason="only on the testbed can the tests dial a pod")
PORTS = {"shard": 7000, "coordinator": 7001}


@pytest.fixture(scope="module")
def safe(site, create):
    resource = create(
        "safe", model={"uri": site.upload(models.small())}, shards=[group("a", "500Mi", count=2)]
    )
    resource.await_ready()
    return resource


def files(cluster, role):
    data = get("secret", f"{cluster}-{role}-tls")["data"]
    return {name: base64.b64decode(text).decode() for name, text in data.items()}


def address_of(resource, role):
    return f"{next(iter(resource.pods(role).values()))['status']['podIP']}:{PORTS[role]}"


def source_urls(resource):
    """Of its status, and of the model's bytes."""
    (text,) = get("configmap", f"{resource.name}-plan")["data"].values()
    (pin,) = json.loads(text)["pins"].values()
    url = pin["location"]["url"]
    return url.partition("/models/")[0] + "/status", url


@reaches_pods
def test_strangers_and_shards_are_refused(safe, create):
    other = create(
        "stranger", model={"uri": "pvc://models/none.gguf"}, shards=[group("a", "1Gi")], replicas=0
    )
    until("its certificates", lambda: other.status)
    for role in PORTS:
        address = address_of(safe, role)
        assert_admits_only(address, role, files("safe", "coordinator"), files("stranger", "coordinator"))
        assert outcome(address, role, files("safe", "shard")) == "PERMISSION_DENIED"
        assert outcome(address, role, files("safe", "source")) == "PERMISSION_DENIED"
    for url in source_urls(safe):
        assert_serves_only(url, files("safe", "shard"), files("stranger", "shard"))
    safe.await_reason("MutualTLS", "TrafficEncrypted")


def test_pods_have_no_token_and_only_their_own_certificates(safe):
    for pod in safe.pods().values():
        volumes, role = pod["spec"]["volumes"], pod["metadata"]["labels"]["layerline.dev/role"]
        assert not any("projected" in volume for volume in volumes)
        secrets = [volume["secret"]["secretName"] for volume in volumes if "secret" in volume]
        assert secrets == [f"safe-{role}-tls"]


def test_a_rotation_under_load_loses_nothing(safe):
    old, pods, expected, before = (
        files("safe", "coordinator"),
        set(safe.pods()),
        undisturbed(safe),
        safe.cluster_view(),
    )

    def rotated():
        # An edit of a pod has its kubelet look at the Secret now, and not within a minute or so.
        kubectl("annotate", "--overwrite", "pods", *pods, f"example.com/look={time.time()}")
        return "RotatedCertificates" in dict(safe.events())

    with Streams(safe, expected) as streams:
        safe.apply(security={"rotation": 1})
        until("the rotation to end", rotated, pause=2)
        streams.await_tokens()
    after = safe.cluster_view()
    assert after["epoch"] > before["epoch"]
    assert after["counters"]["recoveries"] == after["counters"]["recomputed_tokens"] == 0
    assert set(safe.pods()) == pods and not safe.restarts()
    for role in PORTS if ON_TESTBED else ():
        assert_admits_only(address_of(safe, role), role, files("safe", "coordinator"), old)
    for url in source_urls(safe) if ON_TESTBED else ():
        assert_serves_only(url, files("safe", "shard"), old)


def test_no_prompt_is_logged(safe):
    logs = kubectl("logs", "-l", "layerline.dev/cluster=safe", "--tail=-1")
    assert "listening on" in logs and "story" not in logs and TOPICS[1] not in logs


def test_the_policy_selects_its_pods_and_the_operators_and_can_be_turned_off(site, safe):
    def selected(selector):
        labels = ",".join(f"{key}={value}" for key, value in selector["matchLabels"].items())
        return {pod["metadata"]["name"] for pod in site.read("pods", labelSelector=labels)["items"]}

    policy = get("networkpolicy", "safe-pods")["spec"]
    own, operator = policy["ingress"][0]["from"]
    assert selected(policy["podSelector"]) == selected(own["podSelector"]) == set(safe.pods())
    assert selected(operator["podSelector"]) == {pod["metadata"]["name"] for pod in site.operators()}
    assert list(operator["namespaceSelector"]["matchLabels"].values()) == [NAMESPACE]
    safe.apply(security={"rotation": 1, "networkPolicy": {"enabled": False}})
    until("it to go", lambda: "safe-pods" not in kubectl("get", "networkpolicies"))
