"""Measures the room that a shard has for tables, and gives it a file for one if it has no disk cache."""

import os
import tempfile
import threading
import time
import weakref
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.protocol.shard_state import Disk
from layerline.quantity import format_bytes
from layerline.sources.disk.cache_folder import cache_folder, writing
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry, Flusher
from layerline_shard.weights.disk_cache.eviction import DISK_FULL, free_bytes, written_bytes
from layerline_shard.weights.disk_cache.file_locks import OpenFile
from layerline_shard.weights.disk_cache.partial_file import BlockWriter
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.remote_tensors import Write
from layerline_shard.weights.spans import Span

_KEEP_FREE_PERCENT = 5
_MEASURE_EVERY_SECONDS = 15.0
_FIRST_WAIT_SECONDS = 0.2
_temporary_tables = weakref.WeakSet["TemporaryTable"]()


class TemporaryTable(OpenFile):
    """A nameless file for a table, which the kernel frees however the process ends.

    `written` lists the spans that are in it, so that a load's next attempt can go on from there.
    """

    def __init__(self, entry: CacheEntry) -> None:
        self._entry, self._folder = entry, cache_folder("mapped")
        self.written: list[Span] = []
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            if (free := _free_bytes(self._folder)) < entry.file_size:
                raise LayerlineError(
                    DISK_FULL,
                    f"an n-gram table takes {format_bytes(entry.file_size)} of disk, and {self._folder} has "
                    f"{format_bytes(free)}; free some space, or give the shard a disk cache that is larger",
                )
            with tempfile.TemporaryFile(dir=self._folder) as file:
                super().__init__(os.dup(file.fileno()))
        _temporary_tables.add(self)

    def writer(self) -> Write:
        """Returns a function for one attempt to fetch the table."""
        blocks = BlockWriter(os.dup(self.descriptor), self._entry, Flusher())

        def write(_: TensorInfo, start: int, data: memoryview) -> None:
            with writing(self._folder):
                blocks.write(start, data)

        return write


class TableRoom:
    """Measures the room now and then, in a thread, so that a slow disk holds up no heartbeat."""

    def __init__(self, cache: DiskCache | None, machine: str) -> None:
        self._cache, self._machine = cache, machine
        self._disk: Disk | None = None
        self._due = 0.0

    def latest(self) -> Disk | None:
        if time.monotonic() >= self._due:
            self._due = float("inf")
            thread = threading.Thread(target=self._measure, daemon=True)
            thread.start()
            thread.join(0 if self._disk else _FIRST_WAIT_SECONDS)
        return self._disk

    def _measure(self) -> None:
        disk = Disk(pool="", room=0)
        try:
            folder, room, held = self._cache.room_for_tables() if self._cache else _room_without_cache()
            if os.access(folder, os.W_OK):
                disk = Disk(pool=f"{self._machine}/{folder.stat().st_dev}", room=room, held=held)
        except OSError:
            pass
        except RuntimeError:  # A load opened a table while they were being listed.
            self._due = 0.0
            return
        self._disk, self._due = disk, time.monotonic() + _MEASURE_EVERY_SECONDS


def _room_without_cache() -> tuple[Path, int, int]:
    wanted = cache_folder("mapped").absolute()
    if REQUEST_VARIABLE in os.environ:  # A pod has no cache only if its spec keeps nothing on disk.
        return wanted, 0, 0
    folder = next(folder for folder in (wanted, *wanted.parents) if folder.exists())
    held = sum(written_bytes(os.fstat(table.descriptor)) for table in [*_temporary_tables])
    return folder, _free_bytes(folder) + held, held


def _free_bytes(folder: Path) -> int:
    return max(0, free_bytes(folder, _KEEP_FREE_PERCENT))
