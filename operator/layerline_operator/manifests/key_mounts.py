"""Mounts the Secrets of `spec.security` in a coordinator's pod.

They are added to the pod of a replica template and are no part of that template, so no rollout or rollback
can hold back a change of keys.
"""

from collections.abc import Collection
from typing import Any

from layerline.key_files import KeyKind
from layerline.spec.pod_resources import container_named
from layerline.spec.security import Security
from layerline_operator.kube.client import Document
from layerline_operator.kube.key_secrets import KEY_ARGUMENTS, KEY_VOLUMES, KeySecret

# A pod's version is a digest of its body, so the volumes keep the place that they have always had.
_NEXT_VOLUME = "layerline-tls"


def wanted_secrets(security: Security) -> tuple[KeySecret, ...]:
    api, state = security.api_keys_secret_ref, security.state_key_secret_ref
    secrets = [KeySecret("api", api.name)] if api else []
    return (*secrets, KeySecret("state", state.name, state.key)) if state else tuple(secrets)


def with_keys(body: Document, secrets: Collection[KeySecret]) -> Document:
    """Returns a coordinator's body with the Secrets mounted.

    This is applied after the user's pod template, which therefore cannot drop the keys by mistake.
    """
    if not (secrets and _coordinator(body)):
        return body
    body = without_keys(body, [secret.kind for secret in secrets])
    names, container = [KEY_VOLUMES[secret.kind] for secret in secrets], _coordinator(body)
    mounts = [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in names]
    return _replaced(
        body,
        arguments=[*_listed(container.get("args")), *(KEY_ARGUMENTS[secret.kind] for secret in secrets)],
        mounts=_inserted(container.get("volumeMounts"), mounts),
        volumes=_inserted(body["spec"].get("volumes"), [_volume(secret) for secret in secrets]),
    )


def without_keys(body: Document, kinds: Collection[KeyKind]) -> Document:
    """Returns a coordinator's body without the flags, mounts and volumes for these kinds of key."""
    if not (kinds and (container := _coordinator(body))):
        return body
    names, flags = [KEY_VOLUMES[kind] for kind in kinds], [KEY_ARGUMENTS[kind] for kind in kinds]
    return _replaced(
        body,
        arguments=[word for word in _listed(container.get("args")) if word not in flags],
        mounts=[mount for mount in _listed(container.get("volumeMounts")) if _name(mount) not in names],
        volumes=[volume for volume in _listed(body["spec"].get("volumes")) if _name(volume) not in names],
    )


def _volume(secret: KeySecret) -> Document:
    # The volume is optional, so that the pod starts without the Secret and tells clients why it refuses them.
    source: Document = {"secretName": secret.name, "optional": True}
    if secret.entry:
        source["items"] = [{"key": secret.entry, "path": "key"}]
    return {"name": KEY_VOLUMES[secret.kind], "secret": source}


def _coordinator(body: Document) -> Document:
    return container_named("coordinator", body.get("spec"))


def _replaced(body: Document, arguments: list[Any], mounts: list[Any], volumes: list[Any]) -> Document:
    old = _coordinator(body)
    new = old | {"args": arguments, "volumeMounts": mounts}
    containers = [new if container is old else container for container in body["spec"]["containers"]]
    return body | {"spec": body["spec"] | {"containers": containers, "volumes": volumes}}


def _inserted(items: Any, new: list[Document]) -> list[Any]:
    items = _listed(items)
    place = next((index for index, item in enumerate(items) if _name(item) == _NEXT_VOLUME), len(items))
    return [*items[:place], *new, *items[place:]]


def _listed(value: Any) -> list[Any]:
    """Returns the list, or an empty one if a user's pod template has put something else in its place."""
    return value if isinstance(value, list) else []


def _name(item: Any) -> Any:
    return item.get("name") if isinstance(item, dict) else None
