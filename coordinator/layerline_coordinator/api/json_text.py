"""Reads JSON as clients write it. JavaScript cuts strings in mid-emoji, and escapes the half that is left."""

import re
from typing import Any

from pydantic_core import from_json

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(
    rb"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)


def without_lone_surrogates(document: bytes) -> bytes:
    """Replaces the escape of each unpaired surrogate with that of U+FFFD."""
    if not _SURROGATE.search(document):
        return document
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], document)


def parse_json(text: str) -> Any:
    """Reads JSON that came inside one of a body's strings. Raises `ValueError`."""
    return from_json(without_lone_surrogates(text.encode()))
