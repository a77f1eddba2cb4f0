"""Copies one remote file over several connections, and keeps a note from which the next run can go on."""

import contextlib
import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from layerline.errors import LayerlineError
from layerline.record import Record
from layerline.sources.disk.local_file import OpenFile
from layerline.sources.http_client.connection_pool import ConnectionPool, RequestSizer
from layerline.sources.http_client.remote_file import RemoteFile

_NOTE_EVERY_BYTES = 16 << 20


class _Note(Record):
    """Which bytes a download had written, so that the next run can tell whether they are still sound."""

    version: Literal[1, 2] = 2
    extents: tuple[tuple[int, int, int], ...] = ()  # each one's start, size and CRC-32
    # Version 1 has one extent, at the start of the file.
    size: int = 0
    crc: int = 0


@dataclass
class _Extent:
    """A range of the file, of which the first `size` bytes are written."""

    start: int
    stop: int
    size: int = 0
    crc: int = 0


class UnfinishedCopy:
    """The copy of `file` that is to become `target`. It starts with what is sound of an earlier run's."""

    def __init__(self, file: RemoteFile, target: Path) -> None:
        self._file, self._target = file, target
        self._path, self._note = target.with_suffix(".partial"), target.with_suffix(".progress")
        self._extents = self._sound_extents()
        if not self._extents:
            self._path.unlink(missing_ok=True)
        edges = [0, *(edge for extent in self._extents for edge in (extent.start, extent.stop)), file.size]
        self._missing = deque(filter(None, map(range, edges[::2], edges[1::2])))
        self.size = self._noted_size = sum(extent.size for extent in self._extents)
        self._unfinished = 0  # the extents that are being fetched
        self._lock = threading.Lock()
        self._sizer = RequestSizer()

    def finish(self, on_bytes: Callable[[int], None]) -> None:
        """Fetches the rest, and renames the copy. `on_bytes` is called from other threads, one at a time."""
        self._path.touch()
        with self._path.open("r+b") as copy:

            def transfer(extent: _Extent) -> Iterator[None]:
                position = extent.start + extent.size
                for chunk in self._file.read(position, extent.stop - position):
                    crc = zlib.crc32(chunk, extent.crc)
                    with self._lock:
                        if pool.stopped:
                            return
                        copy.seek(extent.start + extent.size)
                        copy.write(chunk)
                        copy.flush()
                        self._record(extent, len(chunk), crc)
                        on_bytes(len(chunk))
                    yield
                with self._lock:
                    self._unfinished -= 1

            pool = ConnectionPool(self._take, transfer)
            try:
                pool.wake()
                pool.wait(self._is_whole)
            except BaseException as error:
                with self._lock:
                    pool.stop()
                self._leave(error)
                raise
            os.fsync(copy.fileno())
        self._note.unlink(missing_ok=True)
        self._path.rename(self._target)

    def _is_whole(self) -> bool:
        with self._lock:
            return not (self._missing or self._unfinished)

    def _take(self) -> _Extent | None:
        with self._lock:
            if not self._missing:
                return None
            size = self._file.size
            # Without a validator, only one response is known to be of one version.
            if self._file.serves_ranges and self._file.pinned:
                size = self._sizer.next_size(sum(map(len, self._missing)))
            gap = self._missing.popleft()
            if gap[size:]:
                self._missing.appendleft(gap[size:])
            self._extents.append(extent := _Extent(gap.start, gap[:size].stop))
            self._unfinished += 1
            return extent

    def _record(self, extent: _Extent, count: int, crc: int) -> None:
        extent.size, extent.crc = extent.size + count, crc
        self.size += count
        # The note is written along the way, because a kill leaves no time to write it.
        if self.size - self._noted_size >= _NOTE_EVERY_BYTES:
            self._write_note()

    def _write_note(self) -> None:
        note = _Note(extents=tuple((e.start, e.size, e.crc) for e in self._extents if e.size))
        self._note.with_suffix(".new").write_text(note.model_dump_json())
        self._note.with_suffix(".new").replace(self._note)
        self._noted_size = self.size

    def _leave(self, error: BaseException) -> None:
        """Leaves on disk what the next run may go on from."""
        if isinstance(error, LayerlineError) and error.reason == "ModelChanged":
            self._path.unlink()  # Some of its bytes may be the other file's.
            self._note.unlink(missing_ok=True)
        else:
            with contextlib.suppress(OSError):  # The disk may be full, and the last note still holds.
                self._write_note()

    def _sound_extents(self) -> list[_Extent]:
        """Returns the noted extents that still have their checksums, in order."""
        try:
            note, copy = _Note.model_validate_json(self._note.read_bytes()), OpenFile(self._path)
        except (FileNotFoundError, ValidationError, LayerlineError):
            return []
        sound = []
        for start, size, noted_crc in sorted(note.extents or [(0, note.size, note.crc)]):
            if not 0 <= start < start + size <= min(copy.size, self._file.size):
                continue
            crc = 0
            for chunk in copy.read(start, size):
                crc = zlib.crc32(chunk, crc)
            if crc == noted_crc:
                sound.append(_Extent(start, start + size, size, crc))
        return sound
