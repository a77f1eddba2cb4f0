"""Refuses a spec that asks for hosts, images or pod fields which the administrator has not allowed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NoReturn
from urllib.parse import urlsplit

from layerline.errors import LayerlineError
from layerline.sources.options import SourceOptions
from layerline.sources.uri import HubModel, OciArtifact, S3Object, WebFile, parse_file_uri, parse_uri
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.model import Model

_CONTAINERS = ("spec.containers", "spec.initContainers", "spec.ephemeralContainers")
_IMAGES = (*(f"{kind}.image" for kind in _CONTAINERS), "spec.volumes.image.reference")
_HOST_SWITCHES = (
    *(f"spec.{name}" for name in ("hostNetwork", "hostPID", "hostIPC")),
    *(f"{kind}.{name}" for kind in _CONTAINERS for name in ("securityContext.privileged", "ports.hostPort")),
)
_CAPABILITIES = tuple(f"{kind}.securityContext.capabilities.add" for kind in _CONTAINERS)
_HARMLESS_CAPABILITIES = ("IPC_LOCK", "SYS_NICE")
# Any other kind of volume names a path or a disk directly, and so is not confined to the namespace.
_NAMESPACED_VOLUMES = (
    "name",
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
)


@dataclass(frozen=True)
class Restrictions:
    """What the administrator lets a resource ask for. A list that is None allows anything."""

    source_hosts: Sequence[str] | None = None
    images: Sequence[str] | None = None
    pod_template_fields: Sequence[str] | None = None
    host_access: bool = False

    def check(self, spec: InferenceClusterSpec) -> None:
        """Raises a `LayerlineError` with the reason NotAllowed for the first thing that is not allowed."""
        if self.source_hosts is not None:
            patterns = [pattern.lower() for pattern in self.source_hosts]
            for host in _hosts(spec.model):
                if not _matches(host, patterns):
                    _refuse(f"spec.model uses the host {host}", "sourceHosts")
        if spec.cache.storage.type == "HostPath" and not self.host_access:
            _refuse("spec.cache.storage uses a folder of the node", "hostAccess")
        placements = {
            "spec.model.source": spec.model.source,
            "spec.coordinator": spec.coordinator,
            **{f"spec.shards[{group.name}]": group for group in spec.shards},
        }
        for place, placement in placements.items():
            for key, value in placement.pod_template.items():
                for field, leaf in _leaves(key, value):
                    self._check_field(f"{place}.podTemplate", field, leaf)

    def _check_field(self, place: str, field: str, value: Any) -> None:
        if not self.host_access and _reaches_host(field, value):
            _refuse(f"{place} sets {field}", "hostAccess")
        if field in _IMAGES and not _matches(str(value), self.images):
            _refuse(f"{place} uses the image {value}", "images")
        if (allowed := self.pod_template_fields) is not None:
            # An item of a list is identified by its name, so allowing any of its fields allows the name too.
            names = field.endswith(".name") and any(a.startswith(field.removesuffix("name")) for a in allowed)
            if not names and not any(f"{field}.".startswith(f"{entry}.") for entry in allowed):
                _refuse(f"{place} sets {field}", "podTemplateFields")


def _hosts(model: Model) -> Iterator[str]:
    """Yields the host of each of the model's URIs that names or implies one."""
    main, options = parse_uri(model.uri), SourceOptions(endpoint=model.endpoint)
    for uri in (*map(parse_uri, model.model_uris), *map(parse_file_uri, model.supplied_uris.values())):
        if endpoint := options.for_extra_file(uri, main).endpoint:
            url = endpoint
        elif isinstance(uri, HubModel):
            url = "//huggingface.co"
        elif isinstance(uri, S3Object):
            url = f"//{uri.bucket}.s3.amazonaws.com"
        elif isinstance(uri, OciArtifact):
            url = f"//{uri.registry}"
        elif isinstance(uri, WebFile):
            url = uri.url
        else:
            continue
        try:
            yield urlsplit(url).hostname or ""
        except ValueError:  # The host has brackets but is no IPv6 address, which the source will explain.
            yield url


def _leaves(field: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of each leaf. The items of a list all have the list's own path."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(f"{field}.{key}", inner)
    elif isinstance(value, list) and value:
        for inner in value:
            yield from _leaves(field, inner)
    else:
        yield field, value


def _reaches_host(field: str, value: Any) -> bool:
    if field.startswith("spec.volumes."):
        return field.split(".")[2] not in _NAMESPACED_VOLUMES
    if field in _CAPABILITIES:
        return bool(value) and value not in _HARMLESS_CAPABILITIES
    return field in _HOST_SWITCHES and bool(value)


def _matches(text: str, patterns: Sequence[str] | None) -> bool:
    return patterns is None or any(fnmatchcase(text, pattern) for pattern in patterns)


def _refuse(what: str, value: str) -> NoReturn:
    raise LayerlineError("NotAllowed", f"{what}, which the operator's restrictions.{value} does not allow")
