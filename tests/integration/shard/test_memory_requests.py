"""A real shard that is told its request, and `layerline plan` on manifests with and without one."""

import json

import yaml

from layerline.rpc.clients import describe_shard
from support.processes import layerline, shard_processes

MIB = 1 << 20


async def test_a_shard_reports_no_more_memory_than_its_request():
    request = 700 * MIB
    with shard_processes(1, prefix=("env", f"LAYERLINE_MEMORY_REQUEST={request}")) as shards:
        ((_, address),) = shards
        memory = (await describe_shard(address)).memory
    assert memory.limit == request and memory.free < request - 100 * MIB


def test_a_dry_run_plans_within_requests_and_shows_the_one_that_the_operator_would_choose(
    tiny_model, tmp_path
):
    shards = [
        {"name": "below", "resources": {"requests": {"memory": "400Mi"}, "limits": {"memory": "8Gi"}}},
        {"name": "unlimited", "resources": {"requests": {"memory": "500Mi"}}},
        {"name": "bare"},
    ]
    spec = {"model": {"uri": "pvc://claim/a.gguf"}, "shards": shards}
    manifest = {"apiVersion": "layerline.dev/v1alpha1", "kind": "InferenceCluster", "spec": spec}
    (tmp_path / "ic.yaml").write_text(yaml.safe_dump(manifest))
    plan = json.loads(layerline("plan", tiny_model, "-f", tmp_path / "ic.yaml", "--json").stdout)
    requests = [400 * MIB, 500 * MIB, plan["memory_requests"].pop("bare")]
    assert not plan["memory_requests"] and requests[2] < 600 * MIB
    for shard, request in zip(plan["shards"], requests, strict=True):
        assert request - 40 * MIB < shard["available"] < request
