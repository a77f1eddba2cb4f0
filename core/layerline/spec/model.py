"""`spec.model`: which bytes are served."""

import re
from typing import Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from layerline.sources.uri import (
    DIGEST_PATTERN,
    DOTS_PATTERN,
    ENDPOINT_PATTERN,
    FILE_FORMS,
    FILE_PATTERNS,
    MODEL_FORMS,
    MODEL_PATTERNS,
    REGION_PATTERN,
)
from layerline.spec.common import Placement, Section, cel

_MAX_TEXT = 32_000  # So many characters of UTF-8 still fit in one argument of a process.
_SECRETS_PATTERN = "^https?://([^/]*@|[^?]*[?])"
_NO_SECRETS = "must not hold a password or a query; put them in the Secret of credentialsSecretRef"
_FILE_FIELDS = ("tokenizer", "tokenizerConfig", "chatTemplate", "draft")
_SCHEMES_OF = {
    "endpoint": ("hf", "s3", "oci"),
    "region": ("s3",),
    "credentialsSecretRef": ("https", "http", "s3", "oci"),
}
_TOKEN_IS_FOR_A_HUB = "tokenSecretRef applies only to an hf:// model, draft or file"
_URI_OR_TEXT = "give either uri or text"


class _UriRules:
    """The rules for a URI field, both as CEL for the API server and as a check in Python."""

    def __init__(self, patterns: dict[str, str], forms: dict[str, str]) -> None:
        form = "^(?:" + re.sub(r"\?P<\w+>", "?:", "|".join(patterns.values())) + ")$"
        # Each rule has a pattern, whether the URI must or must not match it, and the message if it is broken.
        self._rules = (
            (_SECRETS_PATTERN, False, _NO_SECRETS),
            (DOTS_PATTERN, False, "must not contain '..'"),
            (r"[\x00-\x1f]", False, "must be one line of text"),
            (form, True, "must be one of " + ", ".join(forms.values())),
        )

    def schema(self) -> dict[str, Any]:
        return cel(*((f"{'!' * (not must)}self.matches(r'{rule}')", say) for rule, must, say in self._rules))

    def check(self, uri: str) -> str:
        for rule, must, message in self._rules:
            if bool(re.search(rule, uri)) != must:
                raise ValueError(message)
        return uri


_MODEL_URI = _UriRules(MODEL_PATTERNS, MODEL_FORMS)
_FILE_URI = _UriRules(FILE_PATTERNS, FILE_FORMS)


def _scheme_rule(field: str, schemes: tuple[str, ...]) -> tuple[str, str]:
    """Returns the CEL rule that allows `field` only with these schemes, and its message."""
    allowed = " || ".join(f"self.uri.startsWith('{scheme}://')" for scheme in schemes)
    names = " or ".join(f"{scheme}://" for scheme in schemes)
    return f"!has(self.{field}) || {allowed}", f"{field} applies only to an {names} model"


def _token_rule() -> tuple[str, str]:
    """Returns the CEL rule that allows a hub token only with an hf:// URI, and its message."""
    files = (
        f"(has(self.{field}) && has(self.{field}.uri) && self.{field}.uri.startsWith('hf://'))"
        for field in _FILE_FIELDS
    )
    return " || ".join(
        ["!has(self.tokenSecretRef)", "self.uri.startsWith('hf://')", *files]
    ), _TOKEN_IS_FOR_A_HUB


class SecretName(Section):
    """A reference to a whole Secret."""

    name: str = Field(min_length=1, max_length=253)
    """The name of a Secret in the resource's namespace."""


class SecretKey(SecretName):
    """A reference to one entry of a Secret."""

    key: str = Field(min_length=1, max_length=253)
    """The entry of the Secret that holds the value."""


class SuppliedFile(Section):
    """A file that replaces part of what the GGUF says about its tokenizer."""

    uri: str = Field(max_length=1024, json_schema_extra=_FILE_URI.schema())
    """Where the file is: hf://ORG/REPO/FILE[@REVISION], pvc://CLAIM/PATH, s3://BUCKET/KEY, https://HOST/PATH
    or oci://REGISTRY/REPO[:TAG][@DIGEST]#FILE. If it is in the same place as the model, it is fetched with
    the model's endpoint and credentials."""

    @field_validator("uri")
    @classmethod
    def _is_a_file(cls, uri: str) -> str:
        return _FILE_URI.check(uri)


class ChatTemplate(Section):
    """A chat template, given either as a file or as text."""

    model_config = ConfigDict(json_schema_extra=cel(("has(self.uri) != has(self.text)", _URI_OR_TEXT)))

    uri: str | None = Field(None, max_length=1024, json_schema_extra=_FILE_URI.schema())
    """Where the template's file is, in any form that tokenizer.uri takes."""
    text: str | None = Field(None, min_length=1, max_length=_MAX_TEXT, pattern=r"^[^\x00]*$")
    """The template itself."""

    @field_validator("uri")
    @classmethod
    def _is_a_file(cls, uri: str | None) -> str | None:
        return uri if uri is None else _FILE_URI.check(uri)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.uri is None) == (self.text is None):
            raise ValueError(_URI_OR_TEXT)
        return self


class Draft(Section):
    """The draft model for speculative decoding."""

    uri: str = Field(max_length=1024, json_schema_extra=_MODEL_URI.schema())
    """Where the draft model is, in any form that model.uri takes. If it is in the same place as the model, it
    is fetched with the model's endpoint and credentials."""
    digest: str | None = Field(None, max_length=71, pattern=f"^{DIGEST_PATTERN}$")
    """The digest that the draft model must have, in the same form as model.digest."""

    @field_validator("uri")
    @classmethod
    def _is_a_model(cls, uri: str) -> str:
        return _MODEL_URI.check(uri)


class Model(Section):
    """Where the model and the files that go with it come from."""

    model_config = ConfigDict(
        json_schema_extra=cel(*(_scheme_rule(*entry) for entry in _SCHEMES_OF.items()), _token_rule())
    )

    uri: str = Field(max_length=1024, json_schema_extra=_MODEL_URI.schema())
    """Where the model is: hf://ORG/REPO[/FILE.gguf|:QUANTIZATION][@REVISION], pvc://CLAIM/PATH,
    s3://BUCKET/KEY, https://HOST/PATH or oci://REGISTRY/REPO[:TAG][@DIGEST][#FILE]. If a GGUF has several
    parts, name the first. A folder on a PVC, or an S3 key that ends in a slash, means the one model in it. A
    hub repository with only safetensors is converted to Q8_0, unless you ask for :Q4_0 or :F16. The model
    stays pinned to one revision until uri, digest, endpoint, region, draft or a supplied file's field
    changes."""
    digest: str | None = Field(None, max_length=71, pattern=f"^{DIGEST_PATTERN}$")
    """The digest that the model must have, as sha256: and the GGUF's SHA-256. The source pod then downloads
    the model, checks it, and serves that copy. For several parts, give what `sha256sum PARTS | cut -c-64 |
    sha256sum` prints."""
    token_secret_ref: SecretKey | None = None
    """The hub token for a private or gated repository. Only the source pod sees it."""
    credentials_secret_ref: SecretName | None = None
    """A Secret with the origin's credentials. For s3:// it has AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
    optionally AWS_SESSION_TOKEN. For oci:// it is a pull Secret. For https:// it has token, or username and
    password, or a signed URL's query. Only the source pod sees it."""
    endpoint: str | None = Field(None, max_length=1024, pattern=f"^{ENDPOINT_PATTERN}$")
    """The URL of a hub mirror, of an S3 server other than Amazon's, or of a registry's mirror."""
    region: str | None = Field(None, max_length=63, pattern=f"^{REGION_PATTERN}$")
    """The S3 bucket's region. Defaults to us-east-1."""
    tokenizer: SuppliedFile | None = None
    """A tokenizer.json to use in place of the GGUF's vocabulary."""
    tokenizer_config: SuppliedFile | None = None
    """A tokenizer_config.json whose special tokens and chat template are to be used."""
    chat_template: ChatTemplate | None = None
    """A Jinja chat template to use in place of any other."""
    draft: Draft | None = None
    """A small model with the same token ids, for speculative decoding. It runs on the last shard and proposes
    draft tokens, so that one step can yield several tokens. It does not change the output."""
    source: Placement = Placement()
    """The source pod, which reads, converts and serves the model's file."""

    @property
    def supplied_uris(self) -> dict[str, str]:
        files = {
            "tokenizer": self.tokenizer,
            "tokenizer_config": self.tokenizer_config,
            "chat_template": self.chat_template,
        }
        return {kind: file.uri for kind, file in files.items() if file and file.uri}

    @property
    def model_uris(self) -> list[str]:
        return [self.uri, self.draft.uri] if self.draft else [self.uri]

    @property
    def template_text(self) -> str | None:
        return self.chat_template.text if self.chat_template else None

    def identity(self) -> list[object]:
        """Returns the fields that decide the bytes. Credentials and the source pod's placement do not."""
        later = {
            name: value
            for name, value in self.document().items()
            if name in ("digest", "region", *_FILE_FIELDS)
        }
        # Pins are stored under a hash of this, so a field that is not set must add nothing to it.
        return [self.uri, self.endpoint, *([later] if later else [])]

    @field_validator("uri")
    @classmethod
    def _is_a_model(cls, uri: str) -> str:
        return _MODEL_URI.check(uri)

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.document()
        for field, schemes in _SCHEMES_OF.items():
            if field in given and self.uri.partition("://")[0] not in schemes:
                raise ValueError(_scheme_rule(field, schemes)[1])
        uris = [*self.model_uris, *self.supplied_uris.values()]
        if self.token_secret_ref and not any(uri.startswith("hf://") for uri in uris):
            raise ValueError(_TOKEN_IS_FOR_A_HUB)
        return self
