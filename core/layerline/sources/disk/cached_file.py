"""A download or a conversion in the source's cache, which is checked as it is read and remade if damaged."""

import contextlib
import hashlib
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.record import Record, save_record
from layerline.sources.disk.cache_folder import cache_folder
from layerline.sources.disk.local_file import HashedFile, OpenFile, noted_digests
from layerline.sources.split_gguf import read_headers
from layerline.sources.status import OnProgress

_BLOCK_BYTES = 256 << 10
_RETRY_SECONDS = 5.0
_HOLE = bytes(64 << 10)


class Checksums(Record):
    """What a file held when it was made."""

    version: Literal[1] = 1
    stamp: str  # While the file still has this stamp, a start need not read it.
    size: int
    digest: str
    blocks: tuple[int, ...]  # the CRC-32 of each block


class CachedFile(HashedFile):
    """Yields no byte that differs from what was made, so that no damage reaches a shard or its disk cache.

    On finding damage it starts a repair in the background, and reads raise until that is done. `reopen`
    returns the same file, after making it again if it is damaged or gone.
    """

    def __init__(
        self, path: Path, checksums: Checksums, progress: OnProgress, reopen: Callable[[], "CachedFile"]
    ) -> None:
        self._checksums = checksums
        self._reopen = reopen
        self._repairing = threading.Lock()
        self._failure: LayerlineError | None = None
        super().__init__(path, progress)

    def read(self, start: int, size: int) -> Iterator[bytes]:
        end = start + size
        for offset in range(start - start % _BLOCK_BYTES, min(end, self.size), _BLOCK_BYTES):
            self.check()
            try:
                block = os.pread(self.file.fileno(), _BLOCK_BYTES, offset)
            except OSError:
                raise self._repair() from None
            index = offset // _BLOCK_BYTES
            if (zlib.crc32(block),) != self._checksums.blocks[index : index + 1]:
                raise self._repair()
            yield block[max(0, start - offset) : end - offset]

    def check(self) -> None:
        if failure := self._failure:
            self._start_replacing()  # The last try may have failed.
            raise LayerlineError(failure.reason, str(failure))
        try:
            super().check()
        except LayerlineError:
            raise self._repair() from None

    def _digest(self, progress: OnProgress) -> str:
        is_untouched = self.read_stamp() == self._checksums.stamp
        return self._checksums.digest if is_untouched else super()._digest(progress)

    def _repair(self) -> LayerlineError:
        """Starts a repair, and returns the error that readers get meanwhile."""
        failure = self._failure = LayerlineError(
            SOURCE_UNAVAILABLE, f"{self.path} was damaged and is being made again; try again in a while"
        )
        # Emptying it frees the room that our descriptor holds, and shows the next run the damage.
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), os.fstat(self.file.fileno())):
                os.truncate(self.path, 0)
        self._start_replacing()
        return failure

    def _start_replacing(self) -> None:
        if self._repairing.acquire(blocking=False):
            threading.Thread(target=self._replace, daemon=True).start()

    def _replace(self) -> None:
        """Makes the file again and swaps it in. The caller has acquired `_repairing`."""
        try:
            fresh = self._reopen()
            if fresh.digest != self.digest:
                self._failure = LayerlineError(
                    "ModelChanged",
                    f"{self.path} was damaged, and came out different when made again; restart",
                )
                return  # It keeps the lock, since another try would end the same way.
            with self._lock:
                os.dup2(fresh.file.fileno(), self.file.fileno(), inheritable=False)
                self._stamp, self._checksums, self._failure = fresh._stamp, fresh._checksums, None
        except LayerlineError as error:
            self._failure = error
            time.sleep(_RETRY_SECONDS)  # Otherwise every read would ask the origin again.
        self._repairing.release()


def open_cached(
    path: Path, progress: OnProgress, reopen: Callable[[], CachedFile], *, can_remake_cheaply: bool = False
) -> CachedFile | None:
    """Opens a file in the cache, or returns None if it is absent or cannot be trusted and must be made."""
    if not path.exists():
        return None
    try:
        checksums: Checksums | None = Checksums.model_validate_json(_checksums_path(path).read_bytes())
    except FileNotFoundError:
        checksums = _adopt(path, progress, can_remake_cheaply)
    except (OSError, ValidationError):
        checksums = None
    if checksums and checksums.size == path.stat().st_size:
        with contextlib.suppress(LayerlineError):  # A disk that fails to read it is damage too.
            if (file := CachedFile(path, checksums, progress, reopen)).digest == checksums.digest:
                return file
    return None


def add_to_cache(path: Path, progress: OnProgress, reopen: Callable[[], CachedFile]) -> CachedFile:
    """Records the checksums of a file that has just been made."""
    checksums, _ = _measure(OpenFile(path), progress)
    _store(path, checksums)
    return CachedFile(path, checksums, progress, reopen)


def remove_from_cache(path: Path) -> None:
    """Removes the file and its checksums, if they are there."""
    path.unlink(missing_ok=True)
    _checksums_path(path).unlink(missing_ok=True)


def _adopt(path: Path, progress: OnProgress, can_remake_cheaply: bool) -> Checksums | None:
    """Checks a file from a release that kept no checksums, and records them if it is sound.

    That release noted a file's digest right after making it, and again after each change, so all the notes
    must agree. They may be gone, so the file must also be whole, and lack the run of zeros that a lost write
    leaves.
    """
    try:
        file = OpenFile(path)
        if not (noted := noted_digests(file)) and can_remake_cheaply:
            return None
        checksums, has_hole = _measure(file, progress)
    except LayerlineError:
        return None
    if has_hole or noted - {checksums.digest} or (not noted and not _is_whole(file)):
        return None
    _store(path, checksums)
    return checksums


def _is_whole(file: OpenFile) -> bool:
    try:
        read_headers([file], vocabulary=False)
    except LayerlineError:
        return False
    return True


def _measure(file: OpenFile, progress: OnProgress) -> tuple[Checksums, bool]:
    """Returns a file's checksums, and whether it has a long run of zeros."""
    stamp, sha, blocks, has_hole = file.read_stamp(), hashlib.sha256(), [], False
    for offset in range(0, file.size, _BLOCK_BYTES):
        block = b"".join(file.read(offset, _BLOCK_BYTES))
        sha.update(block)
        blocks.append(zlib.crc32(block))
        has_hole = has_hole or any(block.startswith(_HOLE, at) for at in range(0, len(block), 4096))
        progress("Hashing", offset + len(block), file.size)
    digest = f"sha256:{sha.hexdigest()}"
    return Checksums(stamp=stamp, size=file.size, digest=digest, blocks=tuple(blocks)), has_hole


def _store(path: Path, checksums: Checksums) -> None:
    target = _checksums_path(path)
    with contextlib.suppress(OSError):  # In a read-only cache, the next start judges the file afresh.
        target.parent.mkdir(parents=True, exist_ok=True)
        save_record(target, checksums)


def _checksums_path(path: Path) -> Path:
    folder = cache_folder("checksums")
    return folder / f"{path.relative_to(folder.parent)}.json"
