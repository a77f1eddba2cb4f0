"""Lets shards and the coordinator read a model as one range of bytes, whatever its source and its parts."""

from collections.abc import Iterator

from layerline.errors import LayerlineError
from layerline.models.gguf_header import Header
from layerline.protocol.model_location import SOURCE_SCHEME, ModelLocation, Part
from layerline.rpc import tls
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.http_client.transport import ANONYMOUS, Access
from layerline.sources.split_gguf import numbered, read_across, read_headers


class _SourceAccess(Access):
    """Presents this process's current certificates to our own source."""

    def certificates(self) -> tls.Certificates:
        if own := tls.source()():
            return own
        raise LayerlineError("BadCertificates", "the model's source asks for a certificate; add --tls-dir")


def read_pieces(model: ModelLocation, start: int, size: int, buffer: memoryview) -> Iterator[memoryview]:
    """Reads a range into `buffer`, and yields it each time that it is full.

    The next piece overwrites the one before, and only the last may be shorter.
    """
    filled = 0
    for chunk in read_across(_files_of(model), start, size):
        rest = memoryview(chunk)
        while rest:
            count = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + count], rest = rest[:count], rest[count:]
            filled += count
            if filled == len(buffer):
                yield buffer
                filled = 0
    if filled:
        yield buffer[:filled]


def read_model_header(model: ModelLocation, *, vocabulary: bool) -> Header:
    sizes = [part.header_size for part in model.parts]
    return read_headers(_files_of(model), vocabulary=vocabulary, header_sizes=sizes)[0]


def read_supplied(model: ModelLocation) -> dict[str, bytes]:
    """Returns the files that the user supplied, keyed "tokenizer", "tokenizer_config" or "chat_template"."""
    if not model.supplied:
        return {}
    total = sum(size for _, size in model.supplied.sizes)
    joined, files, start = _file_at(model.supplied.url, Part(size=total)), {}, 0
    for kind, size in model.supplied.sizes:
        files[kind] = b"".join(joined.read(start, size))
        start += size
    return files


def _files_of(model: ModelLocation) -> list[RemoteFile]:
    parts = model.parts or (Part(size=model.size),)
    return [_file_at(url, part) for url, part in zip(numbered(model.url, len(parts)), parts, strict=True)]


def _file_at(url: str, part: Part) -> RemoteFile:
    access = ANONYMOUS
    if url.startswith(SOURCE_SCHEME):
        url, access = "https://" + url.removeprefix(SOURCE_SCHEME), _SourceAccess()
    name = url.rpartition("/")[2]
    return RemoteFile(name, url, part.size, part.validator, immutable=not part.validator, access=access)
