"""Pins a model's URI to one set of bytes."""

import hashlib
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.models.draft_model import draft_errors
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import ModelLocation, join_content, split_content
from layerline.sources.concurrency import map_concurrently
from layerline.sources.disk.download import discard, download
from layerline.sources.disk.local_file import HashedFile, OpenFile
from layerline.sources.http_client.remote_file import RemoteFile
from layerline.sources.options import SourceOptions
from layerline.sources.origins.dispatch import find
from layerline.sources.origins.found_files import FoundFiles, joint_digest
from layerline.sources.split_gguf import read_headers
from layerline.sources.status import Activity, OnProgress
from layerline.sources.supplied_files import fetch_supplied, supplied_digest
from layerline.sources.uri import ModelUri, WebFile, model_name, parse_uri

_NO_OPTIONS = SourceOptions()
_CONVERSION = re.compile(r"([0-9a-f]{40})/\w+\.v(\d+)(~|$)")


@dataclass(frozen=True)
class ResolvedModel:
    """A model whose files are found, checked and open for reading."""

    name: str
    content: str  # identifies the bytes, leaving out the draft model's
    files: Sequence[HashedFile | RemoteFile]
    header_sizes: Sequence[int]
    supplied: Mapping[str, bytes]
    disk_bytes: int = 0  # its size in the source's own cache, leaving out the draft model's
    stated_digest: str = ""  # what the origin claims, unverified
    draft: "ResolvedModel | None" = None

    @property
    def pin(self) -> tuple[str, str]:
        """The `pinned` and `pinned_digest` with which `resolve` finds these bytes again."""
        if not self.draft:
            return self.content, self.stated_digest
        return join_content(
            self.content, self.draft.content
        ), f"{self.stated_digest},{self.draft.stated_digest}"

    def with_local_parts(self, location: ModelLocation) -> ModelLocation:
        """Adds to the model's location where its files are, for shards that run on this machine."""
        parts = tuple(
            part.model_copy(update={"local": file.local_part}) if isinstance(file, HashedFile) else part
            for part, file in zip(location.parts, self.files, strict=True)
        )
        return location.model_copy(update={"parts": parts})

    @property
    def all_files(self) -> list[HashedFile | RemoteFile]:
        return [*self.files, *(self.draft.files if self.draft else ())]


def resolve(uri: ModelUri, progress: OnProgress, options: SourceOptions = _NO_OPTIONS) -> ResolvedModel:
    """Finds a model and its draft model, and downloads or converts them where that is needed.

    `options.pinned` may be the content of an earlier result's location. If the bytes are no longer those,
    this raises `ModelChanged`.
    """
    if options.draft is None:
        return _resolve_alone(uri, progress, options)
    options.check(uri)
    pinned, draft_pinned = split_content(options.pinned or "")
    digest, _, draft_digest = (options.pinned_digest or "").partition(",")
    # The draft model comes first, so that a wrong one is refused before the larger model is downloaded.
    with draft_errors():
        draft_uri = parse_uri(options.draft)
        draft_options = replace(
            options.for_draft(draft_uri, uri), pinned=draft_pinned or None, pinned_digest=draft_digest
        )
        draft = _resolve_alone(draft_uri, progress, draft_options)
    if options.disk_limit:
        options = replace(options, disk_limit=max(1, options.disk_limit - draft.disk_bytes))
    options = replace(options, pinned=pinned or None, pinned_digest=digest)
    return replace(_resolve_alone(uri, progress, options), draft=draft)


def _resolve_alone(uri: ModelUri, progress: OnProgress, options: SourceOptions) -> ResolvedModel:
    supplied = fetch_supplied(uri, options)
    found = find(uri, progress, options)
    check_digest(found.stated_digest, options.digest)
    if options.digest:
        found = replace(found, files=[_known_by_digest(file) for file in found.files])
    # The header is checked before any download, so that a wrong file of many gigabytes is refused at once.
    header, header_sizes = read_headers(found.files, vocabulary=False)
    read_architecture(header)

    disk_bytes = found.disk_bytes
    files: Sequence[HashedFile] | Sequence[RemoteFile]
    files = [
        file for file in found.files if isinstance(file, RemoteFile) and file.serves_ranges and file.pinned
    ]
    if len(files) == len(found.files) and not options.digest:
        content = found.content or _version_of(uri, files)
    else:
        files, digest = fetch_and_verify(found, progress, options)
        if isinstance(found.files[0], RemoteFile):
            disk_bytes = sum(file.size for file in files)
        # Verified bytes get their own name, or a shard would reuse unverified ones from its disk cache.
        checked = f"{found.content.partition('/')[0]}/{digest}" if options.digest else found.content
        content = checked if found.content else digest
    if supplied:
        content += f"~{supplied_digest(supplied)}"
    if options.pinned and content != options.pinned:
        raise _changed(options.pinned, content, bool(supplied))
    return ResolvedModel(
        model_name(uri), content, files, header_sizes, supplied, disk_bytes, found.stated_digest or ""
    )


def fetch_and_verify(
    found: FoundFiles, progress: OnProgress, options: SourceOptions
) -> tuple[list[HashedFile], str]:
    """Downloads the files that are remote, and returns all of them with their joint digest.

    It raises `DigestMismatch` if that differs from the user's or the origin's, and then deletes the
    downloads.
    """
    remote = [file for file in found.files if isinstance(file, RemoteFile)]
    copies = download(remote, progress, options) if remote else []
    local = [file for file in found.files if isinstance(file, OpenFile)]
    files = [*copies, *_hashed(local, progress)]
    digest = joint_digest([file.digest for file in files])
    try:
        check_digest(digest, options.digest or found.stated_digest)
        if copies:
            read_headers(files, vocabulary=False)  # Only now is the size certain.
    except LayerlineError:
        if copies:
            discard(copies)
        raise
    return files, digest


def _hashed(files: Sequence[OpenFile], progress: OnProgress) -> list[HashedFile]:
    """Hashes several parts at a time, since one core takes minutes for a large model."""
    done: dict[Path, int] = {}
    total, lock, ended = sum(file.size for file in files), threading.Lock(), threading.Event()

    def hash_one(file: OpenFile) -> HashedFile:
        def report(activity: Activity, count: int, _: int) -> None:
            if ended.is_set():  # Another part has failed.
                raise CancelledError
            with lock:
                done[file.path] = count
                progress(activity, sum(done.values()), total)

        return file if isinstance(file, HashedFile) else HashedFile(file.path, report)

    try:
        return list(map_concurrently(hash_one, files))
    finally:
        ended.set()


def check_digest(actual: str | None, wanted: str | None) -> None:
    if actual and wanted and actual != wanted:
        raise LayerlineError("DigestMismatch", f"the model's digest is {actual}, and should be {wanted}")


def _known_by_digest(file: OpenFile | RemoteFile) -> OpenFile | RemoteFile:
    """Drops a remote file's validator, for a file that will be checked by its digest.

    A digest proves more, and also works where the servers behind one name have different validators.
    """
    return replace(file, validator="", immutable=True) if isinstance(file, RemoteFile) else file


def _version_of(uri: ModelUri, files: Sequence[RemoteFile]) -> str:
    """Returns a name for bytes that the origin does not name itself.

    It covers the URLs, since a validator means nothing without one, and the query, which may pick the file.
    """
    facts = [uri.query if isinstance(uri, WebFile) else ""]
    facts += [f"{file.url} {file.size} {file.validator}" for file in files]
    return "url:" + hashlib.sha256("\n".join(facts).encode(errors="replace")).hexdigest()[:32]


def _changed(pinned: str, content: str, has_supplied: bool) -> LayerlineError:
    """Returns the error for a model that no longer matches its pin, with advice that fits the cause."""
    then, now = _CONVERSION.match(pinned), _CONVERSION.match(content)
    if then and now and then[2] != now[2]:
        return LayerlineError(
            "ModelChanged",
            f"the model was pinned with converter version {then[2]}, and this release has {now[2]}; "
            f"to roll out a new conversion, change the URI, as by adding or removing @{then[1]}",
        )
    same_weights = has_supplied and pinned.rpartition("~")[0] == content.rpartition("~")[0]
    return LayerlineError(
        "ModelChanged",
        f"{'a supplied tokenizer or chat template' if same_weights else 'the model'} was overwritten and is "
        f"no longer {pinned}; put the old file back, or give the new one a name of its own and use that",
    )
