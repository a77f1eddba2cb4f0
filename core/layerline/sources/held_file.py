"""A local GGUF, held open and known by its digest, so that a change to it cannot go unnoticed."""

import contextlib
import hashlib
import os
import stat
import threading
from pathlib import Path
from typing import BinaryIO

from layerline.errors import LayerlineError
from layerline.gguf_header import Header, read_header
from layerline.sources.cache import cache_folder
from layerline.sources.status import OnProgress

_HASH_CHUNK = 4 << 20


def open_gguf(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise LayerlineError("ModelNotFound", f"{path} is not a file; name a .gguf file")
        return path.open("rb")
    except OSError as error:
        raise LayerlineError("ModelNotFound", f"cannot read {path}: {error.strerror}") from None


def read_file_header(path: Path, *, vocabulary: bool) -> Header:
    with open_gguf(path) as file:
        return read_header(file, os.fstat(file.fileno()).st_size, vocabulary=vocabulary)


class HeldFile:
    """Replacing the file by a rename is harmless, since the old bytes stay open."""

    def __init__(self, path: Path, progress: OnProgress) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.file = open_gguf(path)
        self._stamp = self._read_stamp()
        self.size = os.fstat(self.file.fileno()).st_size
        self._refused_stamp: str | None = None
        self.digest = self._digest(progress)

    def check(self) -> None:
        with self._lock:
            stamp = self._read_stamp()
            # Losing its name changes only a file's ctime, and then nobody can open it to write.
            unnamed = os.fstat(self.file.fileno()).st_nlink == 0
            if stamp == self._stamp or (
                unnamed and stamp.rpartition("-")[0] == self._stamp.rpartition("-")[0]
            ):
                return
            if stamp == self._refused_stamp or self._digest(lambda *_: None) != self.digest:
                self._refused_stamp = stamp
                raise changed(self._path, self.digest)
            self._stamp = stamp

    def _read_stamp(self) -> str:
        info = os.fstat(self.file.fileno())
        # ctime too, because `cp -p` and rsync put mtime back.
        return f"{info.st_dev}-{info.st_ino}-{info.st_size}-{info.st_mtime_ns}-{info.st_ctime_ns}"

    def _digest(self, progress: OnProgress) -> str:
        stamp = self._read_stamp()
        note = cache_folder("digests") / stamp
        with contextlib.suppress(OSError):
            if (known := note.read_text()).endswith("\n"):
                return known.strip()
        sha, done = hashlib.sha256(), 0
        while chunk := os.pread(self.file.fileno(), _HASH_CHUNK, done):
            sha.update(chunk)
            done += len(chunk)
            progress("Hashing", done, self.size)
        if self._read_stamp() != stamp:
            raise LayerlineError("ModelChanged", f"{self._path} is still being written")
        digest = f"sha256:{sha.hexdigest()}"
        with contextlib.suppress(OSError):  # the note only saves time
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest + "\n")
        return digest


def changed(path: Path, digest: str) -> LayerlineError:
    return LayerlineError(
        "ModelChanged",
        f"{path} was overwritten and is no longer {digest[:19]}; "
        "put the old file back, or give the new one a name of its own and use that",
    )
