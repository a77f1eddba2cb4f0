import pytest

from layerline.errors import LayerlineError
from layerline.spec.cluster import parse_spec
from layerline.spec.security import NetworkPolicy
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.coordinator_pod import coordinator_body
from layerline_operator.manifests.network_policy import network_policy
from layerline_operator.manifests.restrictions import Restrictions
from support.fake_kube import CLUSTER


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
def test_source_hosts(model, refused):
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
def test_images(template):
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
def test_pod_template_fields(template, refused):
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


def test_so_is_a_cache_on_the_node_but_not_what_stays_in_the_namespace():
    assert "hostAccess" in refusal(Restrictions(), cache={"storage": {"type": "HostPath", "path": "/mnt"}})
    template = container(securityContext={"privileged": False, "capabilities": {"add": ["IPC_LOCK"]}})
    template["spec"] |= {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}
    assert not in_each_place(Restrictions(), template)


def test_the_network_policy_opens_only_the_api_to_strangers():
    def rules(**wanted):
        return network_policy(CLUSTER, NetworkPolicy(**wanted), "system")["spec"]["ingress"]

    known, strangers = rules()
    assert strangers == {"ports": [{"protocol": "TCP", "port": 8080}]}
    assert rules(admit_all_clients=False) == [known]
    own, operator = known["from"]
    assert own == {"podSelector": {"matchLabels": {"layerline.dev/cluster": "smol"}}}
    assert operator["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "system"}}


def test_traces_and_json_logs_reach_the_coordinator_as_variables():
    def variables(images, **sections):
        (only,) = coordinator_body(CLUSTER, spec_with(**sections), images)["spec"]["containers"]
        return {entry["name"]: entry["value"] for entry in only["env"]}

    tracing = {"otlpEndpoint": "http://collector:4318/$(HOME)", "traceSamplePercent": 5}
    with_both = variables(OperatorConfig("o", "s", log_format="json"), observability=tracing)
    assert dict(with_both.items() - variables(OperatorConfig("o", "s")).items()) == {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318/$$(HOME)",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.05",
        "LAYERLINE_LOG_FORMAT": "json",
    }
