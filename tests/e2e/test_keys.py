"""Keys on two replicas through rollouts that do not finish. The tests share them and run in order."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from e2e.harness.kubectl import HTTP, apply, bearer, manifest, until
from e2e.harness.resource import group
from support.tiny import write_tiny_model

BODY = {"prompt": "abc", "max_tokens": 1}
SITE = "https://app.example"
KEYED = {"apiKeysSecretRef": {"name": "first-keys"}}


@pytest.fixture(scope="module")
def uris(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [site.upload(write_tiny_model(folder / f"keys-{seed}.gguf", seed=seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def pair(create, uris):
    apply(manifest("v1", "Secret", "first-keys", stringData={"ours": "# the team\nfriend\nleaver"}))
    apply(manifest("v1", "Secret", "second-keys", stringData={"ours": "friend"}))
    return create("keyed", model={"uri": uris[0]}, shards=[group("a", "600Mi")], replicas=2)


@pytest.fixture
def keyless(pair, uris):
    pair.apply(model={"uri": uris[0]}, shards=[group("a", "600Mi")], rollout={}, security={}).await_ready()
    until("the Service to reach it", pair.is_healthy)
    assert status_for(pair, None) == 200
    return pair


def status_for(resource, key, http=HTTP):
    return http.post(
        f"{resource.url}/v1/completions", json=BODY, headers=bearer(key), timeout=120
    ).status_code


@contextmanager
def shut_out(resource, key, **edit):
    """Makes the edit while `key` and a good key are tried without a break, over new and kept connections."""
    observed, stopping, statuses = threading.Event(), threading.Event(), Counter()

    def call(own, kept):
        with httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=kept)) as http:
            while not stopping.wait(0.02):
                statuses[own, observed.is_set(), status_for(resource, own, http)] += 1

    def await_refusals():
        start = statuses[key, True, 401]
        until("more refusals", lambda: statuses[key, True, 401] > start + 40 or statuses[key, True, 200])

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call, own, kept) for own in (key, "friend") for kept in (0, 1)]
        try:
            resource.apply(**edit)
            until("the edit to be observed", lambda: resource.status, pause=0.01)
            observed.set()
            await_refusals()
            yield
            await_refusals()
        finally:
            stopping.set()
    for caller in callers:
        caller.result()
    assert {status for own, after, status in statuses if own == key and after} == {401}
    assert {status for own, _, status in statuses if own == "friend"} == {200}


def await_rollout(resource, phase):
    until(f"the rollout to be {phase}", lambda: resource.status.get("rollout", {}).get("phase") == phase)


def await_mounted(resource, secret):
    def mounted(pod):
        return secret in [volume.get("secret", {}).get("secretName") for volume in pod["spec"]["volumes"]]

    until(f"all to mount {secret}", lambda: all(map(mounted, resource.pods("coordinator").values())))
    assert resource.condition("KeysInForce")["status"] == "True"


def test_a_rollout_that_is_stuck_on_a_mistyped_model(keyless, uris):
    service = {"type": "NodePort", "corsOrigins": [SITE]}
    with shut_out(
        keyless, None, model={"uri": uris[0].replace("keys", "kyes")}, security=KEYED, service=service
    ):
        keyless.await_reason("ModelNotFound")
        await_mounted(keyless, "first-keys")
    assert (
        HTTP.get(f"{keyless.url}/health", headers={"Origin": SITE}).headers["access-control-allow-origin"]
        == SITE
    )


@pytest.mark.long
def test_a_paused_rollout(keyless, uris):
    with shut_out(keyless, None, model={"uri": uris[1]}, rollout={"paused": True}, security=KEYED):
        await_rollout(keyless, "Paused")
        await_mounted(keyless, "first-keys")


@pytest.mark.long
def test_a_rollout_that_is_rolled_back(keyless, uris):
    check = {"check": {"expect": "a sound answer"}}
    with shut_out(keyless, None, model={"uri": uris[1]}, rollout=check, security=KEYED):
        await_rollout(keyless, "RolledBack")
        await_mounted(keyless, "first-keys")
    assert "security" not in keyless.status["rollout"]["undoPatch"]


def test_another_secret_in_an_edit_that_is_not_allowed(pair):
    assert status_for(pair, "leaver") == 200
    shards = [group("a", "600Mi", podTemplate={"spec": {"hostNetwork": True}})]
    with shut_out(pair, "leaver", shards=shards, security={"apiKeysSecretRef": {"name": "second-keys"}}):
        pair.await_reason("NotAllowed")


def test_a_missing_secret_lets_nobody_in_and_the_status_says_so(pair):
    pair.apply(shards=[group("a", "600Mi")], security={"apiKeysSecretRef": {"name": "no-keys"}})
    pair.await_reason("NoKey", "KeysInForce")
    assert [status_for(pair, key) for key in (None, "friend")] == [503, 503]
    assert pair.condition("Ready")["status"] == "False"
