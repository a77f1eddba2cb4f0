"""`rebalance`, which asks every replica to judge its split now and prints the outcomes."""

from layerline.errors import LayerlineError
from layerline_cli.plugin.resource import Document, Resource
from layerline_cli.plugin.terminal import print_escaped


def rebalance(resource: Resource, seconds: float | None) -> None:
    """Raises the spec's request number, and waits until every replica has acted on it."""
    resource = resource.once_observed()
    before = _replicas(resource)
    if not resource.status.get("readyReplicas") or resource.status["phase"] == "Asleep":
        why = resource.trouble or resource.status["phase"]
        raise LayerlineError("Unavailable", f"{resource.name} has no running shards to rebalance ({why})")
    # The replicas' numbers count too, since whatever applies the manifest may have removed the spec's.
    asked = [resource.spec.get("rebalance", {}).get("request", 0), *map(_handled_request, before.values())]
    request, told = max(asked) + 1, set()
    for seen in resource.merge({"rebalance": {"request": request}}).follow(seconds, "the rebalance"):
        replicas = _replicas(seen)
        for index, replica in replicas.items():
            if (
                index not in told
                and _handled_request(replica) >= request
                and (words := _outcome(replica, before))
            ):
                told.add(index)
                print_escaped(f"replica {index}: {words}")
        if replicas and told >= replicas.keys():
            return


def _replicas(resource: Resource) -> dict[int, Document]:
    return {
        one["index"]: one for one in resource.status.get("replicaStatuses", ()) if one["phase"] != "Draining"
    }


def _handled_request(replica: Document) -> int:
    return int(replica.get("rebalance", {}).get("request", 0))


def _outcome(replica: Document, before: dict[int, Document]) -> str | None:
    """Describes what the rebalance did to a replica, or returns None while its layers are moving."""
    layers = replica.get("layers", "no layers")
    match replica["rebalance"]["outcome"]:
        case "Moved" if replica["phase"] != "Ready":
            return None
        case "Moved":
            return f"moved from {before.get(replica['index'], {}).get('layers', 'no layers')} to {layers}"
        case "NotMeasured":
            return f"stays at {layers}: too few steps have been timed; send it some requests first"
    return f"stays at {layers}: no split is clearly faster"
