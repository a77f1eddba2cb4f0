"""The result that every kind of origin gives, and the helpers that they share."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from layerline.sources.disk.local_file import OpenFile
from layerline.sources.http_client.remote_file import RemoteFile


@dataclass(frozen=True)
class FoundFiles:
    """The files that a URI leads to, before any weight has been read."""

    files: Sequence[OpenFile | RemoteFile]
    content: str = ""  # `ANCHOR/WHICH`, where the origin has a name for the bytes
    stated_digest: str | None = None  # what the origin claims, unverified
    disk_bytes: int = 0  # the size of a conversion and of what it was made from


def joint_digest(digests: Sequence[str]) -> str:
    """Returns one digest for all parts. For several, it is `sha256sum PARTS | cut -c-64 | sha256sum`."""
    if len(digests) == 1:
        return digests[0]
    lines = "".join(digest.removeprefix("sha256:") + "\n" for digest in digests)
    return f"sha256:{hashlib.sha256(lines.encode()).hexdigest()}"


def listing(names: Sequence[str]) -> str:
    """Joins names for a message, cutting long names and long lists short."""
    return ", ".join(name[:200] for name in names[:30]) + (", ..." if len(names) > 30 else "")
