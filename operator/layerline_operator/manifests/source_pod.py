"""Builds the source pod, which resolves one model and serves its bytes."""

from layerline.rpc.ports import SOURCE_PORT
from layerline.sources.uri import ClaimFile, parse_file_uri, parse_uri
from layerline.spec.model import Model
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ClusterRef, fingerprint
from layerline_operator.manifests.base_pod import (
    TLS_MOUNT,
    OperatorConfig,
    pod_spec,
    ports,
    with_certificates,
    with_placement,
)
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.pod_template import PodTemplate, pod_template
from layerline_operator.manifests.shard_storage import NODE_KEEP_FREE_PERCENT

_CLAIMS = "/claims"
_CREDENTIALS = "/credentials"
_SOURCE_GRACE_SECONDS = 2


def model_identity(model: Model) -> str:
    """Returns the key under which a model is pinned, and by which its source pod is labelled."""
    return fingerprint(model.identity())


def source_body(
    cluster: ClusterRef, model: Model, pinned: str | None, config: OperatorConfig, pinned_digest: str = ""
) -> Document:
    """Returns the body of a source pod. With `pinned`, the source must serve that revision and no other."""
    uris = [*map(parse_uri, model.model_uris), *map(parse_file_uri, model.supplied_uris.values())]
    claims = dict.fromkeys(uri.claim for uri in uris if isinstance(uri, ClaimFile))
    limits = model.source.resources.limits if model.source.resources else {}
    options = {
        "port": SOURCE_PORT,
        "tls-dir": TLS_MOUNT,
        "disk-keep-free": _writes_to_node(model, config) and NODE_KEEP_FREE_PERCENT,
        "pinned": pinned,
        "pinned-digest": pinned_digest,
        "endpoint": model.endpoint,
        "claim-root": claims and _CLAIMS,
        "region": model.region,
        "digest": model.digest,
        "credentials": model.credentials_secret_ref and _CREDENTIALS,
        **{kind.replace("_", "-"): uri for kind, uri in model.supplied_uris.items()},
        "chat-template-text": model.template_text,
        "draft-model": model.draft and model.draft.uri,
        "draft-digest": model.draft and model.draft.digest,
        "disk-limit": limits.get("ephemeral-storage"),
    }
    volumes: list[Document] = []
    mounts: list[Document] = []
    for index, claim in enumerate(claims):
        name = f"claim-{index}" if index else "claim"
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": name, "mountPath": f"{_CLAIMS}/{claim}", "readOnly": True})
    if credentials := model.credentials_secret_ref:
        # The volume is optional, so that the source starts and says what is missing. The kubelet would only
        # leave an Event.
        volumes.append({"name": "credentials", "secret": {"secretName": credentials.name, "optional": True}})
        mounts.append({"name": "credentials", "mountPath": _CREDENTIALS, "readOnly": True})

    listening = {"tcpSocket": {"port": SOURCE_PORT}, "timeoutSeconds": 5}
    container: Document = {
        "name": "source",
        "ports": ports(source=SOURCE_PORT),
        "resources": {"requests": {"cpu": "50m", "memory": "256Mi"}},
        "startupProbe": listening | {"periodSeconds": 1, "failureThreshold": 300},
    }
    patch: Document = {"containers": [container], "terminationGracePeriodSeconds": _SOURCE_GRACE_SECONDS}
    if volumes:
        container["volumeMounts"], patch["volumes"] = mounts, volumes
    if secret := model.token_secret_ref:
        container["env"] = [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret.document()}}]
    arguments = [*(f"--{name}={value}" for name, value in options.items() if value), "--", model.uri]
    pod = overlay(pod_spec("source", arguments, config), patch)
    return with_placement(overlay(pod, with_certificates(cluster, "source")), "source", model.source)


def _writes_to_node(model: Model, config: OperatorConfig) -> bool:
    """Returns whether the cache is on the node's disk. A pod template may mount a claim in its place."""
    match with_placement(pod_spec("source", [], config), "source", model.source):
        case {"spec": {"volumes": list(volumes)}}:
            cache = next((v for v in volumes if isinstance(v, dict) and v.get("name") == "cache"), {})
            return not cache.keys() & {"persistentVolumeClaim", "ephemeral"}
    return True


def source_template(
    cluster: ClusterRef, model: Model, pinned: str | None, config: OperatorConfig, pinned_digest: str = ""
) -> PodTemplate:
    """Returns a source pod's template.

    Its version is a hash of the user's settings, a dash, and a hash of the whole pod.
    """
    # The version leaves out the pin, since the pod that resolved the revision is as good as one that is told
    # it.
    version = f"{fingerprint(model.choices())}-{fingerprint(source_body(cluster, model, None, config))}"
    body = source_body(cluster, model, pinned, config, pinned_digest)
    return pod_template(cluster, "source", model_identity(model), body, version)
