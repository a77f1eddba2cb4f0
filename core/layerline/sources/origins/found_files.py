"""What a URI leads to, before any weight has been read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from layerline.sources.disk.local_file import OpenFile
from layerline.sources.http_client.remote_file import RemoteFile


@dataclass(frozen=True)
class FoundFiles:
    files: Sequence[OpenFile | RemoteFile]
    content: str = ""  # `ANCHOR/WHICH`, where the origin has a name for the bytes
    stated_digest: str | None = None  # the origin's word
    disk_bytes: int = 0  # that finding it has taken: a conversion, and what that was made from


def joint_digest(digests: Sequence[str]) -> str:
    """Of several parts, what `sha256sum PARTS | cut -c-64 | sha256sum` prints."""
    if len(digests) == 1:
        return digests[0]
    lines = "".join(digest.removeprefix("sha256:") + "\n" for digest in digests)
    return f"sha256:{hashlib.sha256(lines.encode()).hexdigest()}"


def listing(names: Sequence[str]) -> str:
    return ", ".join(name[:200] for name in names[:30]) + (", ..." if len(names) > 30 else "")
