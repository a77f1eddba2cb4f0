"""Opening a model: its tokenizer, that tokenizer's process, and its sampling defaults."""

import gc

import numpy as np
import psutil
import pytest

from layerline.errors import LayerlineError
from layerline.protocol.model_location import SuppliedFiles
from layerline_coordinator.serving.model import open_model
from layerline_coordinator.tokenizer.detokenizer import IncrementalDetokenizer
from support.range_server import range_server
from support.tiny import END, TOKENS, write_tiny_model


@pytest.fixture
def opened(tmp_path):
    def open_tiny(name, supplied=None, **options):
        write_tiny_model(tmp_path / name, layers=1, **options)
        location = server.location(name)
        if supplied:
            (tmp_path / "supplied").write_bytes(b"".join(supplied.values()))
            sizes = tuple((kind, len(data)) for kind, data in supplied.items())
            files = SuppliedFiles(url=f"{server.url}/supplied", digest="0", sizes=sizes)
            location = location.model_copy(update={"supplied": files})
        return open_model(location)

    with range_server(tmp_path) as server:
        yield open_tiny


def with_embeddings(rows):
    def edit(writer, tensors):
        table = tensors["token_embd.weight"]
        tensors["token_embd.weight"] = np.resize(table, (rows, table.shape[1]))

    return edit


def test_an_embedding_with_no_token_is_silent_and_a_token_with_no_embedding_is_refused(opened):
    model = opened("padded.gguf", edit=with_embeddings(320))
    assert model.profile.vocabulary == 320
    stream = IncrementalDetokenizer(model.tokenizer, strip_leading_space=False)
    assert [stream.push(319), stream.push(TOKENS.index("ab"))] == ["", "ab"]
    with pytest.raises(LayerlineError, match="only 256 embeddings"):
        opened("short.gguf", edit=with_embeddings(256))


def test_models_share_a_tokenizer_only_if_nothing_about_it_differs(opened):
    first = opened("first.gguf")
    tuned = opened("tuned.gguf", {"chat_template": b"{{ messages[0].content }}!"}, seed=1)
    assert tuned.tokenizer is first.tokenizer
    assert tuned.template.render([{"role": "user", "content": "a"}]) == "a!"

    configured = opened("configured.gguf", {"tokenizer_config": b'{"eos_token": "ab"}'})
    assert configured.tokenizer.stop_ids == {END, TOKENS.index("ab")}
    declared = opened("declared.gguf", edit=lambda writer, tensors: writer.add_eot_token_id(7))
    assert declared.tokenizer.stop_ids == {END, 7}
    assert first.tokenizer.stop_ids == {END}


def tokenizer_processes():
    children = psutil.Process().children()
    return {
        c for c in children if c.status() != psutil.STATUS_ZOMBIE and "tokenizer.process" in str(c.cmdline())
    }


def test_a_tokenizer_s_process_is_replaced_if_it_dies_and_ends_with_its_model(opened):
    others = tokenizer_processes()
    model = opened("own.gguf", edit=lambda writer, tensors: writer.add_eot_token_id(9))
    pair = TOKENS.index("ab")
    (host,) = tokenizer_processes() - others
    host.kill()
    assert model.tokenizer.encode_prompt("ab<end>") == [pair, END]
    assert model.tokenizer.encode_prompt("ab" * 50_000) == [pair] * 50_000
    with pytest.raises(LayerlineError, match="lone surrogate"):
        model.tokenizer.encode_prompt("\ud800")
    assert len(tokenizer_processes() - others) == 1
    del model
    gc.collect()
    assert tokenizer_processes() <= others


def test_sampling_defaults_that_cannot_be_used_are_passed_over_with_a_warning(opened, caplog):
    def edit(writer, _):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_p(95)
        writer.add_string("general.sampling.top_k", "many")
        writer.add_sampling_mirostat(2)
        writer.add_sampling_penalty_repeat(1.1)
        writer.add_sampling_penalty_last_n(0)

    assert opened("odd.gguf", edit=edit).sampling_defaults == {"temperature": 0.6}
    assert all(f"general.sampling.{key} is ignored" in caplog.text for key in ("top_p", "top_k", "mirostat"))


def test_a_doubt_about_the_tokenizer_is_noted_for_the_status(opened):
    model = opened("old.gguf", edit=lambda writer, _: writer.kv_data[0].pop("tokenizer.ggml.pre"))
    assert any("names no pre-tokenizer" in note for note in model.profile.notes)
