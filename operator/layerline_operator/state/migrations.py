"""Brings the record of an earlier release to today's version. No I/O."""

from typing import Any

from layerline.spec.security import Security
from layerline_operator.manifests.key_mounts import wanted_secrets, without_keys
from layerline_operator.state.records import StoredCluster
from layerline_operator.state.replica_template import COORDINATOR, ReplicaTemplate


def from_version_2(document: dict[str, Any]) -> StoredCluster:
    """Its blueprints held the Secrets of `spec.security`, and so had other ids."""
    old = StoredCluster.model_validate({key: value for key, value in document.items() if key != "version"})
    blueprints = {key: _without_keys(blueprint) for key, blueprint in old.blueprints.items()}
    ids = {key: blueprint.id for key, blueprint in blueprints.items()}
    stable = old.stable and ids[old.stable]
    rollouts = [r.model_copy(update={"blueprint": ids.get(r.blueprint, r.blueprint)}) for r in old.rollouts]
    if rollouts and rollouts[0].blueprint == stable and rollouts[0].failure:
        # It changed only the keys, so nothing is left of it that could fail.
        rollouts[0] = rollouts[0].model_copy(update={"failure": None, "outcome": None, "ended": None})
    return old.model_copy(
        update={
            "blueprints": {blueprint.id: blueprint for blueprint in blueprints.values()},
            "stable": stable,
            "former": old.former and _without_security(old.former),
            "rollouts": tuple(rollouts),
            "replicas": {
                i: s.model_copy(update={"blueprint": ids[s.blueprint]}) for i, s in old.replicas.items()
            },
        }
    )


def _without_keys(blueprint: ReplicaTemplate) -> ReplicaTemplate:
    secrets = wanted_secrets(Security.model_validate(blueprint.choices.get("security", {})))
    coordinator = without_keys(blueprint.bodies[COORDINATOR], [secret.kind for secret in secrets])
    choices, bodies = _without_security(blueprint.choices), blueprint.bodies | {COORDINATOR: coordinator}
    return ReplicaTemplate.model_validate(blueprint.model_dump() | {"choices": choices, "bodies": bodies})


def _without_security(choices: dict[str, Any]) -> dict[str, Any]:
    return {name: section for name, section in choices.items() if name != "security"}
