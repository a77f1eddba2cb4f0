"""Presents a GGUF in several parts, as llama-gguf-split writes it, as one range of bytes with one header."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from layerline.errors import LayerlineError
from layerline.models.gguf_header import MAX_ENTRIES, MAX_HEADER_BYTES, Header, read_header
from layerline.sources.concurrency import map_concurrently

MAX_PARTS = 128
_NUMBERED = re.compile(r"-(\d{5})-of-(\d{5})\.gguf\Z")
# Vision projectors and importance matrices are GGUF files too, but not models.
_AUXILIARY_FILE = re.compile(r"(^|[-_.])mmproj[-_.]|(^|\.)imatrix(_\w+)?\.gguf$", re.IGNORECASE)
# llama.cpp's tools start the names of a model's separate drafting heads so.
_DRAFTING_FILE = re.compile(r"(mtp|eagle3|dflash|dspark)-")
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_TENSOR_COUNT = slice(8, 16)  # where a GGUF has it


class File(Protocol):
    """A local or remote file that can be read by range."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, start: int, size: int) -> Iterator[bytes]: ...


def whole_name(name: str) -> str:
    """Returns what the file would be called if it were in one piece."""
    return _NUMBERED.sub(".gguf", name)


def numbered(name: str, count: int) -> list[str]:
    """Returns the names of `count` parts. `name` is the path or URL of one part or of the whole."""
    if count > MAX_PARTS:
        raise LayerlineError(
            "UnsupportedModel",
            f"it is in {count:,} parts and the limit is {MAX_PARTS}; join them with llama-gguf-split --merge",
        )
    if count == 1:
        return [name]
    stem = whole_name(name).removesuffix(".gguf")
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def part_names(name: str) -> list[str]:
    """Returns the names of all the parts that belong with this one."""
    found = _NUMBERED.search(name)
    return numbered(name, max(1, int(found[2])) if found else 1)


def models_among(names: Iterable[str]) -> list[str]:
    """Returns a name for each model in a listing: the whole file's if it is there, or its first part's.

    Files that only go with a model are left out. One named like a drafting head counts if it is alone.
    """
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (name != whole_name(name), name)):
        if name.endswith(".gguf") and not _AUXILIARY_FILE.search(name.rpartition("/")[2]):
            models.setdefault(whole_name(name), name)
    whole = [name for name in models.values() if not _DRAFTING_FILE.match(name.rpartition("/")[2])]
    return sorted(whole or models.values())


def choose_parts(name: str, names: Collection[str], owner: str) -> list[str]:
    """Returns the names of all parts, or raises `ModelNotFound` if the listing of `owner` lacks one."""
    parts = part_names(name)
    if missing := next((part for part in parts if part not in names), None):
        raise LayerlineError("ModelNotFound", f"{owner} lacks the part {missing}")
    return parts


def read_across(files: Sequence[File], start: int, size: int) -> Iterator[bytes]:
    """Yields a range of the files as if they were joined end to end."""
    for file in files:
        if size and start < file.size:
            count = min(size, file.size - start)
            yield from file.read(start, count)
            size -= count
        start = max(0, start - file.size)
    if size:
        raise LayerlineError("InvalidModel", f"a range ends {size:,} bytes past the end of the model")


def read_headers(
    files: Sequence[File], *, vocabulary: bool, header_sizes: Sequence[int] = ()
) -> tuple[Header, list[int]]:
    """Returns the merged header, and the length of each part's own header.

    Tensors' offsets count through all parts. Given `header_sizes`, it fetches no byte beyond the headers.
    """

    def read_part(index: int) -> tuple[Header, int]:
        file = files[index]
        try:
            stream = _HeaderStream(file, header_sizes[index] if header_sizes else 0)
            header = read_header(stream, file.size, vocabulary=vocabulary and not index)
        except LayerlineError as error:
            if len(files) == 1 or error.reason != "InvalidModel":
                raise
            raise _invalid(f"{file.name}: {error}") from None
        _check_place(header, file.name, index, len(files))
        return header, min([stream.position, *(tensor.offset for tensor in header.tensors.values())])

    whole, sizes, start = None, [], 0
    for file, (header, size) in zip(files, map_concurrently(read_part, range(len(files))), strict=True):
        whole = whole or replace(header, tensors={})
        for name, tensor in header.tensors.items():
            if name in whole.tensors:
                raise _invalid(f"the tensor {name!r:.80} is in {file.name} and in an earlier part")
            whole.tensors[name] = replace(tensor, offset=start + tensor.offset)
        if len(whole.tensors) > MAX_ENTRIES:
            raise _invalid(f"its parts have more than the limit of {MAX_ENTRIES:,} tensors")
        if header.metadata.get("split.tensors.count") != whole.metadata.get("split.tensors.count"):
            raise _invalid(f"{file.name} is a part of another model than {files[0].name}")
        sizes.append(size)
        start += file.size
    assert whole
    if len(files) > 1 and (expected := whole.metadata.get("split.tensors.count")) != len(whole.tensors):
        raise _invalid(f"its parts have {len(whole.tensors):,} tensors and should have {expected!r:.20}")
    metadata = {key: value for key, value in whole.metadata.items() if key not in _SPLIT_KEYS}
    return replace(whole, metadata=metadata), sizes


def read_own_header(file: File) -> Header:
    """Returns the header of one file, without its vocabulary, whether or not it is a part of several."""
    return read_header(_HeaderStream(file, 0), file.size, vocabulary=False)


def _check_place(header: Header, name: str, index: int, count: int) -> None:
    """Raises `InvalidModel` unless the header says that it is part `index` of `count`."""
    number, parts = header.metadata.get("split.no", 0), header.metadata.get("split.count", 1)
    if not isinstance(number, int) or not isinstance(parts, int):
        raise _invalid("split.no and split.count must be whole numbers")
    if count == 1 and parts > 1:
        raise _invalid(
            f"{name} is only part {number + 1} of {parts}; "
            f"keep the parts together, with names that end like -00001-of-{parts:05}.gguf"
        )
    if count > 1 and (number, parts) != (index, count):
        raise _invalid(f"{name} should be part {index + 1} of {count}, but is {number + 1} of {parts}")


def _invalid(message: str) -> LayerlineError:
    return LayerlineError("InvalidModel", message)


class _HeaderStream:
    """Fetches a file's start in steps that overshoot little, since a header does not state its length."""

    def __init__(self, file: File, known_size: int) -> None:
        self._file = file
        self._known_size = known_size
        self._chunks: Iterator[bytes] = iter(())
        self._pending = memoryview(b"")
        self.position = 0

    def read(self, size: int, /) -> bytes:
        if not self._pending:
            self._pending = memoryview(next(self._chunks, b"") or self._next_step())
            # A file without tensors, as the first of several parts may be, is all header.
            if not self.position and self._pending[_TENSOR_COUNT] == bytes(8):
                self._known_size = self._known_size or min(self._file.size, MAX_HEADER_BYTES)
        data, self._pending = self._pending[:size], self._pending[size:]
        self.position += len(data)
        return bytes(data)

    def _next_step(self) -> bytes:
        if not getattr(self._file, "serves_ranges", True):
            step = MAX_HEADER_BYTES  # Each further step would start from the first byte again.
        elif self.position < self._known_size:
            step = self._known_size - self.position
        else:
            # Steps grow fast while they are nothing beside the file, and otherwise by a quarter.
            generous = min(max(64 << 10, 3 * self.position), self._file.size // 256)
            step = max(4 << 10, self.position // 4, generous)
        self._chunks = self._file.read(self.position, min(step, self._file.size - self.position))
        return next(self._chunks, b"")
