"""Fetches the files that replace a GGUF's own tokenizer or chat template."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.quantity import format_bytes
from layerline.sources.http_client.remote_file import UNKNOWN_SIZE, RemoteFile
from layerline.sources.options import SourceOptions
from layerline.sources.origins.dispatch import find
from layerline.sources.uri import ModelUri, parse_file_uri

MAX_BYTES = {"tokenizer": 64 << 20, "tokenizer_config": 8 << 20, "chat_template": 1 << 20}


def fetch_supplied(model: ModelUri, options: SourceOptions) -> dict[str, bytes]:
    """Returns the supplied files by kind. An error names the file that caused it."""
    options.check(model)
    files = {}
    for kind, limit in MAX_BYTES.items():
        try:
            if kind in options.supplied:
                files[kind] = _fetch(parse_file_uri(options.supplied[kind]), model, options, limit)
            elif kind == "chat_template" and options.template_text is not None:
                files[kind] = options.template_text.encode(errors="surrogateescape")
            else:
                continue
            if not files[kind]:
                raise LayerlineError("InvalidModel", "it is empty")
            _check_size(len(files[kind]), limit)
        except LayerlineError as error:
            raise LayerlineError(error.reason, f"the {kind.replace('_', ' ')}: {error}") from None
    return files


def supplied_digest(files: Mapping[str, bytes]) -> str:
    """Returns a short digest of all the files, which becomes part of the model's revision."""
    lines = "".join(f"{kind} {hashlib.sha256(data).hexdigest()}\n" for kind, data in sorted(files.items()))
    return hashlib.sha256(lines.encode()).hexdigest()[:16]


def _fetch(uri: ModelUri, model: ModelUri, options: SourceOptions, limit: int) -> bytes:
    own = options.for_extra_file(uri, model)
    file, data = find(uri, lambda *_: None, own, folders=False).files[0], bytearray()
    if isinstance(file, RemoteFile):
        # The file comes in one response, and a server may generate it afresh for each request.
        file = replace(file, validator="")
    if file.size != UNKNOWN_SIZE:
        _check_size(file.size, limit)
    for chunk in file.read(0, file.size):
        data += chunk
        _check_size(len(data), limit)
    return bytes(data)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LayerlineError("InvalidModel", f"it is longer than the limit of {format_bytes(limit)}")
