"""The ways to name a model."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from layerline.errors import LayerlineError

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_HUB = re.compile(
    rf"hf://(?P<repository>{_NAME}/{_NAME})"
    r"(?:/(?P<file>[^@:]+\.gguf)|:(?P<quantization>[A-Za-z0-9_-]+))?"
    r"(?:@(?P<revision>[A-Za-z0-9_][A-Za-z0-9_./-]*))?"
)
_CLAIM = re.compile(r"pvc://(?P<claim>[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?)/+(?P<path>[^\0]+)")


@dataclass(frozen=True)
class LocalFile:
    path: Path


@dataclass(frozen=True)
class ClaimFile:
    claim: str
    path: PurePosixPath


@dataclass(frozen=True)
class HubModel:
    repository: str
    file: str | None
    quantization: str | None
    revision: str | None


ModelUri = LocalFile | ClaimFile | HubModel


def parse_uri(text: str) -> ModelUri:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return LocalFile(Path(os.path.expanduser(text)))  # noqa: PTH111  (Path's raises for an unknown user)
    if ".." in re.split("[/@]", rest):
        raise LayerlineError("InvalidSpec", f"the model URI {text!r} must not contain '..'")
    if scheme == "hf":
        if hub := _HUB.fullmatch(text):
            return HubModel(**hub.groupdict())
        form = "hf://ORG/REPO, then optionally /FILE.gguf or :QUANTIZATION, then optionally @REVISION"
    elif scheme == "pvc":
        if claim := _CLAIM.fullmatch(text):
            return ClaimFile(claim["claim"], PurePosixPath(claim["path"]))
        form = "pvc://CLAIM/PATH.gguf"
    else:
        raise LayerlineError(
            "InvalidSpec", f"{scheme}:// models are not supported; use hf://, pvc:// or a path"
        )
    raise LayerlineError("InvalidSpec", f"the model URI {text!r} is not of the form {form}")


def model_name(uri: ModelUri) -> str:
    if isinstance(uri, HubModel):
        return uri.repository.partition("/")[2]
    return uri.path.name.removesuffix(".gguf")
