"""Finds a model, or a file that goes with one, among the layers of an OCI artifact."""

import hashlib
import re
from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.sources.concurrency import map_concurrently
from layerline.sources.http_client.remote_file import RemoteFile, open_remote, with_retries
from layerline.sources.http_client.transport import get_document
from layerline.sources.options import SourceOptions
from layerline.sources.origins.found_files import FoundFiles, joint_digest, listing
from layerline.sources.origins.other_quantizations import MAX_LISTINGS, Quantization, named_like, stem
from layerline.sources.origins.registry_login import DOCKER_HUB, RegistryAccess, registry_host
from layerline.sources.split_gguf import choose_parts, models_among, numbered, read_own_header, whole_name
from layerline.sources.uri import DIGEST_PATTERN, OciArtifact, is_loopback

_MAX_MANIFEST_BYTES = 4 << 20
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.manifest.v1",
        "oci.image.index.v1",
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
    )
)
_GGUF_TYPES = ("application/vnd.docker.ai.gguf.v3", "application/vnd.ollama.image.model")
_ADAPTER_TYPES = ("application/vnd.docker.ai.gguf.v3.lora", "application/vnd.ollama.image.adapter")
_PROJECTOR_TYPE = re.compile(r"\.(mmproj|projector)$")
_PROJECTORS = ("mmproj", "projector")  # as `general.type`
_PACKED_TYPE = re.compile(r"\+(gzip|zstd)$|\.tar\.gzip$|cncf\.model\..*\.tar$")
_NAME_ANNOTATIONS = ("org.opencontainers.image.title", "org.cncf.model.filepath")


class _Descriptor(BaseModel):
    """A manifest's entry for one layer, or an index's entry for one manifest."""

    media_type: str = Field("", alias="mediaType", max_length=255)
    digest: str = Field(pattern=f"^{DIGEST_PATTERN}$")
    size: int = 0
    annotations: dict[str, str] | None = None

    @property
    def name(self) -> str:
        return next(filter(None, map((self.annotations or {}).get, _NAME_ANNOTATIONS)), "")


class _Manifest(BaseModel):
    """An OCI manifest, which has `layers`, or an index, which has `manifests`."""

    layers: list[_Descriptor] | None = None
    manifests: list[_Descriptor] | None = None


class _Tags(BaseModel):
    """A repository's list of tags."""

    tags: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")]] | None = None


_OpenLayer = Callable[[str, _Descriptor], RemoteFile]


def find_in_registry(uri: OciArtifact, options: SourceOptions) -> FoundFiles:
    """Finds the layers that a URI means. The result's content starts with the manifest's digest."""
    root, access = _locate(uri, options)
    digest, manifest = _find_manifest(root, options.anchor or uri.digest, uri.tag or "latest", access)
    if manifest.manifests:
        digest, manifest = _read_manifest(root, _only_entry(manifest.manifests), access)

    def open_layer(name: str, layer: _Descriptor) -> RemoteFile:
        return open_remote(name, f"{root}/blobs/{layer.digest}", access, immutable=True)

    layers = _choose_layers(uri, manifest.layers or [], open_layer)
    files = list(map_concurrently(lambda name: open_layer(name, layers[name]), list(layers)))
    stated = joint_digest([layer.digest for layer in layers.values()])
    return FoundFiles(files, f"{digest}/{stated.removeprefix('sha256:')[:12]}", stated)


def quantizations_in_registry(uri: OciArtifact, name: str, options: SourceOptions) -> list[Quantization]:
    """Lists the like-named files of the artifact, or else the tags that differ only by a quantisation."""
    (root, access), tag = _locate(uri, options), uri.tag or "latest"
    repository = f"oci://{uri.registry}/{uri.repository}"
    if uri.file:
        digest, manifest = _find_manifest(root, uri.digest, tag, access)
        files = named_like(name, {layer.name: layer.size for layer in manifest.layers or ()})
        if len(files) > 1:
            artifact = f"{repository}@{digest}" if uri.digest else f"{repository}:{tag}"
            return [Quantization(f"{artifact}#{file}", size) for file, size in files.items()]

    def sized(other: str) -> Quantization:
        layers = _read_manifest(root, other, access)[1].layers or ()
        weights = (one for one in layers if one.media_type in _GGUF_TYPES or one.name.endswith(".gguf"))
        return Quantization(f"{repository}:{other}", sum(layer.size for layer in weights))

    try:
        body = get_document(f"{root}/tags/list", {}, access, _MAX_MANIFEST_BYTES)
        tags = _Tags.model_validate_json(body).tags or ()
    except (LayerlineError, ValidationError):
        raise LayerlineError(SOURCE_UNAVAILABLE, "the registry does not list its tags") from None
    # A registry may count each manifest as a pull, so the other models' tags are left alone.
    own = "" if tag == "latest" else stem(tag)
    alike = [other for other in tags if other != tag and stem(other) == own][:MAX_LISTINGS]
    return [found for found in map_concurrently(sized, alike) if found.size]


def _locate(uri: OciArtifact, options: SourceOptions) -> tuple[str, RegistryAccess]:
    """Returns the URL under which the repository's manifests and blobs are, and how to log in there."""
    host, repository = registry_host(uri.registry), uri.repository
    if host == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    base = options.endpoint or f"{'http' if is_loopback(f'http://{host}') else 'https'}://{host}"
    return f"{base.rstrip('/')}/v2/{repository}", RegistryAccess(base, repository, options.credentials)


def _find_manifest(root: str, digest: str | None, tag: str, access: RegistryAccess) -> tuple[str, _Manifest]:
    """Fetches the manifest that has this digest, or without one the tag's.

    Ollama's registry answers a digest with an error, so the tag's manifest will do if it has that digest.
    """
    if digest is None:
        return _read_manifest(root, tag, access)
    try:
        return _read_manifest(root, digest, access)
    except LayerlineError as error:
        if error.reason not in ("ModelNotFound", SOURCE_UNAVAILABLE):
            raise
        failure = error
    try:
        tagged, manifest = _read_manifest(root, tag, access)
    except LayerlineError:
        raise failure from None
    if tagged != digest:
        raise LayerlineError(failure.reason, f"{failure}, and its tag {tag} now names {tagged}")
    return tagged, manifest


def _read_manifest(root: str, reference: str, access: RegistryAccess) -> tuple[str, _Manifest]:
    """Fetches a manifest by its tag or digest, and returns it with its digest."""
    url = f"{root}/manifests/{reference}"
    try:
        body = with_retries(lambda: get_document(url, {"Accept": _ACCEPT}, access, _MAX_MANIFEST_BYTES))
    except LayerlineError as error:
        if error.reason != "ModelNotFound":
            raise
        repository = root.partition("/v2/")[2]
        raise LayerlineError(error.reason, f"the registry has no {reference} of {repository}") from None
    digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
    if reference.startswith("sha256:") and digest != reference:
        raise LayerlineError("DigestMismatch", f"the registry sent the manifest {digest} for {reference}")
    try:
        return digest, _Manifest.model_validate_json(body)
    except ValidationError:
        raise LayerlineError(
            "InvalidModel", f"{reference} is not an OCI manifest of SHA-256 layers"
        ) from None


def _only_entry(index: list[_Descriptor]) -> str:
    """Returns the digest of an index's one artifact, or raises `AmbiguousModel`."""
    # Docker's builder lists its attestations beside the artifact.
    digests = [
        entry.digest for entry in index if "vnd.docker.reference.type" not in (entry.annotations or {})
    ]
    if len(set(digests)) != 1:
        raise LayerlineError(
            "AmbiguousModel", f"the artifact is an index; add @DIGEST to choose from {listing(digests)}"
        )
    return digests[0]


def _of_the_model(typed: list[_Descriptor], open_layer: _OpenLayer) -> list[_Descriptor]:
    """Returns the layers that hold the model, since some tools give its media type to its projector too."""
    numbered("model.gguf", len(typed))  # This refuses too many layers before any is read.
    if models := models_among(layer.name for layer in typed):
        wanted = set(map(whole_name, models))
        typed = [one for one in typed if not one.name.endswith(".gguf") or whole_name(one.name) in wanted]
    kept = []
    for layer in typed if len(typed) > 1 else ():
        metadata = read_own_header(open_layer(layer.name or "model.gguf", layer)).metadata
        if metadata.get("split.count") == len(typed):
            return typed
        if metadata.get("general.architecture") != "clip" and metadata.get("general.type") not in _PROJECTORS:
            kept.append(layer)
    return kept or typed[:1]


def _choose_layers(
    uri: OciArtifact, layers: list[_Descriptor], open_layer: _OpenLayer
) -> dict[str, _Descriptor]:
    """Returns the layers that hold the file's parts, in order and by file name."""
    named = {layer.name: layer for layer in layers if layer.name}
    typed = [layer for layer in layers if layer.media_type in _GGUF_TYPES]
    if not uri.file and any(layer.media_type in _ADAPTER_TYPES for layer in layers):
        raise LayerlineError(
            "UnsupportedModel", f"{uri.repository} has a LoRA adapter, which would be left out; merge it in"
        )
    if typed and not uri.file:
        typed = _of_the_model(typed, open_layer)
        chosen = dict(zip(numbered("model.gguf", len(typed)), typed, strict=True))
    else:
        weights = [name for name, layer in named.items() if not _PROJECTOR_TYPE.search(layer.media_type)]
        candidates = [uri.file] if uri.file else models_among(weights)
        if len(candidates) > 1:
            raise LayerlineError(
                "AmbiguousModel",
                f"{uri.repository} has several GGUF files; add #FILE to choose from {listing(candidates)}",
            )
        if not candidates or candidates[0] not in named:
            has = listing(list(named) or sorted({layer.media_type for layer in layers})) or "no layers"
            raise LayerlineError(
                "ModelNotFound", f"{uri.repository} has no {uri.file or 'GGUF'}; it has {has}"
            )
        chosen = {name: named[name] for name in choose_parts(candidates[0], named, uri.repository)}
    for name, layer in chosen.items():
        if _PACKED_TYPE.search(layer.media_type):
            raise LayerlineError(
                "UnsupportedModel", f"{name} is in an archive ({layer.media_type}); push the file as it is"
            )
    return chosen
