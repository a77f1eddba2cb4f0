"""Specs, replica templates and pods for the operator's unit tests."""

from layerline.errors import Problem
from layerline.spec.cluster import parse_spec
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.pod_template import pod_template
from layerline_operator.manifests.shard_pod import shard_body
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER

# These stand for two releases of the operator.
FIRST, SECOND = OperatorConfig("operator:1", "shard:1"), OperatorConfig("operator:2", "shard:2")
NO_IMAGE = Problem(reason="ImagePullFailed", message="cannot pull")
NO_ROOM = Problem(reason="Unschedulable", message="0/2 nodes are available: 2 Insufficient memory.")


def spec_with(**fields):
    return parse_spec({"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a"}, {"name": "b"}]} | fields)


def template_with(config, *earlier, **fields):
    return build_replica_template(CLUSTER, spec_with(**fields), config, earlier)


def spec_with_storage(storage, replicas=1, **group):
    return spec_with(shards=[{"name": "a", **group}], replicas=replicas, cache={"storage": storage})


def pod_with_storage(storage, suffix="x", **group):
    """Returns the manifest of a shard pod with this `cache.storage`."""
    spec = spec_with_storage(storage, **group)
    return pod_template(CLUSTER, "shard", "a", shard_body(CLUSTER, spec, spec.shards[0], FIRST)).pod(suffix)


def weights_volume(pod):
    return next((volume for volume in pod["spec"]["volumes"] if volume["name"] == "weights"), None)


def running_pod(name, version="new", **fields):
    """Returns a Ready pod, whose group is the first letter of its name."""
    up = {"node": "n1", "acknowledged": True, "started": True, "ready": True}
    return Pod(name=name, group=name[0], version=version, **up | fields)


def pending_pod(name, problem=None, version="new"):
    return Pod(name=name, group=name[0], version=version, problem=problem)
