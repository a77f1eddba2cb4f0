"""Leases, by which each process that shares a cache protects its files and reserves room for them."""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import ValidationError

from layerline.record import Record
from layerline_shard.weights.disk_cache.block_checksums import names_table
from layerline_shard.weights.disk_cache.file_locks import is_named, opened, try_lock

Files = dict[str, int]  # maps names under the cache's folder to the files' full sizes
# This is long enough for the slowest shard to finish its prefetch too. The lease expires so that an abandoned
# rollout does not keep its room for ever.
_PREFETCH_LEASE_SECONDS = 3600.0


class _Lease(Record):
    """One process's lease as it is stored. `held` files are loaded, and `staged` ones are prefetched."""

    held: Files = {}
    staged: Files = {}
    staged_until: float | None = None

    @property
    def files(self) -> Files:
        return self.held | (self.staged if time.time() < (self.staged_until or math.inf) else {})

    @property
    def loaded_tables(self) -> Files:
        return {name: size for name, size in self.held.items() if names_table(name)}


class Leases:
    """Writes this process's lease, and reads those of the other processes.

    A lease is valid for as long as its process keeps the `.alive` file beside it locked.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = uuid.uuid4().hex
        self._own = _Lease()
        self._lock = threading.Lock()
        self._alive: int | None = None
        self._closing = contextlib.ExitStack()

    def holds(self, files: Collection[str]) -> bool:
        return all(name in self._own.held for name in files)

    def all_files(self, *, only_loaded_tables: bool = False) -> Files:
        """Returns the files of every valid lease.

        The caller must hold the cache's lock, because this deletes the leases of dead processes.
        """
        leases = [self._own]
        for alive_file in self._folder.glob("*.alive"):
            if alive_file.stem == self._name:
                continue
            with opened(alive_file) as file:
                if try_lock(file):
                    for suffix in (".json", ".new", ".alive"):
                        alive_file.with_suffix(suffix).unlink(missing_ok=True)
                    continue
            with contextlib.suppress(FileNotFoundError, ValidationError):
                leases.append(_Lease.model_validate_json(alive_file.with_suffix(".json").read_bytes()))
        files: Files = {}
        for lease in leases:
            files |= lease.loaded_tables if only_loaded_tables else lease.files
        return files

    def add(self, files: Files, *, staged: bool) -> None:
        """Adds `files` to this process's lease. The caller must hold the cache's lock."""
        with self._lock:
            alive_file = self._folder / f"{self._name}.alive"
            if self._alive is None or not is_named(self._alive, alive_file):
                self._folder.mkdir(exist_ok=True)
                self._closing.close()
                self._alive = None
                self._alive = self._closing.enter_context(opened(alive_file))
                try_lock(self._alive)
            if staged:
                self._change(staged=self._own.staged | files, staged_until=None)
            else:
                self._change(held=self._own.held | files)

    def hold_only(self, is_loaded: Callable[[str], bool]) -> None:
        """Drops the held files that are no longer loaded."""
        with self._lock:
            held, staged = self._own.held, self._own.staged
            self._change(
                held={name: size for name, size in held.items() if is_loaded(name)},
                # A prefetched file that has since been loaded is now protected only as a held one.
                staged={
                    name: size for name, size in staged.items() if not (name in held and is_loaded(name))
                },
            )

    def keep_prefetched_only(self, folders: tuple[str, ...]) -> None:
        """Drops the prefetched files that are outside the models' `folders`."""
        with self._lock:
            self._change(staged={n: size for n, size in self._own.staged.items() if n.startswith(folders)})

    def end_prefetch(self, files: Files, *, complete: bool) -> None:
        """Starts the expiry of the prefetched files, and drops `files` at once unless it is `complete`."""
        with self._lock:
            staged = self._own.staged
            if files.keys() <= staged.keys():  # otherwise a later prefetch has replaced this one
                self._change(
                    staged=staged if complete else {n: s for n, s in staged.items() if n not in files},
                    staged_until=time.time() + _PREFETCH_LEASE_SECONDS,
                )

    def close(self) -> None:
        with self._lock:
            self._closing.close()
            self._alive, self._own = None, _Lease()

    def _change(self, **fields: object) -> None:
        self._own = self._own.model_copy(update=fields)
        if self._alive is not None:
            # A failed write is ignored. A full disk must not stop a warm restart, and a mistaken eviction
            # costs only a fetch.
            with contextlib.suppress(OSError):
                temporary = self._folder / f"{self._name}.new"
                temporary.write_text(self._own.model_dump_json())
                temporary.replace(temporary.with_suffix(".json"))
