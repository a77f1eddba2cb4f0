"""Which specs the administrator's restrictions refuse."""

import pytest

from layerline.errors import LayerlineError
from layerline.spec.cluster import parse_spec
from layerline_operator.manifests.restrictions import Restrictions


def spec_with(**sections):
    return parse_spec({"model": {"uri": "pvc://models/m.gguf"}, "shards": [{"name": "a"}]} | sections)


def refusal(restrictions, **sections):
    try:
        restrictions.check(spec_with(**sections))
    except LayerlineError as error:
        assert error.reason == "NotAllowed"
        return str(error)
    return ""


def in_each_place(restrictions, template):
    placed = {"podTemplate": template}
    places = [
        {"coordinator": placed},
        {"shards": [{"name": "a"}, {"name": "b"} | placed]},
        {"model": {"uri": "pvc://models/m.gguf", "source": placed}},
    ]
    (verdict,) = {refusal(restrictions, **place).partition("podTemplate ")[2] for place in places}
    return verdict


def container(kind="containers", **fields):
    return {"spec": {kind: [{"name": "shard", **fields}]}}


@pytest.mark.parametrize(
    ("model", "refused"),
    [
        ({"uri": "pvc://models/m.gguf"}, None),
        ({"uri": "https://Files.Example.com:8443/m.gguf"}, None),
        ({"uri": "https://files.example.com.other.org/m.gguf"}, "files.example.com.other.org"),
        ({"uri": "hf://a/b"}, "huggingface.co"),
        ({"uri": "hf://a/b", "endpoint": "http://hub.example.com", "draft": {"uri": "hf://a/c"}}, None),
        ({"uri": "hf://a/b", "endpoint": "http://other.org/x.example.com"}, "other.org"),
        ({"uri": "s3://ours/m.gguf"}, None),
        ({"uri": "s3://theirs/m.gguf"}, "theirs.s3.amazonaws.com"),
        ({"uri": "oci://other.org:5000/a/b"}, "other.org"),
        (
            {"uri": "s3://b/m", "endpoint": "http://s3.example.com", "draft": {"uri": "hf://a/c"}},
            "huggingface.co",
        ),
        ({"uri": "pvc://models/m.gguf", "tokenizer": {"uri": "https://other.org/t.json"}}, "other.org"),
    ],
)
def test_every_uri_of_a_model_must_be_on_an_allowed_host(model, refused):
    message = refusal(Restrictions(source_hosts=["*.example.com", "ours.s3.amazonaws.com"]), model=model)
    assert f"the host {refused}," in message if refused else not message
    assert not refusal(Restrictions(), model=model)
    assert bool(refusal(Restrictions(source_hosts=[]), model=model)) == (
        model != {"uri": "pvc://models/m.gguf"}
    )


@pytest.mark.parametrize(
    "template",
    [
        container(image="other.org/x"),
        container("initContainers", image="other.org/x"),
        {"spec": {"volumes": [{"name": "v", "image": {"reference": "other.org/x"}}]}},
    ],
)
def test_a_pod_template_may_name_only_allowed_images(template):
    assert "image other.org/x" in in_each_place(Restrictions(images=["ours.org/*"]), template)
    assert not in_each_place(Restrictions(images=["other.org/*"]), template)


@pytest.mark.parametrize(
    ("template", "refused"),
    [
        ({"metadata": {"labels": {"a.b/c": "d"}}}, None),
        (container(env=[{"name": "A", "value": "b"}]), None),
        (container(envFrom=[{"secretRef": {"name": "s"}}]), "spec.containers.envFrom.secretRef.name"),
        (container(args=[]), "spec.containers.args"),
        ({"spec": {"securityContext": None}}, "spec.securityContext"),
        ({"spec": {"volumes": [{"name": "tls"}]}}, "spec.volumes.name"),
        ({"spec": {"serviceAccountName": "x"}}, "spec.serviceAccountName"),
    ],
)
def test_a_pod_template_may_set_only_allowed_fields(template, refused):
    message = in_each_place(
        Restrictions(pod_template_fields=["metadata.labels", "spec.containers.env"]), template
    )
    assert f"sets {refused}," in message if refused else not message


@pytest.mark.parametrize(
    "template",
    [
        {"spec": {"hostPID": True}},
        container(ports=[{"name": "http", "containerPort": 8080, "hostPort": 80}]),
        {"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/var/lib/kubelet"}}]}},
        {"spec": {"volumes": [{"name": "v", "nfs": {"server": "s", "path": "/"}}]}},
        container(securityContext={"privileged": True}),
        container("initContainers", securityContext={"capabilities": {"add": ["IPC_LOCK", "SYS_ADMIN"]}}),
    ],
)
def test_the_node_is_out_of_reach_by_default(template):
    assert "hostAccess" in in_each_place(Restrictions(), template)
    assert not in_each_place(Restrictions(host_access=True), template)


def test_a_cache_on_the_node_needs_host_access_but_a_claim_does_not():
    assert "hostAccess" in refusal(Restrictions(), cache={"storage": {"type": "HostPath", "path": "/mnt"}})
    template = container(securityContext={"privileged": False, "capabilities": {"add": ["IPC_LOCK"]}})
    template["spec"] |= {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}
    assert not in_each_place(Restrictions(), template)
