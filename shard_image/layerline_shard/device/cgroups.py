"""Reads the memory and CPU limits that a container puts on this process, under cgroup v1 or v2."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MemoryLimit:
    """One cgroup's memory limit and usage, in bytes."""

    folder: Path
    limit: int
    used: int  # excludes the page cache, which the kernel gives up on demand


@dataclass(frozen=True)
class CpuQuota:
    """One cgroup's CPU limit."""

    folder: Path
    cores: float


class Cgroups:
    """Reads the limits of this process's cgroup and its ancestors, from the file system at `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def memory(self, request: int = 0) -> MemoryLimit | None:
        """Returns the memory limit that has the least room left, or None if there is no limit.

        The pod's memory `request` counts as one more limit on this process's own cgroup, because memory
        beyond it may go to another pod.
        """
        folders = [folder for folder in self._folders("memory") if (folder / "memory.stat").exists()]
        limits = [MemoryLimit(own, request, _used(own)) for own in folders[:1] if request]
        for folder in folders:
            limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
            if limit and limit[0] != "max":
                limits.append(MemoryLimit(folder, int(limit[0]), _used(folder)))
        return min(limits, key=lambda memory: memory.limit - memory.used, default=None)

    def cpu(self) -> CpuQuota | None:
        """Returns the lowest CPU limit, or None if there is none."""
        quotas = []
        for folder in self._folders("cpu"):
            words = _words(folder / "cpu.max") or [
                *_words(folder / "cpu.cfs_quota_us"),
                *_words(folder / "cpu.cfs_period_us"),
            ]
            if words and words[0] not in ("max", "-1"):
                quotas.append(CpuQuota(folder, int(words[0]) / int(words[1])))
        return min(quotas, key=lambda quota: quota.cores, default=None)

    def _folders(self, controller: str) -> Iterator[Path]:
        """Yields the folders of this process's cgroup and of its ancestors.

        A container may see its own cgroup as the mount's root. Some folders then do not exist, and read as
        empty.
        """
        entries = [line.split(":", 2) for line in _text(self._root / "proc/self/cgroup").splitlines()]
        own = [(controller, path) for _, names, path in entries if controller in names.split(",")]
        for mount, path in own or [("", path) for _, names, path in entries if not names]:
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield self._root / "sys/fs/cgroup" / mount / folder


def _used(folder: Path) -> int:
    words = _words(folder / "memory.stat")
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    keys = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
    return sum(stat.get(key, 0) for key in keys)


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _words(path: Path) -> list[str]:
    return _text(path).split()
