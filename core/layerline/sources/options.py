"""Everything that a source is told besides the model's URI."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.sources.uri import (
    DIGEST_PATTERN,
    ENDPOINT_PATTERN,
    REGION_PATTERN,
    HubModel,
    ModelUri,
    OciArtifact,
    S3Object,
    WebFile,
)


@dataclass(frozen=True)
class SourceOptions:
    """How to find, verify and store a model, from the spec or from the command line."""

    digest: str | None = None
    endpoint: str | None = None
    region: str | None = None
    credentials: Path | None = None  # a folder with a file for each key, as a Secret is mounted
    supplied: Mapping[str, str] = field(default_factory=dict, repr=False)  # URIs, by kind
    template_text: str | None = None
    draft: str | None = field(default=None, repr=False)  # a URI
    draft_digest: str | None = None
    pinned: str | None = None  # the content that the URI resolved to before
    pinned_digest: str | None = None  # what the origin stated then: the model's, a comma, and any draft's
    claim_root: Path | None = None
    disk_limit: int | None = None  # a quota, which the file system does not show
    disk_keep_free: int = 0  # a percentage of the disk
    ambient_credentials: bool = True  # whether the user's own hub token and AWS keys may be sent

    @property
    def anchor(self) -> str | None:
        """The hub commit or the OCI manifest that `pinned` refers to."""
        return self.pinned and self.pinned.partition("/")[0]

    @property
    def pinned_weights(self) -> str:
        """`pinned` without the digest of any supplied files."""
        return re.sub(r"~[0-9a-f]{16}\Z", "", self.pinned or "")

    def for_extra_file(self, uri: ModelUri, model: ModelUri) -> "SourceOptions":
        """Returns the options for a supplied file or a draft model.

        It gets the model's endpoint and credentials only if it is in the same place as the model.
        """
        own = SourceOptions(
            claim_root=self.claim_root, disk_limit=self.disk_limit, disk_keep_free=self.disk_keep_free
        )
        if not _in_one_place(uri, model):
            return own
        return replace(
            own,
            endpoint=self.endpoint,
            region=self.region,
            credentials=self.credentials,
            ambient_credentials=self.ambient_credentials,
        )

    def for_draft(self, uri: ModelUri, model: ModelUri) -> "SourceOptions":
        return replace(self.for_extra_file(uri, model), digest=self.draft_digest)

    def check(self, uri: ModelUri) -> None:
        """Raises `InvalidSpec` if an option is malformed, or does not apply to this kind of URI."""
        if self.digest and not re.fullmatch(DIGEST_PATTERN, self.digest):
            raise _invalid("a digest is sha256: and 64 lower-case hexadecimal digits")
        if self.endpoint and not isinstance(uri, HubModel | S3Object | OciArtifact):
            raise _invalid("an endpoint applies only to an hf://, s3:// or oci:// model")
        if self.endpoint:
            check_endpoint(self.endpoint)
        if self.region and not isinstance(uri, S3Object):
            raise _invalid("a region applies only to an s3:// model")
        if self.region and not re.fullmatch(REGION_PATTERN, self.region):
            raise _invalid("a region is a name such as eu-west-1")
        if self.credentials and not isinstance(uri, WebFile | S3Object | OciArtifact):
            raise _invalid("credentials apply only to an https://, s3:// or oci:// model")
        if self.template_text is not None and "chat_template" in self.supplied:
            raise _invalid("give the chat template either as a file or as text, not both")
        if self.draft_digest and self.draft is None:
            raise _invalid("a draft's digest applies only with a draft model")


def _in_one_place(uri: ModelUri, model: ModelUri) -> bool:
    """Returns whether two URIs have the same scheme and, for a web server or a registry, the same host."""
    if isinstance(uri, WebFile) and isinstance(model, WebFile):
        return uri.url.split("/")[:3] == model.url.split("/")[:3]
    if isinstance(uri, OciArtifact) and isinstance(model, OciArtifact):
        return uri.registry == model.registry
    return type(uri) is type(model)


def check_endpoint(endpoint: str) -> None:
    if not re.fullmatch(ENDPOINT_PATTERN, endpoint):
        raise _invalid("an endpoint is http(s)://HOST[:PORT][/PATH], without a password or a query")


def _invalid(message: str) -> LayerlineError:
    return LayerlineError("InvalidSpec", message)
