"""Edits of the model under load, on two shards with no GPU for a third. They share those and run in order.

No request may fail, and each answer must be that which the revision it names gives at rest.
"""

from contextlib import contextmanager

import numpy as np
import pytest

from e2e.harness import models
from e2e.harness.kubectl import NAMESPACE, kubectl, until
from e2e.harness.load import GPU, Load, only_gpus, reference
from e2e.harness.resource import group
from support.tiny import write_tiny_model, write_with_draft

# With this context for the 360M, the 135M fits beside it only while its own context is short.
MEMORY, LONG, SHORT = "700Mi", 8192, 512


def limits(context):
    return {"maxTotalTokens": context, "maxStepTokens": 64}


@pytest.fixture(scope="module")
def served(site, create, tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("models") / "before-upgrades.gguf", seed=6)
    site.start_server("other", "gated_files.py", "/models")
    with only_gpus(site, 2):
        resource = create(
            "up",
            model={"uri": site.upload(path)},
            shards=[group("a", MEMORY, count=2, limits={GPU: 1})],
            limits=limits(SHORT),
            rebalance={"enabled": False},
        )
        resource.await_ready()
        yield resource
        resource.delete()


@pytest.fixture(scope="module")
def known(served):
    """The answers at rest of each revision that has served."""
    return reference(served)


@pytest.fixture
def tiny(site, tmp_path):
    def publish(name, **options):
        return site.upload(write_tiny_model(tmp_path / f"{name}.gguf", **options), claim="other")

    return publish


@contextmanager
def under_load(served, known):
    with Load(served) as load:
        yield load
        revision = served.status["revision"]
        until("an answer from it", lambda: revision in load.next_revisions(1))
    if revision not in {revision for _, revision, _ in known}:
        known |= reference(served)
    assert set(load.answers) <= known


@contextmanager
def stalled(site, served, uri):
    """Within it, a rollout to that file waits in the middle of its load."""
    name = uri.rpartition("/")[2]
    gate = name.replace(".gguf", ".stall")
    site.on_claim(f"touch {gate}", claim="other")
    try:
        served.apply(model={"uri": f"http://other.{NAMESPACE}.svc:8000/{name}"})
        until("the load to begin", lambda: served.status.get("rollout", {}).get("step") == "Loading")
        yield
    finally:
        site.on_claim(f"rm {gate}", claim="other")


def upgrade(served, uri, **fields):
    """Returns the strategies that the status showed."""
    before, strategies = served.status["revision"], set()

    def done():
        status = served.status
        strategies.add(status.get("rollout", {}).get("strategy"))
        return served.condition("Ready", status).get("status") == "True" and status

    served.apply(model={"uri": uri}, **fields)
    status = until("the upgrade", done, pause=0.05)
    assert before != status["revision"] == status["targetRevision"] == status["history"][0]["revision"]
    assert status["history"][0]["outcome"] == "Complete"
    return strategies - {None}


def serving_pods(served):
    return served.pods("shard").keys(), served.pods("coordinator").keys(), served.restarts()


@pytest.mark.long
def test_135m_to_360m_side_by_side(site, served, known):
    upgrade(served, site.upload(models.small()))
    known |= reference(served)
    uri, pods = site.upload(models.medium()), serving_pods(served)
    with under_load(served, known) as load:
        assert upgrade(served, uri, limits=limits(LONG)) == {"SideBySide"}
    assert len({revision for _, revision, _ in load.answers}) == 2
    assert serving_pods(served) == pods
    assert "Paris" in served.ask()


@pytest.mark.long
def test_360m_back_to_135m_with_memory_for_only_one(site, served, known):
    pods = serving_pods(served)
    with under_load(served, known):
        assert upgrade(served, site.upload(models.small())) == {"Swap"}
    assert serving_pods(served) == pods


def test_another_claim_tokenizer_template_and_a_draft_restart_no_shard(site, served, known, tmp_path):
    pods, (model, draft) = serving_pods(served), write_with_draft(tmp_path)
    with under_load(served, known):
        served.apply(
            model={
                "uri": site.upload(model, "first.gguf", claim="other"),
                "draft": {"uri": site.upload(draft, claim="other")},
            },
            limits=limits(SHORT),
            runtime={"speculation": {"lookup": False}},
        )
        kubectl("wait", "ic/up", "--for=condition=Ready", "--timeout=180s")
        assert served.cluster_view()["model"]["name"] == "first"
    assert serving_pods(served) == pods
    with served.client() as client:
        reply = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "hi"}],
            max_tokens=100,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
    assert reply.usage.prompt_tokens == len("user: hi\nassistant:")
    account = served.cluster_view()
    *_, last = (shard for shard in account["shards"] if shard["layers"])
    assert any(held["draft"] for held in last["state"]["holdings"])
    assert account["counters"]["accepted_tokens"] > 0
    del served.spec["runtime"]


def not_finite(_, tensors):
    tensors["blk.1.ffn_norm.weight"][0] = np.nan


def test_each_kind_of_bad_model_leaves_the_old_one(site, served, known, tiny):
    site.on_claim("head -c 40000 first.gguf >cut.gguf", claim="other")
    edits = {
        "ModelNotFound": {"model": {"uri": "pvc://other/absent.gguf"}},
        "InvalidModel": {"model": {"uri": "pvc://other/cut.gguf"}},
        "UnsupportedModel": {"model": {"uri": tiny("alien", architecture="mamba")}},
        "CheckFailed": {"model": {"uri": tiny("broken", edit=not_finite)}},
        "ModelDoesNotFit": {"model": {"uri": tiny("huge", context=1 << 23)}, "limits": limits(1 << 23)},
    }
    revision, pods = served.status["revision"], serving_pods(served)
    with under_load(served, known):
        for reason, edit in edits.items():
            served.apply(**edit).await_reason(reason)
            until(f"an Event for {reason}", lambda reason=reason: reason in dict(served.events()))
            assert_left_on(served, revision)
    assert serving_pods(served) == pods
    served.spec["limits"] = limits(SHORT)


@pytest.mark.long
def test_a_missed_deadline_is_rolled_back_and_not_tried_again(site, served, known, tiny):
    revision = served.status["revision"]
    served.spec["rollout"] = {"progressDeadlineSeconds": 12}
    with under_load(served, known) as load:
        with stalled(site, served, tiny("slow", seed=2)):
            served.await_reason("ProgressDeadlineExceeded")
            until("the rollback", lambda: served.status["rollout"]["phase"] == "RolledBack")
        epoch = served.cluster_view()["epoch"]
        load.next_revisions(40)
        assert (served.cluster_view()["epoch"], served.status["history"][0]["outcome"]) == (
            epoch,
            "RolledBack",
        )
        assert_left_on(served, revision)
    del served.spec["rollout"]


def test_a_further_edit_wins(site, served, known, tiny):
    uri = tiny("winner", seed=4)
    with under_load(served, known), stalled(site, served, tiny("loser", seed=3)):
        status = served.apply(model={"uri": uri}).await_ready()
    assert status["model"] == "winner"
    assert [entry["outcome"] for entry in status["history"][:2]] == ["Complete", "Superseded"]


@pytest.mark.long
def test_a_shard_death_and_an_operator_restart_in_mid_rollout(site, served, known, tiny):
    with under_load(served, known) as load:
        with stalled(site, served, tiny("survivor", seed=5)):
            leader = site.leader()
            kubectl("delete", "pod", leader, "--wait=false")
            served.signal(served.stages()[0], "SIGKILL")
            until("a recovery", lambda: served.cluster_view()["counters"]["recoveries"])
            until("another leader", lambda: site.leader() not in (leader, ""))
            load.next_revisions(8)
        assert served.await_ready()["model"] == "survivor"
    assert served.restarts() == 1


def assert_left_on(served, revision):
    status = served.status
    conditions = [served.condition(kind, status)["status"] for kind in ("Available", "Ready")]
    assert (status["revision"], conditions) == (revision, ["True", "False"])
