"""The result that every kind of origin gives, and the helpers that they share."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from layerline.errors import LayerlineError
from layerline.sources.disk.local_file import OpenFile
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.split_gguf import models_among


@dataclass(frozen=True)
class FoundFiles:
    """The files that a URI leads to, before any weight has been read."""

    files: Sequence[OpenFile | RemoteFile]
    content: str = ""  # `ANCHOR/WHICH`, where the origin has a name for the bytes
    stated_digest: str | None = None  # what the origin claims, unverified
    disk_bytes: int = 0  # the size of a conversion and of what it was made from
    hollow: bool = False  # whether the file stands in for a conversion, and has only its header


def joint_digest(digests: Sequence[str]) -> str:
    """Returns one digest for all parts. For several, it is `sha256sum PARTS | cut -c-64 | sha256sum`."""
    if len(digests) == 1:
        return digests[0]
    lines = "".join(digest.removeprefix("sha256:") + "\n" for digest in digests)
    return f"sha256:{hashlib.sha256(lines.encode()).hexdigest()}"


def only_model(names: Sequence[str], folder: str) -> str:
    """Returns the file of the one model among a folder's files, or raises if there is not exactly one."""
    models = models_among(names)
    if len(models) > 1:
        raise LayerlineError(
            "AmbiguousModel", f"{folder} has several GGUF files; name one of {listing(models)}"
        )
    if not models:
        others = listing(sorted(name for name in names if name.endswith(".gguf")))
        raise LayerlineError(
            "ModelNotFound", f"{folder} has no GGUF of a model" + (others and f", only {others}")
        )
    return models[0]


def listing(names: Sequence[str]) -> str:
    """Joins names for a message, cutting long names and long lists short."""
    return ", ".join(name[:200] for name in names[:30]) + (", ..." if len(names) > 30 else "")
