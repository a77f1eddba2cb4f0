"""Claims for each shard, and a cache without room."""

import os
from pathlib import Path

from e2e.harness import models
from e2e.harness.kubectl import apply, get, kubectl, manifest, until
from e2e.harness.resource import group
from e2e.harness.site import ON_TESTBED


def provide_volumes(count):
    """The testbed has no provisioner."""
    for name in (f"weights-{number}" for number in range(count)):
        folder = Path(os.environ["TESTBED"], "state", os.environ["TESTBED_CLUSTER"], "shared-disk", name)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        volume = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "storageClassName": "weights",
        }
        apply(manifest("v1", "PersistentVolume", name, spec=volume | {"hostPath": {"path": str(folder)}}))


def test_a_full_cache_is_a_condition_and_a_claim_passes_to_the_next_pod(site, create):
    resource = create(
        "stored",
        model={"uri": site.upload(models.small())},
        shards=[group("a", "800Mi")],
        cache={"storage": {"size": "16Mi"}},
    )
    status = resource.await_ready(lambda status: any(c["reason"] == "DiskFull" for c in status["conditions"]))
    assert any("size limit of 16.0 MiB" in condition["message"] for condition in status["conditions"])

    storage = {"type": "ClaimPerShard", "size": "1Gi"}
    if ON_TESTBED:
        provide_volumes(1)
        storage["storageClassName"] = "weights"
    resource.apply(cache={"storage": storage})
    resource.await_ready(lambda status: all(c["reason"] != "DiskFull" for c in status["conditions"]))
    until("the first shard to go", lambda: len(resource.pods("shard")) == 1)
    (old,) = resource.pods("shard")
    kubectl("delete", "pod", old, "--grace-period=1")
    resource.await_ready(lambda status: [shard["pod"] for shard in status["shards"]] != [old])
    assert "Paris" in resource.ask()
    assert [shard["state"]["fetched_bytes"] for shard in resource.cluster_view()["shards"]] == [0]

    def claims():
        return get("pvc", "-l", "layerline.dev/cluster=stored")["items"]

    assert len(claims()) == 1
    resource.delete()
    until("the claim to go with its resource", lambda: not claims())
