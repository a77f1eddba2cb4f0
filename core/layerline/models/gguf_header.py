"""Reads a GGUF's metadata and tensor table from a stream, trusting none of it.

`gguf.GGUFReader` needs a local file and takes seconds on a large vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, Protocol

from gguf.constants import GGUFValueType

from layerline.errors import LayerlineError
from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline.quantity import format_bytes

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
# These limit all arrays together, since an item takes far more memory as an object than in the file.
MAX_VOCABULARY_ITEMS = 1 << 21
MAX_OTHER_ITEMS = 1 << 18
MAX_STRING_BYTES = 32 << 20
MAX_NAME_BYTES = 512
_MAX_DIMENSIONS = 4
_READ_BYTES = 16 << 10
_LENGTH = struct.Struct("<Q")
_SCALAR_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Readable(Protocol):
    """A stream of bytes, whose reads may be short."""

    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's shape and type, and where its bytes are in the file."""

    name: str
    shape: tuple[int, ...]  # outermost first, as numpy has it
    type: TensorType
    offset: int  # from the start of the file

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        block_values, block_bytes = BLOCK_SIZES[self.type]
        return self.columns // block_values * block_bytes

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    """A GGUF's metadata by key, and its tensors by name."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(stream: Readable, file_size: int, *, vocabulary: bool = True) -> Header:
    """Parses and checks a header, or raises `InvalidModel` or `UnsupportedModel`.

    Without `vocabulary`, the tokenizer's arrays are skipped and left empty. It reads at most 16 KiB past the
    header's end, and keeps no more of the stream than it is parsing.
    """
    cursor = _Cursor(stream, file_size)
    if file_size < 4 or cursor.take(4) != b"GGUF":
        raise LayerlineError("InvalidModel", "not a GGUF file: it does not start with 'GGUF'")
    version = cursor.scalar("I")
    if version not in (2, 3):
        raise LayerlineError(
            "UnsupportedModel", f"GGUF version {version} is not supported, only little-endian 2 and 3"
        )
    tensor_count = cursor.count(MAX_ENTRIES, "tensors")
    metadata = {}
    for _ in range(cursor.count(MAX_ENTRIES, "metadata keys")):
        key = cursor.string(MAX_NAME_BYTES)
        if key in metadata:
            raise _damaged(f"it has the key {key!r:.80} twice")
        of_tokenizer = key.startswith("tokenizer.")
        metadata[key] = cursor.value(of_tokenizer=of_tokenizer, keep_items=vocabulary or not of_tokenizer)
    entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise _damaged("general.alignment is not a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    tensors = {e.name: TensorInfo(e.name, e.shape, e.type, data_start + e.offset) for e in entries}
    if len(tensors) != len(entries):
        raise _damaged("two tensors have the same name")
    needed = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
    if needed > file_size:
        raise LayerlineError(
            "InvalidModel",
            f"the GGUF file is truncated: it has {file_size:,} bytes and its tensors need {needed:,}",
        )
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.offset < end or entry.offset % alignment:
            raise _damaged(f"tensor {entry.name!r:.80} overlaps another, or is not aligned")
        end = entry.offset + entry.size
    return Header(metadata, tensors)


def _damaged(detail: str) -> LayerlineError:
    return LayerlineError("InvalidModel", f"the GGUF header is damaged: {detail}")


def _read_tensor_entry(cursor: "_Cursor") -> TensorInfo:
    name = cursor.string(MAX_NAME_BYTES)
    dimensions = cursor.scalar("I")
    if not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise _damaged(f"tensor {name!r:.80} has {dimensions} dimensions")
    shape = tuple(reversed([cursor.scalar("Q") for _ in range(dimensions)]))
    type_id = cursor.scalar("I")
    if type_id not in BLOCK_SIZES:
        raise LayerlineError(
            "UnsupportedModel",
            f"tensor {name!r:.80} has unknown type {type_id}; take a quantisation such as Q4_K_M",
        )
    tensor_type = TensorType(type_id)
    if 0 in shape or shape[-1] % BLOCK_SIZES[tensor_type][0]:
        raise _damaged(f"tensor {name!r:.80} of shape {shape} is not whole {tensor_type.name} blocks")
    return TensorInfo(name, shape, tensor_type, cursor.scalar("Q"))


class _Cursor:
    """Reads GGUF values through a sliding window over the stream, and enforces the limits on their sizes."""

    def __init__(self, stream: Readable, file_size: int) -> None:
        self._stream = stream
        self._file_size = file_size
        self._window = bytearray()
        self._dropped = 0  # bytes before the window
        self._at = 0  # the position in the window
        self._items = {True: 0, False: 0}  # the items so far in the tokenizer's arrays, and in the others

    @property
    def position(self) -> int:
        return self._dropped + self._at

    def _need(self, size: int) -> None:
        """Moves the window so that it starts at the position and holds at least `size` bytes."""
        end = self.position + size
        if end > MAX_HEADER_BYTES:
            raise _damaged(f"it claims to be longer than {format_bytes(MAX_HEADER_BYTES)}")
        del self._window[: self._at]
        self._dropped, self._at = self.position, 0
        while len(self._window) < size:
            more = self._stream.read(_READ_BYTES) if end <= self._file_size else b""
            if not more:
                raise LayerlineError("InvalidModel", "the GGUF file is truncated inside its header")
            self._window += more

    def take(self, size: int) -> bytearray:
        if self._at + size > len(self._window):
            self._need(size)
        self._at += size
        return self._window[self._at - size : self._at]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, limit: int, what: str) -> int:
        """Reads a count of `what`, and refuses one above `limit`."""
        count: int = self.scalar("Q")
        if count > limit:
            raise _past_limit(count, what, limit)
        return count

    def string(self, limit: int = MAX_STRING_BYTES) -> str:
        return self.take(self.count(limit, "bytes in one string")).decode(errors="replace")

    def value(self, *, of_tokenizer: bool, keep_items: bool) -> Any:
        """Reads a metadata value. Without `keep_items`, an array is skipped and returned empty."""
        kind = self.scalar("I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.scalar(_scalar_code(kind))
        kind, count = self.scalar("I"), self.scalar("Q")
        self._items[of_tokenizer] += count
        limit = MAX_VOCABULARY_ITEMS if of_tokenizer else MAX_OTHER_ITEMS
        if self._items[of_tokenizer] > limit:
            raise _past_limit(self._items[of_tokenizer], "items in its arrays", limit)
        if kind == GGUFValueType.STRING:
            return self._strings(count, keep_items)
        layout = struct.Struct(f"<{count}{_scalar_code(kind)}")
        packed = self.take(layout.size)
        return list(layout.unpack(packed)) if keep_items else []

    def _strings(self, count: int, keep: bool) -> list[str]:
        # This loop runs for every token and merge, so it inlines `string` for speed.
        strings = []
        window, length_at, length_size = self._window, _LENGTH.unpack_from, _LENGTH.size
        at, filled = self._at, len(window)
        for _ in range(count):
            start = at + length_size
            if start <= filled and (end := start + length_at(window, at)[0]) <= filled:
                at = end
                if keep:
                    strings.append(window[start:end].decode(errors="replace"))
            else:
                self._at = at
                text = self.string()
                at, filled = self._at, len(window)
                if keep:
                    strings.append(text)
        self._at = at
        return strings


def _past_limit(count: int, what: str, limit: int) -> LayerlineError:
    return _damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")


def _scalar_code(kind: int) -> str:
    if kind not in _SCALAR_CODES:
        raise _damaged(f"a value has type {kind}, which is unknown or a nested array")
    return _SCALAR_CODES[kind]
