"""What each process that shares a cache needs to stay, or has been promised room for."""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import ValidationError

from layerline.record import Record
from layerline_shard.weights.disk_cache.file_locks import is_named, opened, try_lock

Files = dict[str, int]  # names under the cache's folder, and their full sizes
# Long enough for the slowest shard to stage too. A rollout that was given up must not keep its room for ever.
_PREFETCH_LEASE_SECONDS = 3600.0


class _Lease(Record):
    held: Files = {}
    staged: Files = {}
    staged_until: float | None = None

    @property
    def files(self) -> Files:
        return self.held | (self.staged if time.time() < (self.staged_until or math.inf) else {})


class Leases:
    """A lease counts for as long as its process keeps a file beside it locked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = uuid.uuid4().hex
        self._own = _Lease()
        self._changing = threading.Lock()
        self._alive: int | None = None
        self._closing = contextlib.ExitStack()

    def holds(self, files: Collection[str]) -> bool:
        return all(name in self._own.held for name in files)

    def all_files(self) -> Files:
        """Only under the cache's lock, since it clears away the leases of the dead."""
        files = self._own.files
        for sign in self._folder.glob("*.alive"):
            if sign.stem == self._name:
                continue
            with opened(sign) as file:
                if try_lock(file):
                    for suffix in (".json", ".new", ".alive"):
                        sign.with_suffix(suffix).unlink(missing_ok=True)
                    continue
            with contextlib.suppress(FileNotFoundError, ValidationError):
                files |= _Lease.model_validate_json(sign.with_suffix(".json").read_bytes()).files
        return files

    def add(self, files: Files, *, staged: bool) -> None:
        """Only under the cache's lock."""
        with self._changing:
            sign = self._folder / f"{self._name}.alive"
            if self._alive is None or not is_named(self._alive, sign):
                self._folder.mkdir(exist_ok=True)
                self._closing.close()
                self._alive = None
                self._alive = self._closing.enter_context(opened(sign))
                try_lock(self._alive)
            if staged:
                self._change(staged=self._own.staged | files, staged_until=None)
            else:
                self._change(held=self._own.held | files)

    def hold_only(self, is_loaded: Callable[[str], bool]) -> None:
        with self._changing:
            held, staged = self._own.held, self._own.staged
            self._change(
                held={name: size for name, size in held.items() if is_loaded(name)},
                # What has been loaded since it was staged now stays or goes with the rest of what is loaded.
                staged={
                    name: size for name, size in staged.items() if not (name in held and is_loaded(name))
                },
            )

    def keep_prefetched_only(self, folders: tuple[str, ...]) -> None:
        with self._changing:
            self._change(staged={n: size for n, size in self._own.staged.items() if n.startswith(folders)})

    def end_prefetch(self, files: Files, *, complete: bool) -> None:
        with self._changing:
            staged = self._own.staged
            if files.keys() <= staged.keys():  # or else a later model has taken its place
                self._change(
                    staged=staged if complete else {n: s for n, s in staged.items() if n not in files},
                    staged_until=time.time() + _PREFETCH_LEASE_SECONDS,
                )

    def close(self) -> None:
        with self._changing:
            self._closing.close()
            self._alive, self._own = None, _Lease()

    def _change(self, **fields: object) -> None:
        self._own = self._own.model_copy(update=fields)
        if self._alive is not None:
            # A full disk must not stop a warm restart, and an eviction by mistake costs only a fetch.
            with contextlib.suppress(OSError):
                draft = self._folder / f"{self._name}.new"
                draft.write_text(self._own.model_dump_json())
                draft.replace(draft.with_suffix(".json"))
