"""Makes room in the cache before anything is fetched, by evicting the least recently used files."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.quantity import format_bytes
from layerline_shard.weights.disk_cache.block_checksums import names_table
from layerline_shard.weights.disk_cache.leases import Files

DISK_FULL = "DiskFull"
HEADER = "header"
UNFINISHED = ".part"
_DISK_BLOCK_BYTES = 4096
_HEADER_ROOM_BYTES = 4 << 20  # A model's header is cached beside its tables.


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def free_bytes(folder: Path, keep_free_percent: int) -> int:
    """Returns how many bytes may be written before the disk's free share is reached."""
    disk = shutil.disk_usage(folder)
    return disk.free - (disk.used + disk.free) * keep_free_percent // 100


def written_bytes(info: os.stat_result) -> int:
    """Returns about how much of an unfinished file is written, since it may have gaps."""
    return min(info.st_size, info.st_blocks * 512)


@dataclass(frozen=True)
class _StoredFile:
    """A file that is in the cache now, whether finished or not."""

    path: Path
    name: str  # the name that it has once it is finished
    size: int
    used_at: int


@dataclass(frozen=True)
class Evictor:
    """Keeps the folder `models` under its size `limit`, and keeps a share of its disk free.

    The caller must hold the cache's lock while it evicts.
    """

    models: Path
    limit: int | None
    keep_free_percent: int

    def disk_room(self) -> int:
        return free_bytes(self.models, self.keep_free_percent)

    def room_for_tables(self, deleted: int) -> int:
        """Returns how many bytes would fit if all else were evicted, and at least its tables' size.

        Tables of `deleted` bytes have lost their names, and take the disk for as long as they are in use.
        """
        stored = self._stored()
        tables = deleted + sum(file.size for file in stored if names_table(file.name))
        room = self.disk_room() + deleted + sum(file.size for file in stored)
        room = room if self.limit is None else min(room, self.limit)
        return max(room - _HEADER_ROOM_BYTES, tables)

    def make_room(self, wanted: Files, promised: Files) -> None:
        """Evicts until both the `wanted` files and those `promised` to leases fit, and evicts none of them.

        Raises `DISK_FULL` if that is impossible and some of `wanted` is still to be fetched.
        """
        stored, spared = self._stored(), promised | wanted
        present = {file.name: file.size for file in sorted(stored, key=lambda file: file.size)}
        lacking = {name: max(0, _on_disk(size) - present.get(name, 0)) for name, size in spared.items()}
        needed = sum(lacking[name] for name in wanted)
        disk_room = room = self.disk_room()
        if self.limit is not None:
            room = min(room, self.limit - sum(file.size for file in stored))
        if (short := self._evict(sum(lacking.values()) - room, stored, spared)) and needed:
            raise self.disk_full_error(needed, max(0, needed - short), by_limit=room < disk_room)

    def free_disk(self, size: int, promised: Files) -> None:
        """Evicts until the disk has room for `size` bytes, whatever the limit. Raises `DISK_FULL` if not."""
        if short := self._evict(size - self.disk_room(), self._stored(), promised):
            raise self.disk_full_error(size, max(0, size - short))

    def _evict(self, excess: int, stored: list[_StoredFile], spared: Files) -> int:
        """Frees `excess` bytes and returns 0. If it cannot, it frees nothing and returns the shortfall."""
        if excess <= 0:
            return 0
        models_in_use = {name.partition("/")[0] for name in spared}
        idle = [
            file
            for file in stored
            if file.name not in spared
            and not (file.path.name == HEADER and file.path.parent.name in models_in_use)
        ]
        if (short := excess - sum(file.size for file in idle)) > 0:
            return short
        for file in sorted(idle, key=lambda file: (file.path.name == HEADER, file.used_at)):
            file.path.unlink(missing_ok=True)
            excess -= file.size
            if excess <= 0:
                break
        self._remove_emptied({file.path.parent for file in idle} - {self.models / m for m in models_in_use})
        return 0

    def disk_full_error(self, needed: int, free: int, *, by_limit: bool = False) -> LayerlineError:
        if by_limit and self.limit is not None:
            cause = (
                f"under its size limit of {format_bytes(self.limit)}; raise cache.storage.size (--cache-size)"
            )
        else:
            margin = f" beyond the {self.keep_free_percent}% that is left alone" * bool(
                self.keep_free_percent
            )
            cause = (
                f"on the disk of {self.models.parents[2]}{margin}; free some space, or use a larger volume"
            )
        return LayerlineError(
            DISK_FULL,
            f"a shard's cache needs {format_bytes(needed)} more, and {format_bytes(free)} is free {cause}",
        )

    def _stored(self) -> list[_StoredFile]:
        files = []
        for folder in os.scandir(self.models):
            if not folder.is_dir(follow_symlinks=False):
                continue
            for file in os.scandir(folder):
                # A file that vanishes here has just been finished and renamed, and its lease counts it.
                with contextlib.suppress(FileNotFoundError):
                    info, name = file.stat(follow_symlinks=False), file.name.removesuffix(UNFINISHED)
                    size = _on_disk(info.st_size if name == file.name else written_bytes(info))
                    files.append(_StoredFile(Path(file), f"{folder.name}/{name}", size, info.st_mtime_ns))
        return files

    @staticmethod
    def _remove_emptied(folders: set[Path]) -> None:
        """Removes each of the models' `folders` that has no tensor left."""
        for folder in folders:
            if all(path.name == HEADER for path in folder.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)
