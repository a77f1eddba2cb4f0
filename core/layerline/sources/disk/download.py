"""Copies a model whose origin cannot serve it by range, or whose bytes are to be checked first."""

import contextlib
import hashlib
from collections.abc import Sequence
from functools import partial

from filelock import FileLock

from layerline.sources.disk.cache_folder import cache_folder, require_space, writing
from layerline.sources.disk.cached_file import CachedFile, add_to_cache, open_cached, remove_from_cache
from layerline.sources.disk.local_file import HashedFile
from layerline.sources.disk.unfinished_copy import UnfinishedCopy
from layerline.sources.http_client.remote_file import UNKNOWN_SIZE, RemoteFile
from layerline.sources.options import SourceOptions
from layerline.sources.status import OnProgress


def download(files: Sequence[RemoteFile], progress: OnProgress, options: SourceOptions) -> list[CachedFile]:
    """Copies the files into the cache, or reuses sound copies that are there.

    Only the latest version from a URL is kept. An unfinished copy is continued if it is sound.
    """
    folder = cache_folder("downloads") / _short_hash(files[0].url)
    # A version includes the query, which may be what picks the file.
    versions = [options.digest or (file.access.signed(file.url), file.validator) for file in files]
    targets = [
        folder / _short_hash(f.url, f.size, version) for f, version in zip(files, versions, strict=True)
    ]

    def reopen(index: int) -> CachedFile:
        return download(files, lambda *_: None, options)[index]

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            reusable = {target.name for target, file in zip(targets, files, strict=True) if file.pinned}
            for other in folder.iterdir():
                if other.stem not in reusable:
                    remove_from_cache(other)
            copies = [open_cached(path, progress, partial(reopen, i)) for i, path in enumerate(targets)]
            for target, copy in zip(targets, copies, strict=True):
                if copy is None:
                    remove_from_cache(target)
            total = sum(file.size for file in files if file.size != UNKNOWN_SIZE)
            starts = list(map(UnfinishedCopy, files, targets))
            done = sum((copy or start).size for copy, start in zip(copies, starts, strict=True))
            require_space({folder: total - done}, options, "downloading the model", done)

            def note(count: int) -> None:
                nonlocal done
                done += count
                if done > total:  # This happens only if a size is unknown.
                    require_space({folder: count}, options, "the rest of the download", done)
                progress("Downloading", done, total if done <= total else 0)

            def made(index: int) -> CachedFile:
                starts[index].finish(note)
                return add_to_cache(targets[index], progress, partial(reopen, index))

            return [copy or made(index) for index, copy in enumerate(copies)]


def discard(copies: Sequence[HashedFile]) -> None:
    for copy in copies:
        with contextlib.suppress(OSError):
            remove_from_cache(copy.path)


def _short_hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
