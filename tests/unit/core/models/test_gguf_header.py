"""The header reader agrees with the `gguf` package, and refuses a damaged file without crashing."""

import contextlib
import io
import struct
import tracemalloc

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline.models.gguf_header import read_header
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("header") / "tiny.gguf", layers=2)


def read(data, **options):
    return read_header(io.BytesIO(data), len(data), **options)


def text(data):
    return struct.pack("<Q", len(data)) + data


def bytes_array(key, count):
    return text(key) + struct.pack("<IIQ", 9, 0, count) + bytes(count)


def file_of(*pairs, tensors=()):
    """Returns a GGUF with these metadata pairs. Each tensor is 16 floats at the offset given."""
    table = [text(name) + struct.pack("<IQIQ", 1, 16, 0, offset) for name, offset in tensors]
    return b"".join([b"GGUF", struct.pack("<IQQ", 3, len(table), len(pairs)), *pairs, *table, bytes(256)])


class Trickle(io.BytesIO):
    """A stream that returns at most `most` bytes from each read."""

    def __init__(self, data, most):
        super().__init__(data)
        self.most = most

    def read(self, size):
        return super().read(min(size, self.most))


@pytest.mark.parametrize("most", [1, 7, 8, 9, 1000, 1 << 20])
def test_short_reads_change_nothing_and_little_is_read_past_the_end(path, most):
    data = path.read_bytes()
    stream = Trickle(data, most)
    assert read_header(stream, len(data)) == read(data)
    assert stream.tell() < gguf.GGUFReader(path).data_offset + min(most, 16 << 10)


def test_a_vocabulary_that_is_skipped_takes_no_memory():
    tokens = text(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 4000) + text(bytes(1000)) * 4000
    stream = io.BytesIO(data := file_of(tokens))
    tracemalloc.start()
    read_header(stream, len(data), vocabulary=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) / 20


def test_a_header_past_the_limit_is_refused(monkeypatch, path):
    monkeypatch.setattr("layerline.models.gguf_header.MAX_HEADER_BYTES", 1024)
    with pytest.raises(LayerlineError, match=r"longer than 1\.0 KiB"):
        read_header(Trickle(path.read_bytes(), 100), path.stat().st_size)


def test_it_reads_what_the_gguf_package_reads(path):
    header, reference = read(path.read_bytes()), gguf.GGUFReader(path)
    assert header.metadata == {
        k: f.contents() for k, f in reference.fields.items() if not k.startswith("GGUF.")
    }
    assert [(t.name, t.type, t.offset, t.size) for t in header.tensors.values()] == [
        (t.name, t.tensor_type, t.data_offset, t.n_bytes) for t in reference.tensors
    ]
    without = read(path.read_bytes(), vocabulary=False)
    assert (without.tensors, without.metadata["tokenizer.ggml.tokens"]) == (header.tensors, [])


def test_the_profile_counts_every_byte_once(path):
    profile = profile_of(read_architecture(read(path.read_bytes())))
    total = sum(part.weight_bytes for part in (*profile.layers, profile.head))
    padding = 14 * 68  # the embedding's 258 rows are held as 272, in panels of up to 16
    assert profile.tied and total == padding + sum(t.n_bytes for t in gguf.GGUFReader(path).tensors)
    assert profile.layers[0].kv_bytes_per_token == 2 * 2 * 16 * 2


def test_a_file_cut_anywhere_is_called_truncated(path):
    data = path.read_bytes()
    for size in [*range(4, 400, 7), *range(400, len(data) - 32, 997)]:
        with pytest.raises(LayerlineError, match="truncated"):
            read(data[:size])


@pytest.mark.parametrize(
    "data,message",
    [
        (b"", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF"),
        (b"GGUF" + struct.pack(">I", 3), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "tensors, and the limit"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "bytes in one string"),
        (file_of(text(b"k") + b"\x08\0\0\0" + struct.pack("<Q", 1 << 26)), "bytes in one string"),
        (file_of(*[text(b"k") + struct.pack("<IB", 0, 1)] * 2), "key 'k' twice"),
        (file_of(text(b"general.alignment") + struct.pack("<I?", 7, True)), "power of two"),
        (file_of(bytes_array(b"a", 200_000), bytes_array(b"b", 200_000)), "400,000 items"),
        (file_of(*(bytes_array(b"tokenizer.%d" % i, 1 << 20) for i in range(3))), "3,145,728 items"),
        (file_of(tensors=[(b"a", 0), (b"b", 32)]), "'b' overlaps"),
        (file_of(tensors=[(b"a", 4)]), "not aligned"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "nested array"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 32, 999, 0), "unknown type 999"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 64, 44, 0), "'t' has unknown type 44"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_name(data, message):
    with pytest.raises(LayerlineError, match=message):
        read(data)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5600), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_a_model_or_a_refusal_and_never_a_crash(path, damage):
    data = bytearray(path.read_bytes())
    for offset, value in damage:
        data[offset] = value
    with contextlib.suppress(LayerlineError):
        model = read_architecture(read(bytes(data)))
        assert all(tensor.offset + tensor.size <= len(data) for tensor in model.tensors.values())
