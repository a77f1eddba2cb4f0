"""The volume, the request and the flags that each kind of `cache.storage` gives a shard pod."""

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.model_location import ModelOptions
from layerline.spec.cluster import parse_spec
from support.operator_inputs import (
    pod_with_storage,
    spec_with_storage,
    weights_volume,
)

GIB, OTHER = 1 << 30, 128 << 20


def flags(pod):
    return [word for word in pod["spec"]["containers"][0]["args"] if "cache" in word]


@pytest.mark.parametrize(
    "storage,limits,requested,bound",
    [
        ({}, {}, None, None),
        ({}, {"memory": "4Gi"}, 4 * GIB + OTHER, 12 * GIB),
        ({}, {"memory": "4Gi", "nvidia.com/gpu": 1}, 4 * GIB + OTHER, None),
        ({"size": "20Gi"}, {"memory": "4Gi"}, 20 * GIB + OTHER, 20 * GIB),
        ({"size": "20Gi"}, {"ephemeral-storage": "8Gi"}, None, 8 * GIB - OTHER),
        ({}, {"memory": "512m"}, None, None),
    ],
)
def test_an_empty_dir_is_requested_and_bounded_below_what_would_evict_the_pod(
    storage, limits, requested, bound
):
    pod = pod_with_storage(storage, resources={"limits": limits})
    resources = pod["spec"]["containers"][0]["resources"]
    assert (resources["limits"], resources["requests"].get("ephemeral-storage")) == (limits, requested)
    assert weights_volume(pod) == {"name": "weights", "emptyDir": {}}
    assert flags(pod) == [
        "--cache-dir=/weights",
        "--cache-keep-free=16",
        *[f"--cache-size={bound}"] * bool(bound),
    ]


def test_a_shared_claim_a_host_path_and_no_storage_get_their_volumes_and_flags():
    shared = pod_with_storage({"type": "SharedClaim", "claimName": "all", "size": "1Gi"})
    assert weights_volume(shared)["persistentVolumeClaim"] == {"claimName": "all"}
    assert flags(shared) == ["--cache-dir=/weights", "--cache-keep-free=0", f"--cache-size={GIB}"]
    assert shared["spec"]["securityContext"].items() >= {"fsGroup": 65532, "runAsNonRoot": True}.items()
    on_host = pod_with_storage({"type": "HostPath", "path": "/mnt/nvme", "keepFreePercent": 0})
    assert weights_volume(on_host)["hostPath"] == {"path": "/mnt/nvme", "type": "Directory"}
    assert flags(on_host) == ["--cache-dir=/weights", "--cache-keep-free=0"]
    none = pod_with_storage({"type": "None"})
    assert (weights_volume(none), flags(none)) == (None, ["--no-cache"])


@pytest.mark.parametrize(
    "storage,message",
    [
        ({"type": "ClaimPerShard"}, "ClaimPerShard needs it"),
        ({"type": "SharedClaim"}, "SharedClaim needs it"),
        ({"claimName": "all"}, "claimName is for type SharedClaim"),
        ({"path": "/mnt"}, "path is for type HostPath"),
        ({"type": "None", "size": "1Gi"}, "size is for type"),
        ({"size": "lots"}, "such as 40Gi"),
        ({"size": 40}, "at least 1Mi"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(storage, message):
    with pytest.raises(LayerlineError, match=message):
        spec_with_storage(storage)


def test_options_reach_the_model_and_their_defaults_change_no_revision():
    def options(**fields):
        return parse_spec({"model": {"uri": "hf://o/r"}, "shards": [{"name": "a"}], **fields}).model_options()

    assert options() == options(cache={"keyType": "f16"}, runtime={"mmap": False}) == ModelOptions()
    chosen = options(cache={"keyType": "q8_0", "valueType": "q4_0"}, runtime={"mmap": True})
    assert chosen == ModelOptions(key_type="q8_0", value_type="q4_0", mmap=True)
    assert options(runtime={"mlock": True}) == ModelOptions(mlock=True)
    with pytest.raises(LayerlineError, match="choose one"):
        options(runtime={"mmap": True, "mlock": True})
