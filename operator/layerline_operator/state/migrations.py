"""Migrates the stored records of earlier releases to today's version."""

from typing import Any

from layerline.spec.security import Security
from layerline_operator.manifests.key_mounts import wanted_secrets, without_keys
from layerline_operator.state.records import StoredCluster
from layerline_operator.state.replica_template import COORDINATOR, ReplicaTemplate


def from_version_2(document: dict[str, Any]) -> StoredCluster:
    """Migrates a record whose replica templates included the Secrets of `spec.security`.

    Taking those out changes the templates' ids, so every reference to one is rewritten.
    """
    old = StoredCluster.model_validate({key: value for key, value in document.items() if key != "version"})
    templates = {key: _without_keys(template) for key, template in old.blueprints.items()}
    ids = {key: template.id for key, template in templates.items()}
    stable = old.stable and ids[old.stable]
    rollouts = [r.model_copy(update={"blueprint": ids.get(r.blueprint, r.blueprint)}) for r in old.rollouts]
    if rollouts and rollouts[0].blueprint == stable and rollouts[0].failure:
        # The rollout changed only the keys, so nothing is left of it that could fail.
        rollouts[0] = rollouts[0].model_copy(update={"failure": None, "outcome": None, "ended": None})
    return old.model_copy(
        update={
            "blueprints": {template.id: template for template in templates.values()},
            "stable": stable,
            "former": old.former and _without_security(old.former),
            "rollouts": tuple(rollouts),
            "replicas": {
                index: state.model_copy(update={"blueprint": ids[state.blueprint]})
                for index, state in old.replicas.items()
            },
        }
    )


def _without_keys(template: ReplicaTemplate) -> ReplicaTemplate:
    secrets = wanted_secrets(Security.model_validate(template.choices.get("security", {})))
    coordinator = without_keys(template.bodies[COORDINATOR], [secret.kind for secret in secrets])
    choices, bodies = _without_security(template.choices), template.bodies | {COORDINATOR: coordinator}
    return ReplicaTemplate.model_validate(template.model_dump() | {"choices": choices, "bodies": bodies})


def _without_security(choices: dict[str, Any]) -> dict[str, Any]:
    return {name: section for name, section in choices.items() if name != "security"}
