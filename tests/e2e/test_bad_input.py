"""Each mistake gets one clear message and no crash loop, and mending it is enough.

The tests share one resource, which goes from one mistake to the next, and run in order.
"""

import json
import subprocess

import pytest
import yaml

from e2e.harness import models
from e2e.harness.kubectl import NAMESPACE, CommandFailed, apply, kubectl, manifest, until
from e2e.harness.resource import group, inference_cluster, split
from e2e.harness.site import HUB, HUB_TOKEN, ROOT
from layerline.quantity import parse_bytes
from support.models import original
from support.tiny import write_tiny_model

VALID = {"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a"}]}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("ok", {"model": {"uri": "/models/a.gguf"}}, "must be one of hf://ORG/REPO"),
        ("ok", {"model": {"uri": "pvc://claim/../a.gguf"}}, "must not contain '..'"),
        ("ok", {"model": {"uri": "pvc://claim/a.gguf", "endpoint": HUB}}, "endpoint applies only to"),
        ("ok", {"shards": [{"name": "a"}, {"name": "a"}]}, "Duplicate value"),
        (
            "ok",
            {"shards": [{"name": "a", "layers": {"start": 4, "end": 4}}]},
            "end must be greater than start",
        ),
        ("ok", {"shards": [{"name": "a", "count": 40, "spares": 8}, {"name": "b"}]}, "at most 48 pods"),
        ("ok", {"shards": [group("a", "4GB")]}, "limits.memory"),
        (
            "ok",
            {"cache": {"tokens": 512}, "limits": {"maxTotalTokens": 1024}},
            "cache.tokens must be at least",
        ),
        ("ok", {"rollout": {"maxUnavailable": 0}}, "only if maxSurge is at least 1"),
        ("ok", {"limits": {"maxInputTokens": 64, "maxTotalTokens": 64}}, "less than maxTotalTokens"),
        ("ok", {"limits": {"maxBatchSize": 9, "maxConcurrentRequests": 8}}, "at most maxConcurrentRequests"),
        ("ok", {"cache": {"tokens": 32}, "limits": {"maxBatchTokens": 64}}, "at least limits.maxBatchTokens"),
        ("ok", {"service": {"corsOrigins": ["example.com"]}}, "corsOrigins"),
        ("ok", {"shard": []}, "unknown field"),
        ("7b", {}, "start with a letter"),
    ],
)
def test_the_api_server_refuses(site, name, fields, message):
    with pytest.raises(CommandFailed, match=message):
        apply(inference_cluster(name, VALID | fields), "--dry-run=server")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_api_server_takes_the_examples(site, path):
    for body in yaml.safe_load_all(path.read_text()):
        assert "dry run" in apply(body, "--dry-run=server")


@pytest.fixture(scope="module")
def bad(create):
    return create("bad", model={"uri": "pvc://absent/model.gguf"}, shards=[group("a", "4000Gi")])


def test_a_missing_claim(bad):
    assert 'persistentvolumeclaim "absent" not found' in bad.await_reason("Unschedulable", "SourceReady")


def test_a_file_that_is_missing_or_no_gguf(site, bad):
    bad.apply(model={"uri": "pvc://models/$(HOME).gguf"})
    assert "/$(HOME).gguf: No such file" in bad.await_reason("ModelNotFound")
    site.on_claim("echo '<html>Not Found, but in enough words to pass for a header</html>' >page.gguf")
    bad.apply(model={"uri": "pvc://models/page.gguf"})
    assert "GGUF" in bad.await_reason("InvalidModel")
    assert bad.status["phase"] == "Failed"


def test_a_pod_that_cannot_be_scheduled(site, bad):
    site.upload(models.small())
    site.on_claim(f"cp {models.small().name} overwritten.gguf")
    bad.apply(model={"uri": "pvc://models/overwritten.gguf"})
    assert "Insufficient memory" in bad.await_reason("Unschedulable")


def test_pods_that_the_api_server_or_the_kubelet_will_not_have(bad):
    bad.apply(shards=[group("a", "700Mi", podTemplate={"spec": {"hostNetwork": True}})])
    assert "restrictions.hostAccess" in bad.await_reason("NotAllowed")
    bad.apply(shards=[group("a", "700Mi", podTemplate={"spec": {"securityContext": {"runAsUser": 0}}})])
    assert "violates PodSecurity" in bad.await_reason("PodRefused")
    bad.apply(shards=[group("a", "700Mi", podTemplate={"spec": {"priorityClas": "high"}})])
    assert 'unknown field "spec.priorityClas"' in bad.await_reason("PodRefused")

    container = {"name": "shard", "image": "localhost/absent:1", "imagePullPolicy": "Never"}
    bad.apply(shards=[group("a", "700Mi", podTemplate={"spec": {"containers": [container]}})])
    assert "localhost/absent:1" in bad.await_reason("ImagePullFailed")


def test_a_quota(bad):
    apply(manifest("v1", "ResourceQuota", "none", spec={"hard": {"pods": 1}}))
    try:
        bad.apply(shards=[group("a", "700Mi")])
        until(
            "the quota's refusal", lambda: "exceeded quota: none" in bad.condition("Ready").get("message", "")
        )
    finally:
        kubectl("delete", "resourcequota", "none")


def test_a_model_that_cannot_be_served_takes_no_gpu(site, bad, gpu, tmp_path):
    def rename(writer, _):
        del writer.kv_data[0]["general.architecture"]
        writer.add_string("general.architecture", "next-months")

    site.upload(write_tiny_model(tmp_path / "unknown.gguf", layers=1, edit=rename))
    bad.apply(model={"uri": "pvc://models/unknown.gguf"}, shards=[group("card", "700Mi", limits={gpu: 1})])
    assert "next-months" in bad.await_reason("UnsupportedModel")
    assert not [name for name in bad.pods("shard") if "-card-" in name]
    bad.apply(model={"uri": "pvc://models/overwritten.gguf"})
    until("a pod with a GPU", lambda: any("-card-" in name for name in bad.pods("shard")))


def pinned(gpu, second_starts_at):
    return [
        group("a", "700Mi", layers={"start": 0, "end": 10}),
        group("b", "700Mi", layers={"start": second_starts_at, "end": 30}, limits={gpu: 1}),
    ]


def test_pinned_layers_with_a_gap_or_an_overlap_are_refused_by_name(bad, gpu):
    gap = bad.apply(shards=pinned(gpu, 12)).await_reason("InvalidLayers")
    first, second = sorted(bad.pods("shard"))
    assert f"layers 10-11, next to {first} and {second}" in gap
    overlap = bad.apply(shards=pinned(gpu, 9)).await_reason("InvalidLayers")
    assert f"{first} and {second} overlap on layer 9" in overlap


def test_a_model_that_does_not_fit(bad, gpu):
    message = bad.apply(shards=pinned(gpu, 10), cache={"tokens": 100_000}).await_reason("ModelDoesNotFit")
    assert all(words in message for words in ("it needs", "available", "It would fit with"))
    assert bad.condition("Available")["status"] == "False"


def test_mended_it_serves_the_pinned_layers_and_says_that_it_found_no_gpu(bad):
    status = bad.apply(cache={"tokens": 2048}).await_ready()
    assert split(status) == [10, 20]
    assert "of group b asked for a GPU, found none" in bad.await_reason("NoGPUFound", "GPUsFound")
    assert "Paris" in bad.ask()
    assert bad.restarts() == 0


def test_a_source_overwritten_in_place_is_refused(site, bad):
    revision, answer = bad.status["revision"], bad.ask()
    site.on_claim("printf changed | dd of=overwritten.gguf bs=1 seek=100000000 conv=notrunc")
    assert "was overwritten" in bad.await_reason("ModelChanged", "SourceReady")

    (source,) = bad.pods("source")
    kubectl("delete", "pod", source)
    bad.await_reason("ModelChanged", "SourceReady")
    (replacement,) = bad.pods("source").values()
    assert f"--pinned={revision}" in replacement["spec"]["containers"][0]["args"]
    assert (bad.status["revision"], bad.ask()) == (revision, answer)


HUB_MODEL = {"uri": "hf://team/smol:Q4_0", "endpoint": HUB, "tokenSecretRef": {"name": "hub", "key": "token"}}


def test_the_old_model_serves_on_while_an_edit_is_bad(bad):
    def check(edit, reason):
        message = bad.apply(**edit).await_reason(reason)
        assert bad.condition("Available")["status"] == "True"
        assert bad.status["model"] == "overwritten"
        assert "Paris" in bad.ask()
        return message

    assert "needs a token" in check({"model": {"uri": HUB_MODEL["uri"], "endpoint": HUB}}, "ModelNotFound")
    assert 'secret "hub" not found' in check({"model": HUB_MODEL}, "CannotStart")


def test_a_private_hub_model_is_converted_with_progress_and_takes_over(site, bad):
    for file in original("135M").iterdir():
        if file.is_file():
            site.upload(file, f"hub/team/smol/{file.name}")
    shards = bad.pods("shard").keys()
    columns = "-o=jsonpath={.status.progress}{'\\n'}"
    command = ["kubectl", "-n", NAMESPACE, "get", "ic/bad", "--watch", columns]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            apply(manifest("v1", "Secret", "hub", stringData={"token": HUB_TOKEN}))
            status = bad.await_ready()
        finally:
            watch.terminate()
        assert "converting the model: " in watch.stdout.read()
    assert status["model"] == "smol"
    assert status["revision"].startswith("c0ffee") and "/Q4_0" in status["revision"]
    assert "Paris" in bad.ask()
    assert bad.pods("shard").keys() == shards
    until("the old model's source to go", lambda: len(bad.pods("source")) == 1)
    assert HUB_TOKEN not in json.dumps([bad.pods(), kubectl("get", "configmap/bad-plan", "-o=json")])
    assert bad.restarts() == 0


def test_an_edit_that_does_not_fit_leaves_the_old_plan_serving(bad):
    bad.apply(cache={"tokens": 100_000}).await_reason("ModelDoesNotFit")
    assert (bad.condition("Available")["status"], bad.status["cacheTokens"]) == ("True", 2048)
    assert "Paris" in bad.ask()


def memory_of(resource, shard):
    """What is planned for a shard, and what its pod requests and may use as it was admitted."""
    pod = resource.pods("shard")[shard["pod"]]
    resources = pod["spec"]["containers"][0]["resources"]
    amounts = (resources.get(kind, {}).get("memory", 0) for kind in ("requests", "limits"))
    assert pod["status"]["qosClass"] != "BestEffort"
    return parse_bytes(shard["plannedMemory"]), *map(parse_bytes, amounts)


def test_shards_with_no_limit_plan_within_a_request_even_if_they_set_none(bad):
    shards = [{"name": "asks", "resources": {"requests": {"memory": "400Mi"}}}, {"name": "bare"}]
    status = bad.apply(shards=shards, cache={}).await_ready(lambda status: len(status["shards"]) == 2)
    memory = {shard["group"]: memory_of(bad, shard) for shard in status["shards"]}
    assert memory["asks"][0] <= memory["asks"][1] == 400 << 20
    assert memory["bare"][0] <= memory["bare"][1] < 1 << 30
    assert bad.condition("MemoryReserved")["status"] == "True"
    assert "Paris" in bad.ask()


def test_a_request_that_the_operator_chooses_keeps_to_a_limit_range(bad):
    defaults = {"type": "Container", "default": {"memory": "600Mi"}, "defaultRequest": {"memory": "64Mi"}}
    apply(manifest("v1", "LimitRange", "defaults", spec={"limits": [defaults]}))
    try:
        status = bad.apply(shards=[{"name": "alone"}]).await_ready(lambda status: len(status["shards"]) == 1)
    finally:
        kubectl("delete", "limitrange", "defaults")
    planned, request, limit = memory_of(bad, status["shards"][0])
    assert planned <= request == limit == 600 << 20
