"""Fuzzes the GGUF header reader with atheris: fuzz_header.py FOLDER [libFuzzer's flags].

FOLDER keeps the corpus and any input that fails. An input may give a header or a LayerlineError, and nothing
else; it may take 10 s, and memory in proportion to its length.
"""

import contextlib
import inspect
import io
import struct
import sys
import tracemalloc
from pathlib import Path

import atheris
import gguf

from layerline.errors import LayerlineError
from layerline.models import gguf_header
from layerline.models.gguf_header import read_header

LIMITS = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=20000", "-print_final_stats=1"]
# An input starts with the length that its file claims, as a power of two, and the most that one read gives.
PREFIX = struct.Struct("<BB")
SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
EDGES = [
    0,
    1,
    *(2**bits + step for bits in (9, 16, 18, 21, 25, 27, 31, 32, 63) for step in (-1, 0, 1)),
    2**64 - 1,
]


def text(data):
    return struct.pack("<Q", len(data)) + data


def pair(key, kind, value):
    return text(key) + struct.pack("<I", kind) + value


def array(key, kind, items):
    return pair(key, ARRAY, struct.pack("<IQ", kind, len(items)) + b"".join(items))


def tensor(name, shape, kind, offset):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(pairs=(), tensors=(), version=3):
    return b"".join([b"GGUF", struct.pack("<IQQ", version, len(tensors), len(pairs)), *pairs, *tensors])


def seeds():
    words = [text(word.encode()) for word in ("a", "", "Ġthe", "🙂")]
    vocabulary = array(b"tokenizer.ggml.tokens", STRING, words)
    alignment = pair(b"general.alignment", 4, struct.pack("<I", 64))
    table = [tensor(b"a", [256, 2], 12, 0), tensor(b"b", [32], 0, 320), tensor(b"c", [32, 1, 2, 1], 8, 448)]
    yield header(version=2)
    yield header([alignment, vocabulary, pair(b"general.name", STRING, words[2])], table)
    yield header([array(b"tokenizer.ggml.merges", STRING, [text(bytes(900))] * 20)], table)
    for kind, code in SCALARS.items():
        one = struct.pack("<" + code, 1)
        yield header(
            [pair(b"k", kind, one), array(b"l", kind, [one] * 3), array(b"tokenizer.m", kind, [one])]
        )
    for kind in gguf.GGML_QUANT_SIZES:
        yield header([], [tensor(b"t", [256, 3], kind, 0)])
    for edge in EDGES:
        number = struct.pack("<Q", edge)
        yield header([pair(b"k", STRING, number)])
        yield header([pair(b"tokenizer.k", ARRAY, struct.pack("<I", STRING) + number + words[0])])
        yield header([pair(b"k", ARRAY, struct.pack("<I", 6) + number)])
        yield header([pair(b"general.alignment", 10, number)], [tensor(b"t", [32, edge], 0, edge)])


class Stream(io.BytesIO):
    def __init__(self, data, most):
        super().__init__(data)
        self.most = most

    def read(self, size):
        return super().read(min(size, self.most))


def outcome(data, file_size, most, vocabulary):
    with contextlib.suppress(LayerlineError):
        return read_header(Stream(data, most), file_size, vocabulary=vocabulary)
    return None


def check(data):
    if len(data) < PREFIX.size:
        return
    (bits, most), data = PREFIX.unpack_from(data), data[PREFIX.size :]
    file_size = len(data) + (1 << bits % 64) - 1
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    whole = outcome(data, file_size, 1 << 20, True)
    peak = tracemalloc.get_traced_memory()[1] - before
    assert peak < (1 << 20) + 64 * len(data), f"{peak:,} bytes for an input of {len(data):,}"

    # The coordinator and a shard must agree, however the network cuts the bytes.
    brief = outcome(data, file_size, most + 1, False)
    assert (whole is None) == (brief is None)
    if whole:
        assert (whole.tensors, whole.metadata.keys()) == (brief.tensors, brief.metadata.keys())
        end = 0
        for info in sorted(whole.tensors.values(), key=lambda info: info.offset):
            assert end <= info.offset < info.offset + info.size <= file_size
            end = info.offset + info.size


def instrument(holder):
    """Function by function, since atheris's import hook silently misses an editable install."""
    for member in vars(holder).values():
        if getattr(member, "__module__", None) == gguf_header.__name__:
            if inspect.isclass(member):
                instrument(member)
            elif inspect.isfunction(member):
                atheris.instrument_func(member)


def main():
    folder, flags = Path(sys.argv[1]), sys.argv[2:]
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(PREFIX.pack(40, number) + seed)
    instrument(gguf_header)
    tracemalloc.start()  # only once, since stopping it or clearing its traces leaks
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", *LIMITS, *flags], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
