"""Merges a user's pod template over the operator's own."""

from typing import Any

# A pod template adds to these lists of named items. It replaces any other list.
_MERGED_BY_NAME = ("containers", "initContainers")
_REPLACED_BY_NAME = ("env", "imagePullSecrets", "ports", "volumeMounts", "volumes")


def overlay(base: Any, patch: Any, field: str = "") -> Any:
    """Returns `patch` merged over `base`, and changes neither. A value of None removes its key.

    `field` is the key under which both lie. Whatever is malformed passes through, for the API server to
    explain.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: overlay(base.get(key), value, key) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if field not in _MERGED_BY_NAME + _REPLACED_BY_NAME or not (_is_named(base) and _is_named(patch)):
        return patch
    if field in _REPLACED_BY_NAME:
        names = {item["name"] for item in patch}
        return [item for item in base if item["name"] not in names] + patch
    items = {item["name"]: item for item in base}
    return list((items | {item["name"]: overlay(items.get(item["name"]), item) for item in patch}).values())


def _is_named(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("name"), str) for item in items
    )
