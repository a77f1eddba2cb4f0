"""What the pods of each role contain, and what a user's pod template can change in them."""

import pytest

from layerline.errors import LayerlineError
from layerline.spec.cluster import parse_spec
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import read_pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.source_pod import source_template
from layerline_operator.state.replica_template import build_replica_template

CLUSTER = ClusterRef("team", "smol", "uid-1")
CONFIG = OperatorConfig("operator:1", "shard:1", "Never", ("registry",))


def spec_with(model=None, **group):
    return parse_spec({"model": model or {"uri": "hf://org/repo"}, "shards": [{"name": "a", **group}]})


def shard(config=CONFIG, **group):
    return build_replica_template(CLUSTER, spec_with(**group), config).shards(CLUSTER, 2)["a"]


def source(pinned=None, **model):
    return source_template(CLUSTER, spec_with(model).model, pinned, CONFIG)


def container(template):
    return template.pod("x")["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("template", "name", "image"),
    [
        (shard(), "smol-a-x", "shard:1"),
        (
            build_replica_template(CLUSTER, spec_with(), CONFIG).coordinator(
                CLUSTER, 2, spec_with().security
            ),
            "smol-coordinator-x",
            "operator:1",
        ),
        (source(uri="pvc://claim/a.gguf"), "smol-source-x", "operator:1"),
    ],
    ids=["shard", "coordinator", "source"],
)
def test_every_pod_is_owned_and_has_no_token(template, name, image):
    pod = template.pod("x")
    assert CLUSTER.owns(pod)
    seen = read_pod(pod)
    assert (seen.name, seen.role, seen.group, seen.version) == (
        name,
        template.role,
        template.group,
        template.version,
    )
    assert (seen.replica, seen.image) == (template.replica, image)
    assert pod["spec"]["automountServiceAccountToken"] is pod["spec"]["enableServiceLinks"] is False
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert (container(template)["image"], container(template)["imagePullPolicy"]) == (image, "Never")
    assert container(template)["securityContext"]["readOnlyRootFilesystem"]


def test_placement_reaches_the_pod():
    limits, toleration = {"nvidia.com/gpu": 1}, {"key": "gpu", "operator": "Exists", "tolerationSeconds": 0}
    template = shard(resources={"limits": limits}, nodeSelector={"disk": "ssd"}, tolerations=[toleration])
    pod = template.pod("x")["spec"]
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"disk": "ssd"}, [toleration])
    assert container(template)["resources"]["limits"] == limits
    assert "--gpu" in container(template)["args"]
    assert "--gpu" not in container(shard())["args"]


def test_only_pods_with_a_gpu_get_its_image_its_runtime_and_shared_memory():
    config = OperatorConfig("operator:1", "shard:1", gpu_shard="shard:cuda", gpu_runtime_class="nvidia")

    def facts(**group):
        template = shard(config, **group)
        mounts = [mount["mountPath"] for mount in container(template)["volumeMounts"]]
        return template.image, template.body["spec"].get("runtimeClassName"), "/dev/shm" in mounts

    resources, own = {"limits": {"nvidia.com/gpu": 1}}, {"spec": {"runtimeClassName": "own"}}
    assert facts() == ("shard:1", None, False)
    assert facts(resources=resources) == ("shard:cuda", "nvidia", True)
    assert facts(resources=resources, podTemplate=own) == ("shard:cuda", "own", True)


@pytest.mark.parametrize(
    ("resource", "rocm", "expected"),
    [
        ("amd.com/gpu", "shard:rocm", ("shard:rocm", None)),
        ("amd.com/gpu", None, ("shard:cuda", "nvidia")),
        ("nvidia.com/gpu", "shard:rocm", ("shard:cuda", "nvidia")),
    ],
)
def test_amds_gpus_get_the_rocm_image_and_not_nvidias_runtime(resource, rocm, expected):
    config = OperatorConfig("o", "s", gpu_shard="shard:cuda", gpu_runtime_class="nvidia", rocm_shard=rocm)
    template = shard(config, resources={"limits": {resource: 1}})
    assert (template.image, template.body["spec"].get("runtimeClassName")) == expected


def test_offloading_adds_the_cpu_to_a_pods_gpus():
    resources = {"limits": {"nvidia.com/gpu": 2}}
    assert "--device=cpu" not in container(shard(resources=resources))["args"]
    assert {"--gpu", "--device=cpu"} <= {*container(shard(resources=resources, cpuOffload=True))["args"]}
    with pytest.raises(LayerlineError, match="cpuOffload needs a GPU"):
        shard(cpuOffload=True)


def test_a_small_limit_does_not_meet_a_larger_default_request():
    template = source(uri="hf://org/repo", source={"resources": {"limits": {"memory": "200Mi"}}})
    assert not container(template)["resources"]["requests"]


def test_only_what_is_in_the_pod_outdates_it():
    version = shard().version
    assert shard(count=5, spares=2, layers={"start": 0, "end": 4}).version == version
    assert shard(resources={"limits": {"memory": "1Gi"}}).version != version
    assert shard(OperatorConfig("operator:1", "shard:2", "Never", ("registry",))).version != version
    assert source("sha256:1", uri="pvc://c/a.gguf").version == source(uri="pvc://c/a.gguf").version


def test_a_users_text_is_neither_expanded_nor_taken_for_a_flag():
    template = source("abc/Q8_0.v1", uri="hf://org/repo/$(HF_TOKEN).gguf", endpoint="https://m/$(HF_TOKEN)")
    assert container(template)["args"][-4:] == [
        "--pinned=abc/Q8_0.v1",
        "--endpoint=https://m/$$(HF_TOKEN)",
        "--",
        "hf://org/repo/$$(HF_TOKEN).gguf",
    ]
    assert read_pod(template.pod("x")).pinned


def test_a_pod_template_adds_to_the_pod_but_cannot_disown_it():
    template = shard(
        podTemplate={
            "metadata": {
                "name": "mine",
                "namespace": "theirs",
                "ownerReferences": [],
                "labels": {"tier": "gold", "layerline.dev/cluster": "other"},
            },
            "spec": {
                "containers": [{"name": "sidecar"}, {"name": "shard", "env": [{"name": "A", "value": "1"}]}],
                "volumes": [{"name": "cache", "persistentVolumeClaim": {"claimName": "big"}}],
            },
        }
    )
    pod = template.pod("x")
    labels = pod["metadata"]["labels"]
    assert (pod["metadata"]["name"], pod["metadata"]["namespace"], CLUSTER.owns(pod)) == (
        "smol-a-x",
        "team",
        True,
    )
    assert (labels["tier"], labels["layerline.dev/cluster"]) == ("gold", "smol")
    assert [one["name"] for one in pod["spec"]["containers"]] == ["shard", "sidecar"]
    assert {"A", "HOME"} <= {variable["name"] for variable in container(template)["env"]}
    assert [volume for volume in pod["spec"]["volumes"] if volume["name"] == "cache"] == [
        {"name": "cache", "persistentVolumeClaim": {"claimName": "big"}}
    ]


def test_a_malformed_template_is_left_for_the_api_server_to_refuse():
    assert overlay({"containers": [{"name": "a"}]}, {"containers": [3]}) == {"containers": [3]}
    assert shard(podTemplate={"spec": {"containers": "x"}}).pod("x")["spec"]["containers"] == "x"


def test_avoiding_nodes_narrows_each_of_the_users_alternatives():
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    template = shard(
        podTemplate={"spec": {"affinity": {"nodeAffinity": {key: {"nodeSelectorTerms": terms}}}}}
    )
    pod = template.pod("x", ["n2", "n1"])
    exclusions = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in ("n1", "n2")]
    narrowed = pod["spec"]["affinity"]["nodeAffinity"][key]["nodeSelectorTerms"]
    assert narrowed == [term | {"matchFields": exclusions} for term in terms]
    assert (read_pod(pod).avoids_nodes, read_pod(pod).version) == (True, template.version)
    assert not read_pod(template.pod("y")).avoids_nodes
