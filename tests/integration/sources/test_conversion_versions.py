"""A conversion gets its model's sampling defaults, and those that were made without them stay in use."""

import json
import shutil
from types import SimpleNamespace

import gguf
import pytest
from safetensors.numpy import load_file, save_file

from layerline.convert.conversion import convert
from layerline.sources.model_reader import read_model_header
from support.checkpoints import CASES, save_case, save_sentencepiece
from support.origins import Hub, digest_of, offered, read
from support.range_server import range_server

COMMIT = "c" * 40
GENERATION = {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 1, "penalty_repeat": 1.25}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commits") / COMMIT
    save_case(folder, next(iter(CASES)))
    save_sentencepiece(folder)
    (folder / "generation_config.json").write_text("{}")
    # The first version wrote the same whatever the defaults were.
    convert(folder, first := folder.parent / "first.gguf", "F16", name="repo")
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    return SimpleNamespace(folder=folder, first_version=first.read_bytes())


@pytest.fixture
def offer(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with range_server(checkpoint.folder.parent, Hub, token=None, stated=None, refs={"main": COMMIT}) as hub:
        yield lambda **options: offered("hf://org/repo:F16", endpoint=hub.url, **options)


def test_the_defaults_are_those_that_llama_cpp_s_converter_takes(checkpoint, offer):
    theirs = vars(gguf.Metadata.load(model_path=checkpoint.folder))
    expected = {
        key.replace("sampling_", "general.sampling."): value
        for key, value in theirs.items()
        if key.startswith("sampling_") and value is not None
    }
    with offer() as location:
        metadata = read_model_header(location, vocabulary=False).metadata
    assert {key: metadata[key] for key in metadata if "sampling" in key} == expected and len(expected) == 4


def test_a_pin_or_a_digest_of_the_first_version_gets_its_bytes_with_an_empty_cache(
    checkpoint, offer, tmp_path
):
    for options in ({"pinned": f"{COMMIT}/F16.v1"}, {"digest": digest_of(checkpoint.first_version)}):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        with offer(**options) as location:
            assert read(location) == checkpoint.first_version


def test_a_cached_first_version_is_replaced_only_if_it_is_known_to_lack_defaults(checkpoint, offer, tmp_path):
    def version():
        with offer() as location:
            return location.content.rpartition(".")[2]

    with offer(pinned=f"{COMMIT}/F16.v1"):
        (tmp_path / "hub").rename(tmp_path / "away")
    assert version() == "v1"
    (tmp_path / "away").rename(tmp_path / "hub")
    assert version() == "v2"


@pytest.mark.parametrize(
    "names",
    [("model.safetensors-00001-of-00002", "model.safetensors-00002-of-00002"), ("layers-0", "outside")],
)
def test_weights_under_qwens_file_names_give_the_same_bytes(checkpoint, tmp_path, monkeypatch, names):
    folder = shutil.copytree(checkpoint.folder, tmp_path / "commits" / COMMIT)
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for first, name in enumerate(names):
        save_file(dict(tensors[first::2]), folder / f"{name}.safetensors")
    save_file({"mtp.norm.weight": tensors[0][1]}, folder / "mtp.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with (
        range_server(folder.parent, Hub, token=None, stated=None, refs={"main": COMMIT}) as hub,
        offered("hf://org/repo:F16", endpoint=hub.url, pinned=f"{COMMIT}/F16.v1") as location,
    ):
        assert read(location) == checkpoint.first_version
