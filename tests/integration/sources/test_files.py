"""Models on a disk, whole and in parts."""

import os
import random
import shutil
import subprocess

import gguf
import pytest

from layerline.errors import LayerlineError
from layerline.sources.model_reader import read_model_header
from support.origins import digest_of, offered, read, split


def test_a_file_overwritten_in_place_is_refused(site, whole):
    path = site / "m.gguf"
    with offered(path) as location:
        assert location.revision == digest_of(whole)
        times = path.stat()
        path.write_bytes(whole[:-1] + b"!")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        with pytest.raises(LayerlineError, match="was overwritten"):
            read(location)
        with pytest.raises(LayerlineError, match="was overwritten"), offered(path, pinned=location.content):
            pass

        path.write_bytes(whole)
        assert read(location) == whole
        (site / "next").write_bytes(b"other")
        (site / "next").rename(path)
        assert read(location) == whole


def test_parts_hold_the_tensors_and_metadata_of_the_whole(site, tiny_model):
    with offered(site / "m-00002-of-00003.gguf") as location, offered(tiny_model) as single:
        header = read_model_header(location, vocabulary=True)
        assert location.name == "m" and header.metadata == read_model_header(single, vocabulary=True).metadata
        assert {name: read(location, t.offset, t.size) for name, t in header.tensors.items()} == {
            tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(tiny_model).tensors
        }


def test_a_folder_means_its_one_model_whatever_lies_beside_it(site, whole, other, companions, monkeypatch):
    for name, data in companions.items():
        (site / name).write_bytes(data)
    monkeypatch.chdir(site)
    for uri in (".", "pvc://site/."):
        with offered(uri, claim_root=site.parent) as location:
            assert (location.name, read(location)) == ("site", whole)
    with pytest.raises(LayerlineError, match="is not a file"), offered(site, supplied={"tokenizer": "."}):
        pass
    (site / "n.gguf").write_bytes(other)
    with pytest.raises(LayerlineError, match=r"name one of m\.gguf, n\.gguf$"), offered(site):
        pass
    for file in [file for file in site.iterdir() if "mmproj" not in file.name.lower()]:
        file.unlink()
    with pytest.raises(LayerlineError, match=r"no GGUF of a model, only m\.MMPROJ"), offered(site):
        pass


def test_any_range_of_the_parts_is_that_of_their_concatenation(site, joined):
    rng = random.Random(0)
    with offered("pvc://site/m-00001-of-00003.gguf", claim_root=site.parent) as location:
        first = location.parts[0].size
        edges = [0, 1, first - 1, first, first + 1, len(joined)]
        for _ in range(30):
            start, end = sorted(rng.choice([*edges, rng.randrange(len(joined))]) for _ in range(2))
            assert read(location, start, end - start) == joined[start:end]
        with pytest.raises(LayerlineError, match="past the end"):
            read(location, len(joined) - 1, 2)


def test_the_digest_of_parts_is_what_the_manuals_command_prints(site, whole):
    command = "sha256sum m-*.gguf | cut -c-64 | sha256sum"
    digest = "sha256:" + subprocess.check_output(command, shell=True, cwd=site, text=True)[:64]
    with offered(site / "m-00001-of-00003.gguf", digest=digest) as location:
        assert location.content == digest
    with pytest.raises(LayerlineError, match=f"is {digest_of(whole)}, and should be {digest}") as refusal:
        offered(site / "m.gguf", digest=digest).__enter__()
    assert refusal.value.reason == "DigestMismatch" and (site / "m.gguf").exists()


def test_a_part_that_is_missing_alone_or_out_of_place_is_named(site, parts, tiny_model, tmp_path):
    def refusal(name="m-00001-of-00003.gguf"):
        with pytest.raises(LayerlineError) as raised, offered(site / name):
            pass
        return str(raised.value)

    second = site / parts[1].name
    second.rename(site / "renamed.gguf")
    assert "m-00002-of-00003.gguf: No such file" in refusal()
    assert "renamed.gguf is only part 2 of 3" in refusal("renamed.gguf")
    shutil.copy(parts[2], second)
    assert "m-00002-of-00003.gguf should be part 2 of 3, but is 3 of 3" in refusal()
    second.write_bytes(parts[1].read_bytes()[:-100])
    assert "m-00002-of-00003.gguf: the GGUF file is truncated" in refusal()
    shutil.copy(split(tiny_model, tmp_path / "earlier", 19)[1], second)
    assert "is in m-00002-of-00003.gguf and in an earlier part" in refusal()
    shutil.copy(parts[1], second)
    shutil.copy(split(tiny_model, tmp_path / "later", 21)[2], site / parts[2].name)
    assert "its parts have 54 tensors and should have 56" in refusal()
    assert "99,999 parts and the limit is 128" in refusal("m-00001-of-99999.gguf")
