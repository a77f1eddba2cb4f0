"""A local GGUF, held open and known by its digest, so that a change to it cannot go unnoticed."""

import contextlib
import hashlib
import os
import re
import stat
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.models.gguf_header import Header
from layerline.protocol.model_location import LocalPart
from layerline.sources.disk.cache_folder import cache_folder
from layerline.sources.split_gguf import part_names, read_headers
from layerline.sources.status import OnProgress

_CHUNK_BYTES = 1 << 20


def _open(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise LayerlineError("ModelNotFound", f"{path} is not a file; name a file")
        return path.open("rb")
    except OSError as error:
        raise LayerlineError("ModelNotFound", f"cannot read {path}: {error.strerror}") from None


class OpenFile:
    """A file that stays open for reading by range, so that replacing it by a rename is harmless."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.file = _open(path)
        weakref.finalize(self, self.file.close)
        self.size = os.fstat(self.file.fileno()).st_size

    def read(self, start: int, size: int) -> Iterator[bytes]:
        for offset in range(start, start + size, _CHUNK_BYTES):
            try:
                yield os.pread(self.file.fileno(), min(_CHUNK_BYTES, start + size - offset), offset)
            except OSError as error:
                raise LayerlineError(
                    SOURCE_UNAVAILABLE, f"cannot read {self.path}: {error.strerror}"
                ) from None

    def read_stamp(self) -> str:
        """Returns a string that changes whenever the file is written to."""
        info = os.fstat(self.file.fileno())
        # It includes ctime, because `cp -p` and rsync put mtime back.
        return f"{info.st_dev}-{info.st_ino}-{info.st_size}-{info.st_mtime_ns}-{info.st_ctime_ns}"

    def is_untouched_since(self, earlier: str) -> bool:
        """Tells whether the file cannot have been written to since it had the `earlier` stamp."""
        stamp = self.read_stamp()
        # Losing its name changes only a file's ctime, and then nobody can open it to write.
        unnamed = os.fstat(self.file.fileno()).st_nlink == 0
        return stamp == earlier or (unnamed and stamp.rpartition("-")[0] == earlier.rpartition("-")[0])


def noted_digests(file: OpenFile) -> set[str]:
    """Returns every digest that was ever noted for a file of this inode and size."""
    notes = cache_folder("digests").glob(f"{file.read_stamp().rsplit('-', 2)[0]}-*")
    return set(filter(None, map(_read_note, notes)))


def _read_note(note: Path) -> str | None:
    with contextlib.suppress(OSError):
        if re.fullmatch(rb"sha256:[0-9a-f]{64}\n", text := note.read_bytes()):
            return text.decode().strip()
    return None


def open_parts(path: Path) -> list[OpenFile]:
    return [OpenFile(path.parent / name) for name in part_names(path.name)]


def read_file_header(path: Path, *, vocabulary: bool) -> Header:
    return read_headers(open_parts(path), vocabulary=vocabulary)[0]


class HashedFile(OpenFile):
    """An open file that is known by its SHA-256, and yields no byte once its contents have changed."""

    validator = ""  # The ETag that it is served under, if its revision does not name its very bytes.

    def __init__(self, path: Path, progress: OnProgress) -> None:
        super().__init__(path)
        self._lock = threading.Lock()
        self._stamp = self.read_stamp()
        self._refused_stamp: str | None = None
        self.digest = self._digest(progress)

    def read(self, start: int, size: int) -> Iterator[bytes]:
        for chunk in super().read(start, size):
            self.check()  # Checking after the read keeps any byte of a newer file from getting out.
            yield chunk

    def check(self) -> None:
        """Raises `ModelChanged` if the contents differ. It hashes the file again only if it was touched."""
        with self._lock:
            stamp = self.read_stamp()
            if self.is_untouched_since(self._stamp):
                return
            if stamp == self._refused_stamp or self._digest(lambda *_: None) != self.digest:
                self._refused_stamp = stamp
                raise _overwritten(self.path, self.digest)
            self._stamp = stamp

    @property
    def local_part(self) -> LocalPart:
        return LocalPart(path=str(self.path.absolute()), stamp=self._stamp)

    def _digest(self, progress: OnProgress) -> str:
        """Returns the SHA-256, from a note in the cache if the file's stamp has one."""
        stamp = self.read_stamp()
        note = cache_folder("digests") / stamp
        if known := _read_note(note):
            return known
        sha, done = hashlib.sha256(), 0
        for chunk in super().read(0, os.fstat(self.file.fileno()).st_size):
            sha.update(chunk)
            done += len(chunk)
            progress("Hashing", done, self.size)
        if self.read_stamp() != stamp:
            raise LayerlineError("ModelChanged", f"{self.path} is still being written")
        digest = f"sha256:{sha.hexdigest()}"
        with contextlib.suppress(OSError):  # The note only saves time.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest + "\n")
        return digest


def _overwritten(path: Path, digest: str) -> LayerlineError:
    return LayerlineError(
        "ModelChanged",
        f"{path} was overwritten and is no longer {digest[:19]}; "
        "put the old file back, or give the new one a name of its own and use that",
    )
