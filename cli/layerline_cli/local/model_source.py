"""Opening the model that a command names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from layerline.errors import LayerlineError
from layerline.models.draft_model import checked_draft, draft_errors
from layerline.models.gguf_header import Header
from layerline.models.layout import Architecture
from layerline.sources.disk.local_file import OpenFile
from layerline.sources.options import SourceOptions
from layerline.sources.origins.dispatch import find
from layerline.sources.resolve import ResolvedModel, check_digest, fetch_and_verify, resolve
from layerline.sources.split_gguf import read_headers
from layerline.sources.supplied_files import fetch_supplied
from layerline.sources.uri import parse_uri, without_secrets
from layerline_cli.progress import Meter, say


@dataclass(frozen=True)
class Glance:
    header: Header
    supplied: dict[str, bytes]
    draft: Architecture | None = None


def resolved(model: str, options: SourceOptions) -> ResolvedModel:
    with _naming(model), Meter() as meter:
        return resolve(parse_uri(model), meter.show, options)


def glance_at(model: str, options: SourceOptions, *, vocabulary: bool) -> Glance:
    """Fetches no weights, unless the model has first to be converted."""
    if options.draft is None:
        return _glance_alone(model, options, vocabulary=vocabulary)
    glance = _glance_alone(model, options, vocabulary=True)
    with draft_errors():
        own = options.for_draft(parse_uri(options.draft), parse_uri(model))
        draft = _glance_alone(options.draft, own, vocabulary=True)
        return replace(glance, draft=checked_draft(glance.header, draft.header))


def _glance_alone(model: str, options: SourceOptions, *, vocabulary: bool) -> Glance:
    with _naming(model), Meter() as meter:
        uri = parse_uri(model)
        supplied, found = fetch_supplied(uri, options), find(uri, meter.show, options)
        header, _ = read_headers(found.files, vocabulary=vocabulary)
        check_digest(found.stated_digest, options.digest)
        if options.digest and isinstance(found.files[0], OpenFile):
            fetch_and_verify(found, meter.show, options)
        elif options.digest and not found.stated_digest:
            say("the digest is not checked, since only the header is read")
        return Glance(header, supplied)


@contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except LayerlineError as error:
        if error.reason != "InvalidModel":
            raise
        raise LayerlineError(error.reason, f"{without_secrets(model)}: {error}") from None
