"""Writes the files of `layerline run` atomically, and never lets more people read one than before."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from layerline.errors import LayerlineError

_ACL = "system.posix_acl_access"


def check_writable(path: Path) -> None:
    with _writing(path):
        tempfile.TemporaryFile(dir=_target_of(path).parent).close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only once it is whole.

    The new file is private while it is written. It stays so unless the old one let others in.
    """
    with _writing(path):
        target = _target_of(path)
        descriptor, partial = tempfile.mkstemp(".partial", ".layerline-", target.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                if target.exists():
                    _copy_access(target, descriptor)
            Path(partial).replace(target)
        finally:
            Path(partial).unlink(missing_ok=True)


def _target_of(path: Path) -> Path:
    """Follows links, but only where the kernel would: it may refuse one that a stranger left in /tmp."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise LayerlineError("InvalidSpec", f"cannot write {path}: it is not a plain file")
    return path.resolve()


def _copy_access(old: Path, new: int) -> None:
    """Lets nobody read the new file who could not read the old one."""
    status = old.stat()
    with suppress(OSError):  # Only root may give a file away.
        os.fchown(new, status.st_uid, -1)
    with suppress(OSError):  # The folder may have handed down no access list.
        os.removexattr(new, _ACL)
    # With another group the same mode would let other people in, so the file then stays private.
    with suppress(OSError):
        os.fchown(new, -1, status.st_gid)
        if _has_acl(old):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
        os.fchmod(new, status.st_mode & 0o777)


def _has_acl(path: Path) -> bool:
    try:
        return _ACL in os.listxattr(path)
    except OSError:  # Its file system has no access lists.
        return False


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a message that names the file."""
    try:
        yield
    except BrokenPipeError:  # It comes from standard output, and not from this file.
        raise
    except OSError as error:
        raise LayerlineError("InvalidSpec", f"cannot write {path}: {error.strerror}") from None
