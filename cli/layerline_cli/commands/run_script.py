"""What `layerline run` is to do, and the files that it writes."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from layerline.errors import LayerlineError

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class RunScript:
    prompt: str | None
    raw: bool
    system: str | None
    think: bool | None
    load_state: Path | None
    save_state: Path | None
    dump_logits: Path | None
    dump_logprobs: Path | None

    @property
    def reasoning_effort(self) -> str | None:
        return None if self.think is None else "medium" if self.think else "none"

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.save_state, self.dump_logits, self.dump_logprobs) if path]

    def check(self, *, top_k_given: bool) -> None:
        require_utf8(self.prompt or "", "the prompt")
        require_utf8(self.system or "", "--system")
        written = [os.path.realpath(path) for path in self.outputs]
        dumps, loaded = self.dump_logits or self.dump_logprobs, self.load_state
        faults = {
            "--system and --think need the chat template, which --raw skips": self.raw
            and (self.system is not None or self.think is not None),
            "--system cannot change a conversation from --load-state": loaded and self.system is not None,
            "--dump-logits and --dump-logprobs describe one answer, so they need -p": dumps
            and self.prompt is None,
            "--logprobs-top-k needs --dump-logprobs": top_k_given and not self.dump_logprobs,
            "two of the files to write are the same": len(set(written)) < len(written),
            f"cannot read {loaded}: there is no such file": loaded and not loaded.exists(),
        }
        for message, found in faults.items():
            if found:
                raise LayerlineError("InvalidSpec", message)


def require_utf8(text: str, origin: str) -> str:
    """Python hands on the bytes that it cannot decode as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LayerlineError("InvalidRequest", f"{origin} is not UTF-8 text; save it as UTF-8") from None
    return text


def check_writable(path: Path) -> None:
    with _writing(path):
        tempfile.TemporaryFile(dir=_target_of(path).parent).close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file stays as it is unless the new one is whole.

    The new one is private while it is written. It stays so unless the old one let others in.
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
    with suppress(OSError):  # only root may give a file away
        os.fchown(new, status.st_uid, -1)
    with suppress(OSError):  # the folder may have handed down no list
        os.removexattr(new, _ACL)
    with suppress(OSError):  # with another group the same mode would let other people in, so it stays private
        os.fchown(new, -1, status.st_gid)
        if _has_acl(old):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
        os.fchmod(new, status.st_mode & 0o777)


def _has_acl(path: Path) -> bool:
    try:
        return _ACL in os.listxattr(path)
    except OSError:  # its file system has no such lists
        return False


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # that is standard output
        raise
    except OSError as error:
        raise LayerlineError("InvalidSpec", f"cannot write {path}: {error.strerror}") from None
