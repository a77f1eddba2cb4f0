"""Opening the model that a command names."""

from collections.abc import Iterator
from contextlib import contextmanager

from layerline.errors import LayerlineError
from layerline.gguf_header import Header
from layerline.sources.held_file import read_file_header
from layerline.sources.hub import HubFile, find_on_hub
from layerline.sources.ranges import read_remote_header
from layerline.sources.resolve import ResolvedModel, local_path, resolve
from layerline.sources.uri import HubModel, parse_uri
from layerline_cli.meter import Meter


def resolved(model: str) -> ResolvedModel:
    with _naming(model), Meter() as meter:
        return resolve(parse_uri(model), meter.show)


def header_of(model: str, *, vocabulary: bool, endpoint: str | None = None) -> Header:
    """Reads no weights, unless the model has first to be converted."""
    with _naming(model), Meter() as meter:
        uri = parse_uri(model)
        if not isinstance(uri, HubModel):
            return read_file_header(local_path(uri), vocabulary=vocabulary)
        found = find_on_hub(uri, meter.show, pinned=None, endpoint=endpoint)
        if isinstance(found, HubFile):
            return read_remote_header(found.url, found.size, vocabulary=vocabulary, token=found.token)
        return read_file_header(found.path, vocabulary=vocabulary)


@contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except LayerlineError as error:
        if error.reason != "InvalidModel":
            raise
        raise LayerlineError(error.reason, f"{model}: {error}") from None
