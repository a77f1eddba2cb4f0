"""Opens the model that a command names, and shows the progress."""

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
from layerline_cli.progress import ProgressMeter, say


@dataclass(frozen=True)
class ModelHeaders:
    """All that planning and tokenizing need of a model: its header, supplied files and draft model."""

    header: Header
    supplied: dict[str, bytes]
    name: str  # of its first file
    size: int  # of all its files
    draft: Architecture | None = None


def resolve_model(model: str, options: SourceOptions) -> ResolvedModel:
    with _naming(model), ProgressMeter() as progress:
        return resolve(parse_uri(model), progress.show, options)


def read_model_headers(
    model: str, options: SourceOptions, *, vocabulary: bool, convert: bool = True
) -> ModelHeaders:
    """Reads the headers. It fetches no weights, unless `convert` is set and the model is in safetensors."""
    if options.draft is None:
        return _read_one(model, options, vocabulary=vocabulary, convert=convert)
    headers = _read_one(model, options, vocabulary=True, convert=convert)
    with draft_errors():
        own = options.for_draft(parse_uri(options.draft), parse_uri(model))
        draft = _read_one(options.draft, own, vocabulary=True, convert=convert)
        return replace(headers, draft=checked_draft(headers.header, draft.header))


def _read_one(model: str, options: SourceOptions, *, vocabulary: bool, convert: bool) -> ModelHeaders:
    with _naming(model), ProgressMeter() as progress:
        uri = parse_uri(model)
        supplied, found = fetch_supplied(uri, options), find(uri, progress.show, options, convert=convert)
        header, _ = read_headers(found.files, vocabulary=vocabulary)
        check_digest(found.stated_digest, options.digest)
        if options.digest and isinstance(found.files[0], OpenFile) and not found.hollow:
            fetch_and_verify(found, progress.show, options)
        elif options.digest and not found.stated_digest:
            say("the digest is not checked, since only the header is read")
        return ModelHeaders(header, supplied, found.files[0].name, sum(file.size for file in found.files))


@contextmanager
def _naming(model: str) -> Iterator[None]:
    """Puts the model's name in front of an `InvalidModel` error."""
    try:
        yield
    except LayerlineError as error:
        if error.reason != "InvalidModel":
            raise
        raise LayerlineError(error.reason, f"{without_secrets(model)}: {error}") from None
