"""The format of key files, which coordinators read from disk and the operator from a Secret."""

import hashlib
import re
from collections.abc import Mapping
from typing import Literal

from layerline.errors import LayerlineError
from layerline.record import Record

KeyKind = Literal["api", "state"]
KEY_NAMES: Mapping[KeyKind, str] = {"api": "an API key", "state": "the key for saved states"}
NO_KEY = "NoKey"

# A key in base64 may begin with two slashes, so those start a comment only before a space.
_COMMENT = re.compile(r"(^|\s)([#;]|//(\s|$)).*")
_NOT_A_KEY_FILE = re.compile(
    r"""^[.#~]                # hidden, as the kubelet's own files are, or an editor's lock or autosave
      | ~$
      | \.(bak|bk|bkp|backup|old|orig|rej|save|sw[a-p]|te?mp|dpkg-\w+|rpm\w+)([.-]\w*\d[\w-]*|\d+)?$
      | [ (]copy(\)|\ \(?\d+\)?)?(\.\w+)?$
    """,
    re.IGNORECASE | re.VERBOSE,
)


class KeyOverrides(Record):
    """Keys that a coordinator uses in place of its own files, which an edit of the spec has outdated.

    Each kind that is listed has the digests of its keys, or None if its routes are off.
    """

    version: Literal[1] = 1
    digests: dict[KeyKind, frozenset[str] | None] = {}


def is_key_file(name: str) -> bool:
    """Returns whether a folder's entry holds keys. A backup does not, since it may have revoked ones."""
    return not _NOT_A_KEY_FILE.search(name)


def digest_of(key: bytes) -> str:
    """Returns what a key is compared by, so that the time of a comparison tells nothing of the key."""
    return hashlib.sha256(key).hexdigest()


def digests_in(content: bytes, file: str) -> frozenset[str]:
    """Returns the digests of a file's keys, one to a line. `file` names it in an error."""
    not_text = LayerlineError(NO_KEY, f"{file} is not UTF-8 text; save it as UTF-8")
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise not_text from None
    keys = [key for line in lines if (key := _COMMENT.sub("", line).strip())]
    if not all(key.isprintable() for key in keys):
        raise not_text
    return frozenset(digest_of(key.encode()) for key in keys)
