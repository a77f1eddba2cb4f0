"""Where downloads, conversions and digests are kept between runs, and whether there is room."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.quantity import format_bytes
from layerline.sources.options import SourceOptions

_LAYOUT_VERSION = "v1"


def cache_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerline"
    return Path(os.environ.get("LAYERLINE_CACHE_DIR") or base)


def cache_folder(kind: str) -> Path:
    return cache_root() / _LAYOUT_VERSION / kind


def require_space(needs: Mapping[Path, int], options: SourceOptions, purpose: str, used: int = 0) -> None:
    """Raises `DiskFull` unless there is room for `needs`, which has bytes by folder.

    Folders on one file system share its space. All share the limit, of which `used` bytes are taken already.
    """
    limit = options.disk_limit and options.disk_limit - used
    if limit is not None and (total := sum(needs.values())) > limit:
        raise _full(f"{purpose} takes {format_bytes(total)} of disk, and the limit is {format_bytes(limit)}")
    for folder in needs:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    for folder in needs:
        needed = sum(size for other, size in needs.items() if other.stat().st_dev == folder.stat().st_dev)
        disk = shutil.disk_usage(folder)
        margin = (disk.used + disk.free) * options.disk_keep_free // 100
        if needed > (free := max(0, disk.free - margin)):
            raise _full(
                f"{purpose} takes {format_bytes(needed)} of disk, and {folder} has {format_bytes(free)}"
                + (f" beyond the {options.disk_keep_free}% that is left free" if margin else "")
            )


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns an `OSError` from writing to `folder` into a `LayerlineError`."""
    try:
        yield
    except OSError as error:
        reason = "DiskFull" if is_full(error) else SOURCE_UNAVAILABLE
        raise LayerlineError(reason, f"cannot write to {folder}: {error.strerror}") from None


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _full(message: str) -> LayerlineError:
    return LayerlineError("DiskFull", message)
