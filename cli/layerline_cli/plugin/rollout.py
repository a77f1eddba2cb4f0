"""`rollout`, which follows a rollout or makes the edits that steer it."""

import json

from layerline.errors import LayerlineError
from layerline_cli.plugin.resource import Document, Resource
from layerline_cli.plugin.terminal import print_escaped

_ENDED = ("Complete", "RollingBack", "RolledBack")


def progress_of(resource: Resource) -> str:
    rollout = resource.status["rollout"]
    words = f"{rollout['number']} {rollout['phase']}"
    words += f", {rollout['updatedReplicas']} of {resource.spec.get('replicas', 1)} replicas updated"
    return words + (f", {rollout['step']} ({rollout['strategy']})" if "step" in rollout else "")


def follow(resource: Resource, *, watch: bool, seconds: float | None) -> None:
    """Prints the rollout's progress until it ends. Raises if it is rolled back, or cannot begin."""
    last = ""
    for seen in resource.follow(seconds, "the rollout"):
        rollout: Document = _latest(seen) if seen.observed else {}
        if rollout.get("phase") == "RolledBack":
            raise LayerlineError("RolledBack", f"{seen.condition('Ready')['message']}; it was rolled back")
        parts = [rollout and f"rollout {progress_of(seen)}", seen.trouble, seen.status.get("progress")]
        if (line := "; ".join(map(str, filter(None, parts)))) != last:
            print_escaped(last := line)
        everywhere = rollout.get("updatedReplicas", 0) >= seen.spec.get("replicas", 1)
        # With no replicas a rollout never completes, and yet there is nothing to wait for.
        if not (watch and seen.trouble) or (rollout.get("phase") == "Complete" and everywhere):
            return


def set_paused(resource: Resource, paused: bool) -> None:
    if _policy(resource).get("paused", False) == paused:
        print_escaped(f"{resource.name} is {'already' if paused else 'not'} paused")
        return
    resource.merge({"rollout": {"paused": paused or None}})
    print_escaped(f"{resource.name} {'paused' if paused else 'resumed'}")


def promote(resource: Resource) -> None:
    resource = resource.once_observed()
    rollout = _latest(resource)
    if "canary" not in _policy(resource):
        raise LayerlineError("InvalidRequest", f"{resource.name} has no spec.rollout.canary to promote")
    if rollout["phase"] in _ENDED:
        message = f"rollout {rollout['number']} is {rollout['phase']}, so there is no canary to promote"
        raise LayerlineError("InvalidRequest", message)
    resource.merge({"rollout": {"canary": {"promoted": rollout["number"]}}})
    paused = "; it goes on after `rollout resume`" * _policy(resource).get("paused", False)
    print_escaped(f"rollout {rollout['number']} of {resource.name} promoted{paused}")


def undo(resource: Resource) -> None:
    """Applies the patch that the operator keeps in the status for going back to the last spec."""
    resource = resource.once_observed()
    rollout = _latest(resource)
    if "undoPatch" not in rollout:
        raise LayerlineError("InvalidRequest", f"{resource.name} has no earlier spec to go back to")
    patch = json.loads(rollout["undoPatch"])
    resource.rewrite(patch)
    sections = ", ".join(operation["path"].removeprefix("/").replace("/", ".") for operation in patch)
    # Only the way back from an unfinished rollout ignores a pause.
    held = rollout["phase"] == "Complete" and _policy(resource).get("paused", False)
    paused = "; it starts after `rollout resume`" * held
    print_escaped(f"rollout {rollout['number']} of {resource.name} undone: put back {sections}{paused}")


def _policy(resource: Resource) -> Document:
    return dict(resource.spec.get("rollout", {}))


def _latest(resource: Resource) -> Document:
    if "rollout" not in resource.status:
        raise LayerlineError("Failed", f"the operator cannot act on {resource.name} ({resource.trouble})")
    return dict(resource.status["rollout"])
