"""Lets shards and the coordinator read a model as one range of bytes, whatever its source and its parts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.models.gguf_header import Header
from layerline.protocol.model_location import SOURCE_SCHEME, ModelLocation, Part
from layerline.rpc import tls
from layerline.sources.http_client.credentials import AnonymousUntilRateLimited, RateLimitedError
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.http_client.transport import ANONYMOUS, Access, Unavailable
from layerline.sources.split_gguf import File, numbered, read_across, read_headers


class _SourceAccess(Access):
    """Presents this process's current certificates to our own source."""

    def certificates(self) -> tls.Certificates:
        if own := tls.source()():
            return own
        raise LayerlineError("BadCertificates", "the model's source asks for a certificate; add --tls-dir")


class _RelayedAfterRateLimit:
    """A public file that is read from its origin until that answers 429, and then through the source."""

    def __init__(self, origin: RemoteFile, relay: RemoteFile) -> None:
        self.name, self.size = origin.name, origin.size
        self._origin, self._relay = origin, relay
        self._limited = False

    def read(self, start: int, size: int) -> Iterator[bytes]:
        end = start + size
        if not self._limited:
            try:
                for chunk in replace(self._origin, access=AnonymousUntilRateLimited()).read(start, size):
                    start += len(chunk)
                    yield chunk
            except RateLimitedError:
                self._limited = True
        try:
            for chunk in self._relay.read(start, end - start):
                start += len(chunk)
                yield chunk
        except Unavailable:
            # The source may be gone, and then waiting for the origin is all that is left.
            self._limited = False
            yield from self._origin.read(start, end - start)


class ModelReader:
    """Reads ranges of a model. Any number of threads may use it at once."""

    def __init__(self, model: ModelLocation) -> None:
        self._files = _files_of(model)

    def read(self, start: int, size: int) -> Iterator[bytes]:
        return read_across(self._files, start, size)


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


def _files_of(model: ModelLocation) -> Sequence[File]:
    parts = model.parts or (Part(size=model.size),)
    files = list(map(_file_at, numbered(model.url, len(parts)), parts))
    if not model.relay_url:
        return files
    relays = map(_file_at, numbered(model.relay_url, len(parts)), (Part(size=part.size) for part in parts))
    return list(map(_RelayedAfterRateLimit, files, relays))


def _file_at(url: str, part: Part) -> RemoteFile:
    access = ANONYMOUS
    if url.startswith(SOURCE_SCHEME):
        url, access = "https://" + url.removeprefix(SOURCE_SCHEME), _SourceAccess()
    name = url.rpartition("/")[2]
    return RemoteFile(name, url, part.size, part.validator, immutable=not part.validator, access=access)
