"""Reads and writes the file that docs/architecture.md describes. Every version must stay readable."""

import asyncio
import hashlib
import re
import struct
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheId, CacheSpec
from layerline.models.features import KvShape, StateShape
from layerline.models.profile import cache_row_bytes
from layerline.protocol.model_location import KvType, WireType
from layerline.protocol.plan import PAGE_TOKENS
from layerline.record import Record
from layerline_coordinator.serving.saved_state.tensor_parallel import saved_state_values
from layerline_coordinator.serving.served_model import ServedModel

VERSION = 3  # the latest
_MAGIC = b"LAYERLKV"
_START = struct.Struct("<8sII")  # It holds the magic, the version and the header's length.
_DIGEST_BYTES = 32
_MAX_HEADER_BYTES = 128 << 20
_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_BYTES = 64 << 20
_FILE_DIGEST = re.compile(r"sha256:[0-9a-f]{64}$")
_ADDED_AFTER: dict[int, dict[str, Any]] = {
    1: {"cached_tokens": True, "first_positions": True, "identity": {"state_bytes", "ratios"}},
    2: {"identity": {"ratios"}},
}
_PageBoundary = Annotated[int, Field(ge=0, multiple_of=PAGE_TOKENS)]


class Identity(Record):
    """All that decides what the cache of given tokens is, rounding aside."""

    weights: str
    key_type: KvType
    value_type: KvType
    wire_type: WireType
    long_rope: bool  # The context is long enough for LongRoPE's long factors.
    token_bytes: tuple[int, ...]  # Each section has the size of a row of its KV here, or 0 if it has none.
    state_bytes: tuple[int, ...] = ()  # It has an entry for each section, if any is recurrent.
    # It has each section's tokens in a row, unless all are 1 and no layer has several caches.
    ratios: tuple[Annotated[int, Field(ge=1)], ...] = ()


class Section(NamedTuple):
    """A part of a file, which is for one cache. A layer that owns none has an empty one."""

    cache: CacheId
    spec: CacheSpec | None


class Block(NamedTuple):
    """Describes one piece of a section: its KV at `positions`, or its state after them."""

    section: int
    positions: range
    size: int  # in bytes
    is_state: bool = False


class Header(Record):
    """The JSON at the start of the file, which says whose cache follows and in which blocks."""

    model: str  # Only error messages use it.
    identity: Identity
    tokens: Annotated[int, Field(ge=1)]
    block_tokens: Annotated[int, Field(ge=PAGE_TOKENS, multiple_of=PAGE_TOKENS)]
    messages: list[dict[str, Any]] | None = None  # A chat has them.
    # The cache stops after so many tokens, if it is not of all.
    cached_tokens: _PageBoundary | None = None
    # Each section's KV starts at its entry, if any starts later than position 0.
    first_positions: tuple[_PageBoundary, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        lists = self.first_positions, self.identity.state_bytes, self.identity.ratios
        if not set(map(len, lists)) <= {0, len(self.identity.token_bytes)}:
            raise ValueError("a list does not have an entry for each section")
        if not max(self.first_positions, default=0) <= self.end <= self.tokens:
            raise ValueError("the cache is for positions that have no tokens")
        return self

    @property
    def end(self) -> int:
        """The position at which every cache stops."""
        return self.tokens if self.cached_tokens is None else self.cached_tokens

    @property
    def version(self) -> int:
        """The lowest version that can express this file, so that older releases read what they can."""
        plain = self.cached_tokens is None and not self.first_positions and all(self.identity.token_bytes)
        return 3 if self.identity.ratios else 1 if plain else 2

    def start_of(self, section: int) -> int:
        return self.first_positions[section] if self.first_positions else 0

    def bytes_of(self, section: int, positions: range) -> int:
        """Returns the size of a section's rows that end at those positions, or that of its state."""
        if self._is_state(section):
            return self.identity.state_bytes[section] * bool(positions)
        ratio = self.identity.ratios[section] if self.identity.ratios else 1
        return self.identity.token_bytes[section] * (positions.stop // ratio - positions.start // ratio)

    def blocks(self) -> Iterator[Block]:
        """Yields the blocks in the file's order."""
        for section, token_bytes in enumerate(self.identity.token_bytes if self.end else ()):
            if self._is_state(section):
                yield Block(section, range(self.end), self.identity.state_bytes[section], is_state=True)
            elif token_bytes:
                run = self._run_tokens(section)
                for start in range(self.start_of(section), self.end, run):
                    positions = range(start, min(start + run, self.end))
                    yield Block(section, positions, self.bytes_of(section, positions))

    def _run_tokens(self, section: int) -> int:
        """Returns the tokens in a section's blocks. Each costs a round trip, so small rows get more."""
        sizes, ratios = self.identity.token_bytes, self.identity.ratios
        return self.block_tokens * (ratios[section] * (max(sizes) // sizes[section]) if ratios else 1)

    def _is_state(self, section: int) -> bool:
        return bool(self.identity.state_bytes and self.identity.state_bytes[section])


def sections_of(served: ServedModel) -> list[Section]:
    return [
        Section(CacheId(index, number), spec)
        for index, layer in enumerate(served.model.layers)
        for number, spec in enumerate(layer.caches or [None])
    ]


def identity_of(served: ServedModel) -> Identity:
    plan, short = served.supervisor.directive.plan, served.model.profile.short_context
    options, digest = plan.model.options, _FILE_DIGEST.search(plan.model.weights)
    shapes = [spec and spec.shape for _, spec in sections_of(served)]
    ratios = tuple(s.ratio if isinstance(s, KvShape) else 1 for s in shapes)
    state_bytes = tuple(4 * saved_state_values(s) if isinstance(s, StateShape) else 0 for s in shapes)
    return Identity(
        weights=digest[0] if digest else plan.model.weights,  # A digest is the same wherever the file lies.
        key_type=options.key_type,
        value_type=options.value_type,
        wire_type=options.wire_type,
        long_rope=short is not None and plan.sizing.context > short,
        token_bytes=tuple(cache_row_bytes(s, options) if isinstance(s, KvShape) else 0 for s in shapes),
        state_bytes=state_bytes if any(state_bytes) else (),
        ratios=() if ratios == (1,) * len(served.model.layers) else ratios,
    )


def header_for(
    served: ServedModel, tokens: int, messages: list[dict[str, Any]] | None, held: Sequence[range]
) -> Header:
    """Returns the header of a file that has each section for its positions in `held`."""
    identity, starts = identity_of(served), tuple(positions.start for positions in held)
    pages = max(1, _BLOCK_BYTES // (PAGE_TOKENS * max(1, *identity.token_bytes)))
    return Header(
        model=served.model.name,
        identity=identity,
        tokens=tokens,
        block_tokens=pages * PAGE_TOKENS,
        messages=messages,
        cached_tokens=held[0].stop if held[0].stop < tokens else None,
        first_positions=starts if any(starts) else (),
    )


class StateWriter:
    """Seals a file's pieces, in order, each with a digest of itself and of the digest before it."""

    def __init__(self, header: Header, tokens: list[int]) -> None:
        self._digest = b""
        text = header.model_dump_json(exclude=_ADDED_AFTER.get(header.version)).encode()
        self.opening = self.sealed(_START.pack(_MAGIC, header.version, len(text)) + text)
        self.opening += self.sealed(np.array(tokens, "<u4").tobytes())
        self.size = len(self.opening) + sum(block.size + _DIGEST_BYTES for block in header.blocks())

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
        if not 1 <= version <= VERSION:
            raise LayerlineError(
                "InvalidState",
                f"the saved state has version {version}, and this release reads up to {VERSION}",
            )
        if length > _MAX_HEADER_BYTES:
            raise _damaged("its header is too long")
        try:
            header = Header.model_validate_json((await self._piece(_START.size + length))[_START.size :])
        except ValidationError:
            raise _damaged("its header cannot be read") from None
        if header.version > version:
            raise _damaged("its header is not of its version")
        if header.block_tokens * max(header.identity.token_bytes, default=0) > _MAX_BLOCK_BYTES:
            raise _damaged("its blocks are too large")
        return header

    async def tokens(self, header: Header) -> list[int]:
        return list(map(int, np.frombuffer(await self._piece(4 * header.tokens), "<u4")))

    async def blocks(self, header: Header) -> AsyncIterator[bytes]:
        """Yields the blocks' bytes. Their sizes are bounded only once the header's identity is checked."""
        for block in header.blocks():
            piece = await self._piece(block.size)
            if block.is_state and not np.isfinite(np.frombuffer(piece, "<f4")).all():
                raise _damaged("its recurrent state is not finite")
            yield piece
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
