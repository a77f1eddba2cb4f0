"""Reads and writes the file that docs/architecture.md describes. Every version must stay readable."""

import asyncio
import hashlib
import re
import struct
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError

from layerline.errors import LayerlineError
from layerline.models.profile import kv_token_bytes
from layerline.protocol.model_location import KvType, WireType
from layerline.protocol.plan import PAGE_TOKENS
from layerline.record import Record
from layerline_coordinator.serving.served_model import ServedModel

VERSION = 1
_MAGIC = b"LAYERLKV"
_START = struct.Struct("<8sII")  # It holds the magic, the version and the header's length.
_DIGEST_BYTES = 32
_MAX_HEADER_BYTES = 128 << 20
_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_BYTES = 64 << 20
_FILE_DIGEST = re.compile(r"sha256:[0-9a-f]{64}$")


class Identity(Record):
    """All that decides what the KV of given tokens is, rounding aside."""

    weights: str
    key_type: KvType
    value_type: KvType
    wire_type: WireType
    long_rope: bool  # The context is long enough for LongRoPE's long factors.
    token_bytes: tuple[int, ...]  # Each layer has one entry.


class Header(Record):
    """The JSON at the start of the file, which says whose KV follows and in which blocks."""

    model: str  # Only error messages use it.
    identity: Identity
    tokens: Annotated[int, Field(ge=1)]
    block_tokens: Annotated[int, Field(ge=PAGE_TOKENS, multiple_of=PAGE_TOKENS)]
    messages: list[dict[str, Any]] | None = None  # A chat has them.

    def blocks(self) -> Iterator[tuple[int, range, int]]:
        """Yields each block's layer, positions and size in bytes, in the file's order."""
        for layer, size in enumerate(self.identity.token_bytes):
            for start in range(0, self.tokens, self.block_tokens):
                positions = range(start, min(start + self.block_tokens, self.tokens))
                yield layer, positions, size * len(positions)


def identity_of(served: ServedModel) -> Identity:
    plan, short = served.supervisor.directive.plan, served.model.profile.short_context
    options, digest = plan.model.options, _FILE_DIGEST.search(plan.model.weights)
    return Identity(
        weights=digest[0] if digest else plan.model.weights,  # A digest is the same wherever the file lies.
        key_type=options.key_type,
        value_type=options.value_type,
        wire_type=options.wire_type,
        long_rope=short is not None and plan.sizing.context > short,
        token_bytes=tuple(kv_token_bytes(kv, options) for kv in served.model.kv_shapes),
    )


def header_for(served: ServedModel, tokens: int, messages: list[dict[str, Any]] | None) -> Header:
    identity = identity_of(served)
    pages = max(1, _BLOCK_BYTES // (PAGE_TOKENS * max(identity.token_bytes)))
    return Header(
        model=served.model.name,
        identity=identity,
        tokens=tokens,
        block_tokens=pages * PAGE_TOKENS,
        messages=messages,
    )


class StateWriter:
    """Seals a file's pieces, in order, each with a digest of itself and of the digest before it."""

    def __init__(self, header: Header, tokens: list[int]) -> None:
        self._digest = b""
        text = header.model_dump_json().encode()
        self.opening = self.sealed(_START.pack(_MAGIC, VERSION, len(text)) + text)
        self.opening += self.sealed(np.array(tokens, "<u4").tobytes())
        self.size = len(self.opening) + sum(size + _DIGEST_BYTES for *_, size in header.blocks())

    def sealed(self, piece: bytes) -> bytes:
        self._digest = _chained(self._digest, piece)
        return piece + self._digest


class StateReader:
    """Reads a file, and returns nothing before checking it. Call `header`, `tokens` and `blocks` in turn."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = bytearray()
        self._digest = b""

    async def header(self) -> Header:
        if not await self._fill(_START.size) or not self._unread.startswith(_MAGIC):
            raise LayerlineError("InvalidState", "this is not a saved state")
        _, version, length = _START.unpack_from(self._unread)
        if version != VERSION:
            raise LayerlineError(
                "InvalidState", f"the saved state has version {version}, and this release reads {VERSION}"
            )
        if length > _MAX_HEADER_BYTES:
            raise _damaged("its header is too long")
        try:
            header = Header.model_validate_json((await self._piece(_START.size + length))[_START.size :])
        except ValidationError:
            raise _damaged("its header cannot be read") from None
        if header.block_tokens * max(header.identity.token_bytes, default=0) > _MAX_BLOCK_BYTES:
            raise _damaged("its blocks are too large")
        return header

    async def tokens(self, header: Header) -> list[int]:
        return list(map(int, np.frombuffer(await self._piece(4 * header.tokens), "<u4")))

    async def blocks(self, header: Header) -> AsyncIterator[bytes]:
        for *_, size in header.blocks():
            yield await self._piece(size)
        if await self._fill(1):
            raise _damaged("it goes on past its end")

    async def _piece(self, size: int) -> bytes:
        if not await self._fill(size + _DIGEST_BYTES):
            raise _damaged("it is cut short")
        piece, digest = bytes(self._unread[:size]), bytes(self._unread[size : size + _DIGEST_BYTES])
        del self._unread[: size + _DIGEST_BYTES]
        if digest != await asyncio.to_thread(_chained, self._digest, piece):
            raise _damaged("a checksum is wrong")
        self._digest = digest
        return piece

    async def _fill(self, size: int) -> bool:
        """Reads until `size` bytes are buffered, and returns False if the file ends first."""
        while len(self._unread) < size and (chunk := await anext(self._chunks, None)) is not None:
            self._unread += chunk
        return len(self._unread) >= size


def _chained(before: bytes, piece: bytes) -> bytes:
    digest = hashlib.sha256(before)
    digest.update(piece)
    return digest.digest()


def _damaged(how: str) -> LayerlineError:
    return LayerlineError("InvalidState", f"the saved state is damaged: {how}")
