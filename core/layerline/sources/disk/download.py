"""Copies a model whose origin cannot serve it by range, or whose bytes are to be checked first."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import ValidationError

from layerline.errors import LayerlineError
from layerline.record import Record
from layerline.sources.disk.cache_folder import cache_folder, require_space, writing
from layerline.sources.disk.cached_file import CachedFile, add_to_cache, open_cached, remove_from_cache
from layerline.sources.disk.local_file import HashedFile, OpenFile
from layerline.sources.http_client.remote_file import UNKNOWN_SIZE, RemoteFile
from layerline.sources.options import SourceOptions
from layerline.sources.status import OnProgress

_NOTE_EVERY_BYTES = 16 << 20


class _DownloadProgress(Record):
    """How far a download had come, so that the next run can tell whether those bytes are still sound."""

    version: Literal[1] = 1
    size: int = 0
    crc: int = 0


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
            starts = [_resumed(target) for target in targets]
            done = sum((copy or start).size for copy, start in zip(copies, starts, strict=True))
            require_space({folder: total - done}, options, "downloading the model", done)

            def note(count: int) -> None:
                nonlocal done
                done += count
                if done > total:  # This happens only if a size is unknown.
                    require_space({folder: count}, options, "the rest of the download", done)
                progress("Downloading", done, total if done <= total else 0)

            def made(index: int) -> CachedFile:
                _copy(files[index], targets[index], starts[index], note)
                return add_to_cache(targets[index], progress, partial(reopen, index))

            return [copy or made(index) for index, copy in enumerate(copies)]


def discard(copies: Sequence[HashedFile]) -> None:
    for copy in copies:
        with contextlib.suppress(OSError):
            remove_from_cache(copy.path)


def _resumed(target: Path) -> _DownloadProgress:
    """Cuts an unfinished copy back to the bytes that its note vouches for, and returns where to go on."""
    unfinished = target.with_suffix(".partial")
    with contextlib.suppress(FileNotFoundError, ValidationError):
        noted = _DownloadProgress.model_validate_json(target.with_suffix(".progress").read_bytes())
        os.truncate(unfinished, min(noted.size, unfinished.stat().st_size))
        file, crc = OpenFile(unfinished), 0
        for chunk in file.read(0, file.size):
            crc = zlib.crc32(chunk, crc)
        if _DownloadProgress(size=file.size, crc=crc) == noted:
            return noted
    unfinished.unlink(missing_ok=True)
    return _DownloadProgress()


def _copy(file: RemoteFile, target: Path, start: _DownloadProgress, on_bytes: Callable[[int], None]) -> None:
    """Appends the rest of `file` to the unfinished copy, and renames that to `target` when it is whole."""
    unfinished, note = target.with_suffix(".partial"), target.with_suffix(".progress")
    reached = noted = start
    try:
        with unfinished.open("ab") as copy:
            for chunk in file.read(start.size, file.size - start.size):
                copy.write(chunk)
                reached = _DownloadProgress(
                    size=reached.size + len(chunk), crc=zlib.crc32(chunk, reached.crc)
                )
                # The note is written along the way, because a kill leaves no time to write it.
                if reached.size - noted.size >= _NOTE_EVERY_BYTES:
                    copy.flush()
                    note.write_text((noted := reached).model_dump_json())
                on_bytes(len(chunk))
            copy.flush()
            os.fsync(copy.fileno())
    except (LayerlineError, KeyboardInterrupt, SystemExit) as error:
        if isinstance(error, LayerlineError) and error.reason == "ModelChanged":
            unfinished.unlink()  # Some of its bytes may be the other file's.
            note.unlink(missing_ok=True)
        else:
            note.write_text(reached.model_dump_json())
        raise
    note.unlink(missing_ok=True)
    unfinished.rename(target)


def _short_hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
