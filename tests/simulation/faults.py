"""What can happen to a cluster. Each fault takes the cluster and a running shard pod, and returns at once."""

from simulation.clock import later, now
from simulation.fakes import model
from simulation.fakes.api_server import API_SERVER
from simulation.fakes.kubelet import CRASHING_IMAGE, MISSING_IMAGE
from simulation.fakes.operator import OPERATOR


def crash(cluster, pod, reason="Error"):
    cluster.kubelet.crash(pod, cluster.random.choice([0.001, 0.3, 2, 10]), reason)


def run_out_of_memory(cluster, pod):
    crash(cluster, pod, "OOMKilled")


def flap(cluster, pod):
    """Crashes the pod three times, 3 s apart."""

    def crash_again():
        if pod.running:
            cluster.kubelet.crash(pod, restart_after=1)

    for seconds in (0, 3, 6):
        later(seconds, crash_again)


def force_delete(cluster, pod):
    cluster.kubelet.force_delete(pod)


def freeze(cluster, pod):
    """For a while, the pod's process is alive but neither works nor answers."""

    def set_silent(silent, process=pod.process):
        process.silent = silent or pod.node not in cluster.kubelet.nodes
        cluster.network.changed()

    set_silent(True)
    later(_duration(cluster), set_silent, False)


def lose_node(cluster, pod):
    cluster.kubelet.lose_node(pod.node)


def partition_from_coordinator(cluster, pod):
    if coordinator := _coordinator_of(cluster, pod):
        coordinator.faulted = True  # If it reaches no shard, the operator replaces it.
        cluster.network.partition(pod.name, coordinator.name, _duration(cluster))


def partition_from_operator(cluster, pod):
    cluster.network.partition(pod.name, OPERATOR, _duration(cluster))


def partition_from_neighbour(cluster, pod):
    pods = cluster.pods("shard", pod.replica)
    cluster.network.partition(pod.name, pods[pods.index(pod) - 1].name, _duration(cluster))


def crash_coordinator(cluster, pod):
    if coordinator := _coordinator_of(cluster, pod):
        crash(cluster, coordinator)


def force_delete_source(cluster, _):
    if sources := cluster.pods("source"):
        cluster.kubelet.force_delete(cluster.random.choice(sources))


def lose_operator(cluster, _):
    cluster.restart_operator(after=_duration(cluster))


def lose_api_server(cluster, _):
    cluster.network.partition(OPERATOR, API_SERVER, _duration(cluster))


def make_api_server_flaky(cluster, _):
    """For a while, some calls fail, some writes meet a conflict, and some succeed with no reply."""
    cluster.api.flaky_until = now() + _duration(cluster)


def restart_operator(cluster, _):
    cluster.restart_operator(after=cluster.random.random())


def evict(cluster, pod):
    cluster.kubelet.evict(pod)


def evict_coordinator(cluster, pod):
    if coordinator := _coordinator_of(cluster, pod):
        cluster.kubelet.evict(coordinator)


def scale_shards(cluster, _):
    """Takes a pod from the first group if the model would still fit, and otherwise adds a stage."""
    config, count = cluster.config, cluster.spec["shards"][0]["count"]
    cluster.edit_group("a", count=count + config.profile.ranks if count == config.min_count else count - 1)


def slow_down(_, pod):
    pod.slowdown = 3.0 if pod.slowdown == 1 else 1.0


def resize_kv_pool(cluster, _):
    if "maxTotalTokens" in cluster.spec["limits"]:
        tokens = None if cluster.spec.get("cache", {}).get("tokens") else cluster.config.affordable_tokens
        cluster.edit(cache={"tokens": tokens})


def upgrade_model(cluster, _, flaw=""):
    """Publishes a model that is no larger than the first, and therefore fits."""
    first = cluster.config.profile
    layers = cluster.random.randint(2, len(first.layers))
    ranks = cluster.random.choice([first.ranks, first.ranks, 1]) if first.ranks > 1 else 1
    cluster.publish(first.model_copy(update={"layers": first.layers[:layers], "ranks": ranks}), flaw)


def upgrade_to_bad_model(cluster, pod):
    upgrade_model(cluster, pod, cluster.random.choice(model.FLAWS))


def undo_model(cluster, _):
    cluster.request_version(cluster.first_version)


def pause(cluster, _):
    cluster.edit(rollout={"paused": True})
    later(_duration(cluster), lambda: cluster.edit(rollout={"paused": None}))


def change_shard_image(cluster, _):
    cluster.set_image("shard", f"shard:{len(cluster.log)}")


def change_coordinator_image(cluster, _):
    cluster.set_image("coordinator", f"operator:{len(cluster.log)}")


def change_to_bad_image(cluster, _):
    role = cluster.random.choice(["shard", "coordinator"])
    cluster.set_image(role, cluster.random.choice([MISSING_IMAGE, CRASHING_IMAGE]))


def scale_replicas(cluster, _):
    cluster.edit(replicas=5 - cluster.spec["replicas"])  # It goes between 2 and 3.


def promote_canary(cluster, _):
    if "canary" in cluster.spec["rollout"] and cluster.rollout_number:
        cluster.edit(rollout={"canary": {"promoted": cluster.rollout_number}})


def _coordinator_of(cluster, shard_pod):
    return next((pod for pod in cluster.pods("coordinator", shard_pod.replica) if pod.running), None)


def _duration(cluster):
    return cluster.random.choice([0.5, 3, 4.5, 7, 12, 25])


# A fault that is listed twice is drawn twice as often.
OPERATOR_FAULTS = (lose_operator, lose_api_server, make_api_server_flaky)
PLANNED = (
    *(evict, evict, evict_coordinator),
    *(scale_shards, scale_shards, resize_kv_pool, slow_down, restart_operator),
)
POD_FAULTS = (
    *(crash, crash, run_out_of_memory, flap, force_delete, freeze, lose_node),
    *(partition_from_coordinator, partition_from_operator, partition_from_neighbour),
    *(crash_coordinator, force_delete_source),
)
MODEL_EDITS = (
    *(upgrade_model, upgrade_model, upgrade_model, upgrade_to_bad_model, upgrade_to_bad_model),
    *(undo_model, pause),
)
ROLLOUT_STARTS = (
    *(upgrade_model, upgrade_model, upgrade_to_bad_model),
    *(change_shard_image, change_coordinator_image, change_to_bad_image),
)
ROLLOUT_EDITS = (*ROLLOUT_STARTS, undo_model, pause, scale_replicas, promote_canary, promote_canary)
