"""Parses the URIs of a model and of the files that go with it.

No message quotes a URI, because it may hold a secret.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from layerline.errors import LayerlineError
from layerline.sources.split_gguf import whole_name

# These are also the CRD's rules, so they keep to what RE2 knows.
_NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_PORT = "[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
_HOST = rf"(?:[A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:.]+\])(?::(?:{_PORT}))?"
_REVISION = "(?:@(?P<revision>[A-Za-z0-9_][A-Za-z0-9_./-]*))?"
_HUB = f"hf://(?P<repository>{_NAME}/{_NAME})"
_BUCKET = "s3://(?P<bucket>[A-Za-z0-9_.-]{1,255})/"
_ARTIFACT = (
    f"oci://(?P<registry>{_HOST})/(?P<repository>[A-Za-z0-9][A-Za-z0-9_./-]*)"
    "(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_ANY_FILE = {
    "pvc": "pvc://(?P<claim>[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?)/+(?P<path>.+)",
    "s3": f"{_BUCKET}(?P<key>[^?]*[^?/])",
    "https": f"https?://{_HOST}/[^?#]*",
}
MODEL_PATTERNS = _ANY_FILE | {
    "s3": f"{_BUCKET}(?P<key>[^?]*)",
    "hf": f"{_HUB}(?:/(?P<file>[^@:]+[.]gguf)|:(?P<quantization>[A-Za-z0-9_-]+))?{_REVISION}",
    "oci": f"{_ARTIFACT}(?:#(?P<file>.+))?",
}
FILE_PATTERNS = _ANY_FILE | {
    "hf": f"{_HUB}/(?P<file>[^@:]+){_REVISION}",
    "oci": f"{_ARTIFACT}#(?P<file>.+)",
}
ENDPOINT_PATTERN = f"https?://{_HOST}(?:/[^?#\\x00- ]*)?"
REGION_PATTERN = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
DOTS_PATTERN = "[/@][.][.](?:[/@]|$)"
DIGEST_PATTERN = "sha256:[0-9a-f]{64}"

_ANY_FORMS = {"pvc": "pvc://CLAIM/PATH", "s3": "s3://BUCKET/KEY", "https": "https://HOST/PATH"}
MODEL_FORMS = {
    "hf": "hf://ORG/REPO[/FILE.gguf|:QUANTIZATION][@REVISION]",
    **_ANY_FORMS,
    "oci": "oci://REGISTRY/REPO[:TAG][@DIGEST][#FILE]",
}
FILE_FORMS = {
    "hf": "hf://ORG/REPO/FILE[@REVISION]",
    **_ANY_FORMS,
    "oci": "oci://REGISTRY/REPO[:TAG][@DIGEST]#FILE",
}
_WEB_SECRETS = re.compile(r"(https?://)(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?(?:#.*)?")


@dataclass(frozen=True)
class LocalFile:
    """A path on this machine."""

    path: Path


@dataclass(frozen=True)
class ClaimFile:
    """A `pvc://` URI, which names a file on a PersistentVolumeClaim."""

    claim: str
    path: PurePosixPath


@dataclass(frozen=True)
class HubModel:
    """An `hf://` URI, which names a repository on a Hugging Face hub and perhaps a file in it."""

    repository: str
    file: str | None
    revision: str | None
    quantization: str | None = None


@dataclass(frozen=True)
class WebFile:
    """An `http://` or `https://` URI, with the pieces that may be secret held apart."""

    url: str  # without the login and the query
    login: str = field(default="", repr=False)  # USER:PASSWORD
    query: str = field(default="", repr=False)


@dataclass(frozen=True)
class S3Object:
    """An `s3://` URI, which names a folder if it ends in a slash."""

    bucket: str
    key: str


@dataclass(frozen=True)
class OciArtifact:
    """An `oci://` URI, which names an artifact in a registry and perhaps a file in it."""

    registry: str
    repository: str
    tag: str | None
    digest: str | None
    file: str | None


ModelUri = LocalFile | ClaimFile | HubModel | WebFile | S3Object | OciArtifact


def parse_uri(text: str) -> ModelUri:
    """Parses a model's URI or path, or raises `InvalidSpec`."""
    return _parse(text, MODEL_PATTERNS, MODEL_FORMS)


def parse_file_uri(text: str) -> ModelUri:
    """Parses the URI or path of a supplied file, or raises `InvalidSpec`."""
    return _parse(text, FILE_PATTERNS, FILE_FORMS)


def _parse(text: str, patterns: dict[str, str], forms: dict[str, str]) -> ModelUri:
    scheme, separator, _ = text.partition("://")
    if not separator:
        return LocalFile(Path(os.path.expanduser(text)))  # noqa: PTH111  (Path's raises for an unknown user)
    scheme, login, query = "https" if scheme == "http" else scheme, "", ""
    if scheme not in patterns:
        known = ", ".join(f"{name}://" for name in forms)
        raise LayerlineError("InvalidSpec", f"{scheme[:20]}:// is not supported; use {known} or a path")
    if web := _WEB_SECRETS.fullmatch(text):
        text, login, query = web[1] + web[3], unquote(web[2] or ""), web[4] or ""
    if re.search(DOTS_PATTERN, text):
        raise LayerlineError("InvalidSpec", "a URI must not contain '..'")
    found = re.fullmatch(patterns[scheme], text)
    if not found or "\0" in text:
        raise LayerlineError("InvalidSpec", f"the URI is not of the form {forms[scheme]}")
    match scheme:
        case "hf":
            return HubModel(**found.groupdict())
        case "pvc":
            return ClaimFile(found["claim"], PurePosixPath(found["path"]))
        case "s3":
            return S3Object(**found.groupdict())
        case "oci":
            return OciArtifact(**found.groupdict())
    return WebFile(text, login, query)


def without_secrets(text: str) -> str:
    """Returns the URI without a password or a query, so that it can be shown."""
    uri = parse_uri(text)
    return uri.url if isinstance(uri, WebFile) else text


def model_name(uri: ModelUri) -> str:
    """Returns the name of the repository or folder, or of the file without its part number and `.gguf`."""
    match uri:
        case HubModel() | OciArtifact():
            return uri.repository.rpartition("/")[2]
        case WebFile():
            file = unquote(uri.url.rstrip("/").rpartition("/")[2])
        case S3Object():
            file = uri.key.rstrip("/").rpartition("/")[2] or uri.bucket
        case LocalFile():
            file = Path(os.path.abspath(uri.path)).name  # noqa: PTH100  (`resolve` would follow links)
        case ClaimFile():
            file = uri.path.name or uri.claim
    return whole_name(file).removesuffix(".gguf")


def is_loopback(url: str) -> bool:
    """Returns whether an HTTP URL names this machine by a loopback address. It resolves no name."""
    return bool(re.match(r"https?://(localhost|127\.[\d.]+|\[::1\])(:|/|$)", url, re.IGNORECASE))
