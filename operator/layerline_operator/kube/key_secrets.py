"""Reads from a coordinator's pod which Secrets of `spec.security` it has mounted."""

from typing import NamedTuple

from layerline.key_files import KeyKind
from layerline.spec.pod_resources import container_named
from layerline_operator.kube.client import Document

KEY_VOLUMES: dict[KeyKind, str] = {"api": "api-keys", "state": "state-key"}
KEY_ARGUMENTS: dict[KeyKind, str] = {
    "api": "--api-keys=/api-keys",
    "state": "--state-key-file=/state-key/key",
}


class KeySecret(NamedTuple):
    """A Secret that holds one kind of key."""

    kind: KeyKind
    name: str
    entry: str | None = None  # None stands for all of the Secret's entries.


def mounted_secrets(pod: Document) -> tuple[KeySecret, ...]:
    """Returns the Secrets that the operator mounted.

    Keys that the user's pod template mounts are left out, because the operator must not revoke those.
    """
    arguments = container_named("coordinator", pod.get("spec")).get("args", ())
    sources = {volume["name"]: volume.get("secret", {}) for volume in pod["spec"].get("volumes", ())}
    mounted = {
        kind: sources[name]
        for kind, name in KEY_VOLUMES.items()
        if KEY_ARGUMENTS[kind] in arguments and sources.get(name, {}).get("optional")
    }
    return tuple(
        KeySecret(kind, source.get("secretName", ""), next((i["key"] for i in source.get("items", ())), None))
        for kind, source in mounted.items()
    )
