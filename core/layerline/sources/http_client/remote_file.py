"""Reads a file on an HTTP server by range, resuming a transfer that is cut off."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from time import sleep
from typing import TypeVar

from urllib3 import BaseHTTPResponse as Response

from layerline.errors import LayerlineError
from layerline.sources.http_client.transport import ANONYMOUS, Access, Unavailable, get, redacted

ResultT = TypeVar("ResultT")
UNKNOWN_SIZE = 1 << 62  # the size of a file that is sent without a length
RETRY_SECONDS = (0.2, 1.0, 4.0)  # the pauses between tries that bring no new byte
_CHUNK_BYTES = 128 << 10  # Each reuses the heap, with no page faults, and each connection holds a few.
_FIRST_BYTE = {"Range": "bytes=0-0"}
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,18})-\d+|\*)/(?:(\d{1,18})|\*)")


@dataclass(frozen=True)
class RemoteFile:
    """One version of a file on an HTTP server. Reading another version raises `ModelChanged`."""

    name: str
    url: str = field(repr=False)
    size: int
    validator: str = ""  # its ETag or Last-Modified
    immutable: bool = False  # a commit or a digest names the bytes
    serves_ranges: bool = True
    access: Access = field(default=ANONYMOUS, repr=False)
    redirects: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def pinned(self) -> bool:
        """Whether two responses are known to come from the same version of the file."""
        return self.immutable or bool(self.validator)

    def read(self, start: int, size: int, retry_seconds: Sequence[float] = RETRY_SECONDS) -> Iterator[bytes]:
        """Yields a range as it arrives, and raises `Unavailable` once the retries bring no new byte."""
        position, end = start, start + size
        pauses, sent = iter(retry_seconds), hashlib.sha256()
        # Under TLS a read of what has arrived brings only 16 KiB, which would hold back a fast link. A whole
        # chunk is lost if it is cut off, though, so a retry takes each byte as it comes.
        whole_chunks = self.url.startswith("https:")
        while position < end:
            try:
                if self.pinned:
                    chunks = self._transfer(position, end, whole_chunks)
                else:
                    chunks = self._past(
                        self._transfer(start, end, whole_chunks), position - start, sent.digest()
                    )
                for chunk in chunks:
                    # A file that is overwritten in mid-transfer still comes under its former validator.
                    if self.validator and position + len(chunk) == end:
                        with self._get(_FIRST_BYTE) as response:
                            self._check(response)
                    if not self.pinned:
                        sent.update(chunk)
                    position, pauses = position + len(chunk), iter(retry_seconds)
                    yield chunk
                return
            except Unavailable as error:
                _wait(error, pauses)
                whole_chunks = False

    def check(self) -> None:
        """Asks the origin itself for one byte, and raises `ModelChanged` if it now has another version."""
        with get(self.url, _FIRST_BYTE, self.access, targets={}) as response:
            self._check(response)

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[Response]:
        in_many_ranges = self.pinned and self.serves_ranges
        try:
            with get(self.url, headers, self.access, self.redirects if in_many_ranges else None) as response:
                yield response
        except LayerlineError:
            self.redirects.pop(self.url, None)  # The origin may name a better host or file next time.
            raise

    def _transfer(self, start: int, end: int, whole_chunks: bool) -> Iterator[bytes]:
        """Yields a range without retrying. A server that limits their length may need several responses."""
        while start < end:
            wanted = {"Range": f"bytes={start}-{end - 1}"} if self.size != UNKNOWN_SIZE else {}
            with self._get(wanted) as response:
                position, asked = self._check(response), start
                if position > start:
                    raise Unavailable(f"{redacted(self.url)} answered with another range than was asked for")
                read = response.read if whole_chunks else response.read1
                while position < end and (chunk := read(min(_CHUNK_BYTES, end - position))):
                    position += len(chunk)
                    if position > start:
                        chunk, start = chunk[start - position :], position
                        yield chunk
            if self.size == UNKNOWN_SIZE:
                return
            if start == asked or (start < end and not self.pinned):
                raise Unavailable(f"{redacted(self.url)} stopped in mid-transfer")

    def _past(self, chunks: Iterator[bytes], count: int, digest: bytes) -> Iterator[bytes]:
        """Skips the `count` bytes that were yielded before, and raises unless they still have `digest`.

        Without a validator, only the same first bytes show that a second response continues the first.
        """
        again = hashlib.sha256()
        for chunk in chunks:
            known, fresh = chunk[:count], chunk[count:]
            again.update(known)
            count -= len(known)
            if not count and again.digest() != digest:
                break
            if fresh:
                yield fresh
        if again.digest() != digest:
            raise self._changed()

    def _check(self, response: Response) -> int:
        """Returns where in the file the response starts, or raises if it is of another version."""
        start, size = _extent(self.url, response)
        if (
            response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            or (size != self.size and UNKNOWN_SIZE not in (size, self.size))
            or (self.validator and self.validator not in _validators(response))
        ):
            raise self._changed()
        return start

    def _changed(self) -> LayerlineError:
        return LayerlineError(
            "ModelChanged",
            f"{redacted(self.url)} has changed since it was first read; "
            "put the old file back, or name the new one by a URI or a digest of its own",
        )


def open_remote(name: str, url: str, access: Access = ANONYMOUS, *, immutable: bool = False) -> RemoteFile:
    """Finds a file's size and validator, and whether its server serves ranges.

    It asks for one byte, since a signed URL is good only for GET, and Accept-Ranges is often left out.
    """

    def probe() -> RemoteFile:
        with get(url, _FIRST_BYTE, access, targets={}) as response:
            validator = "" if immutable else next(iter(_validators(response)), "")
            size = _extent(url, response)[1]
            ranges = response.status != HTTPStatus.OK and size != UNKNOWN_SIZE
            return RemoteFile(name, url, size, validator, immutable, ranges, access)

    return with_retries(probe)


def with_retries(attempt: Callable[[], ResultT]) -> ResultT:
    """Calls `attempt` again after each `Unavailable`, a few times."""
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except Unavailable as error:
            _wait(error, pauses)


def _wait(error: Unavailable, pauses: Iterator[float]) -> None:
    if (pause := next(pauses, None)) is None:
        raise error
    sleep(max(pause, error.pause))


def _validators(response: Response) -> list[str]:
    """Returns the usable validators, the best first. A weak ETag does not vouch for bytes."""
    found = (response.headers.get(name, "") for name in ("ETag", "Last-Modified"))
    return [value for value in found if 0 < len(value) <= 128 and not value.startswith("W/")]


def _extent(url: str, response: Response) -> tuple[int, int]:
    """Returns where the response starts, and the size of the whole file."""
    if response.status == HTTPStatus.OK:
        return 0, UNKNOWN_SIZE if response.length_remaining is None else response.length_remaining
    if found := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        return int(found[1] or 0), int(found[2] or UNKNOWN_SIZE)
    if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return 0, 0
    raise Unavailable(f"{redacted(url)} answered with a range but did not say which")
