"""From `kubectl apply` to real tokens. The tests share one resource and run in order."""

import json
import time
from contextlib import ExitStack, suppress

import pytest
import yaml

from e2e.harness import models
from e2e.harness.kubectl import NAMESPACE, apply, get, kubectl, manifest, until
from e2e.harness.prometheus import monitoring_objects, scraping
from e2e.harness.resource import HTTP, group, split
from e2e.harness.site import ON_TESTBED, ROOT

CONTEXT = 8192


@pytest.fixture(scope="module")
def smol(site, create):
    resource = create(
        "smol",
        model={"uri": site.upload(models.medium())},
        shards=[group("big", "768Mi"), group("small", "600Mi")],
        cache={"tokens": CONTEXT},
    )
    kubectl("wait", "ic/smol", "--for=condition=Ready", "--timeout=240s")
    return resource


def test_unequal_pods_on_two_nodes_get_an_uneven_split(smol):
    status = smol.status
    big, small = status["shards"]
    assert (big["group"], small["group"]) == ("big", "small")
    assert big["node"] != small["node"]
    assert (big["layers"]["start"], big["layers"]["end"], small["layers"]["end"]) == (
        0,
        small["layers"]["start"],
        32,
    )
    assert split(status)[0] > split(status)[1]
    assert (big["totalMemory"], small["totalMemory"]) == ("768.0 MiB", "600.0 MiB")
    assert all(shard["health"] == "Healthy" and shard["device"].startswith("cpu") for shard in (big, small))
    assert (status["context"], status["cacheTokens"]) == (CONTEXT, CONTEXT)
    assert status["revision"].startswith("sha256:")
    assert smol.condition("Available")["status"] == "True"
    assert smol.condition("SurvivesNodeLoss")["status"] == "False"
    assert {"Planned", "Ready"} <= {reason for reason, _ in smol.events()}


def test_kubectl_shows_and_explains_it(smol):
    header, row = (line.split() for line in kubectl("get", "inferenceclusters", "smol").splitlines())
    assert header == ["NAME", "MODEL", "PHASE", "SHARDS", "LAYERS", "ENDPOINT", "AGE"]
    endpoint = f"http://smol.{NAMESPACE}.svc:8080"
    assert row[:-1] == ["smol", models.medium().stem, "Ready", "2/2", smol.status["layers"], endpoint]
    assert "stand by" in kubectl("explain", "ic.spec.shards.spares")


def test_the_openai_client_is_answered_through_the_service(smol):
    whole = smol.ask()
    assert "Paris" in whole
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with smol.client() as client:
        chunks = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=16, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_nothing_is_written_at_rest(smol):
    def versions():
        objects = get("ic/smol", "configmap/smol-plan", "configmap/smol-plan-0", "service/smol", "pdb/smol")[
            "items"
        ]
        return [body["metadata"]["resourceVersion"] for body in objects], smol.events()

    before = versions()
    smol.ask("Tell me about bees.")
    time.sleep(6)  # three passes
    assert versions() == before
    assert get("ic/smol")["metadata"].keys().isdisjoint({"finalizers"})


@pytest.mark.skipif(not ON_TESTBED, reason="Prometheus runs here, and elsewhere cannot reach the pods")
def test_prometheus_has_data_for_every_query_of_the_dashboard_and_the_examples(smol, tmp_path):
    def unanswered():
        smol.ask()
        found = {text: [series["value"][1] for series in query(text)] for text in queries}
        return [text for text, values in found.items() if not values or "NaN" in values]

    dashboard, *monitors, rules = sorted(monitoring_objects(), key=lambda body: body["kind"])
    assert rules["spec"]["groups"] and dashboard["metadata"]["labels"].keys() > {
        "grafana_dashboard",
        "release",
    }
    text = dashboard["data"]["layerline.json"].replace("$__rate_interval", "1m")
    panels = json.loads(text.replace("$namespace", NAMESPACE).replace("$inferencecluster", "smol"))["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    hpa, keda, pool = (
        yaml.safe_load((ROOT / f"examples/integrations/{name}.yaml").read_text())
        for name in ("hpa", "keda", "inference-pool")
    )
    apply(hpa, "--dry-run=server")
    queries += [
        hpa["spec"]["metrics"][0]["pods"]["metric"]["name"],
        keda["spec"]["triggers"][0]["metadata"]["query"],
    ]
    (coordinator,) = smol.pods("coordinator").values()
    assert pool["spec"]["selector"]["matchLabels"].items() <= coordinator["metadata"]["labels"].items()

    with scraping(tmp_path, monitors) as query:
        with suppress(TimeoutError):  # the next line says which
            until("data", lambda: not unanswered(), seconds=90, pause=1)
        assert unanswered() == []
        (ready,) = query('layerline_condition{inferencecluster="smol", condition="Ready"}')
        assert (ready["metric"]["namespace"], ready["value"][1]) == (NAMESPACE, "1")


@pytest.mark.long
def test_no_pod_is_oom_killed_with_the_kv_pool_full(smol):
    with smol.client() as client, ExitStack() as open_streams:
        streams = [
            open_streams.enter_context(
                client.chat.completions.create(
                    model="any",
                    messages=[{"role": "user", "content": f"{index}" + " sea" * 204}],
                    max_tokens=1000,
                    stream=True,
                    extra_body={"ignore_eos": True},
                )
            )
            for index in range(32)
        ]

        def overflowed():
            """A request is preempted only when no page is left."""
            view = smol.cluster_view()
            assert view["counters"]["recoveries"] == 0
            return view["free_cache_tokens"] == 0 or view["counters"]["recomputed_tokens"]

        until("the pool to fill", overflowed, seconds=400, pause=0.2)
        # Pages are taken when a step is planned, and written when it has run.
        for _, _chunk in zip(range(40), streams[0], strict=False):
            pass
    until("the pool to empty", lambda: smol.cluster_view()["free_cache_tokens"] == CONTEXT)
    assert smol.restarts() == 0


def test_pods_too_small_for_the_model_are_refused_before_one_is_touched(smol):
    pods, shards = smol.pods().keys(), smol.spec["shards"]
    for too_small in ([group("big", "400Mi"), group("small", "400Mi")], shards[:1]):
        assert "It would fit with" in smol.apply(shards=too_small).await_reason("ModelDoesNotFit")
        assert smol.condition("Available")["status"] == "True"
        assert "Paris" in smol.ask()
    assert smol.pods().keys() == pods
    assert "Retiring" not in {reason for reason, _ in smol.events()}
    smol.apply(shards=shards).await_ready()


@pytest.mark.long
def test_a_changed_spec_with_weights_that_no_pod_could_hold(smol):
    before = smol.ask()
    smol.apply(shards=[group("tiny", "500Mi", count=3)], cache={"tokens": 2048})
    status = smol.await_ready(lambda status: len(status["shards"]) == 3)
    assert len(split(status)) == 3
    assert status["context"] == 2048
    for shard in smol.cluster_view()["shards"]:
        memory = shard["state"]["memory"]
        assert memory["limit"] - memory["process"] < models.medium().stat().st_size
    assert smol.ask() == before
    assert smol.restarts() == 0
    until("the retired pods to go", lambda: len(smol.pods("shard")) == 3)


def test_limits_change_with_no_restart_and_secrets_bring_keys(smol):
    def post(path, **options):
        return HTTP.post(smol.url + path, timeout=120, **options)

    pods, key = smol.pods().keys(), {"Authorization": "Bearer sesame"}
    smol.apply(limits={"maxInputTokens": 50})
    until("the limit", lambda: HTTP.get(f"{smol.url}/info").json()["max_input_tokens"] == 50)
    shaped = {"inputs": "Well?", "parameters": {"grammar": {"type": "regex", "value": "yes|no"}}}
    assert post("/generate", json=shaped).json()["generated_text"] in ("yes", "no")
    assert smol.pods().keys() == pods and post("/v1/state/export", headers=key).status_code == 404

    (old,) = smol.pods("coordinator")
    apply(manifest("v1", "Secret", "states", stringData={"the-key": "sesame\n"}))
    apply(manifest("v1", "Secret", "clients", stringData={"ours": "friend"}))
    state_key = {"name": "states", "key": "the-key"}
    smol.apply(security={"stateKeySecretRef": state_key, "apiKeysSecretRef": {"name": "clients"}})
    smol.await_ready(lambda _: old not in smol.pods())
    saved = post("/v1/state/export", json={"prompt": [504] * 21}, headers=key).raise_for_status()
    post("/v1/state/import", content=saved.content, headers=key).raise_for_status()
    body = {"prompt": [504] * 22, "max_tokens": 1}
    assert [post("/v1/completions", json=body, headers=h).status_code for h in ({}, key)] == [401, 401]
    usage = post("/v1/completions", json=body, headers={"Authorization": "Bearer friend"}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 21


def test_deleting_it_removes_everything_with_the_operator_down(site, smol):
    def children():
        return get("pods,services,configmaps,pdb", "-l", "layerline.dev/cluster=smol")["items"]

    assert {child["kind"] for child in children()} == {"Pod", "Service", "ConfigMap", "PodDisruptionBudget"}
    with site.operator_down():
        smol.delete()
        until("the children to go", lambda: not children(), seconds=90)
