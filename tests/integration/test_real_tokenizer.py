import json
import random
import subprocess

import gguf
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.convert.pretokenizers import PRE_TOKENIZERS
from layerline.gguf_header import read_header
from layerline_coordinator.text.decoder import TextStream
from layerline_coordinator.text.template import ChatTemplate
from layerline_coordinator.text.tokenizer import Tokenizer
from support import models
from support.requirements import llama_cpp, public_data

FRAGMENTS = [
    *["the", "Hello", "HTTPServer", "camelCase", "don't", "WE'LL", "naïve", "привет", "日本語", "🦙"],
    *["1", "23", "4567890", "½", ".", "?!", "/", "$", "+=", "(", "_", "<s>", "<|im_end|>"],
    *[" ", " ", " ", "   ", " " * 21, "\n", "\n\n", "\r\n", "\t"],
]
MIXED = "".join(random.Random(0).choices(FRAGMENTS, k=4000))
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4)).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def metadata_of(path):
    with path.open("rb") as file:
        return read_header(file, path.stat().st_size).metadata


def assert_agrees_with_llama_cpp(path, text=MIXED, *, parse_special=True):
    command = [llama_cpp("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    command += [] if parse_special else ["--no-parse-special"]
    expected = json.loads(
        subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout
    )
    assert (
        Tokenizer(metadata_of(path)).encode(text, add_special=True, parse_special=parse_special) == expected
    )


@pytest.fixture(scope="module")
def metadata():
    return metadata_of(models.converted("135M", "Q8_0"))


@pytest.fixture(scope="module")
def ours(metadata):
    return Tokenizer(metadata)


@pytest.fixture(scope="module")
def original():
    # Not AutoTokenizer, which rebuilds the pre-tokenizer from the class's name and ignores tokenizer.json's.
    return transformers.PreTrainedTokenizerFast.from_pretrained(models.original("135M"))


@seeded
@given(text=texts)
def test_smollm_encodes_as_in_transformers(ours, original, text):
    assert ours.encode(text, add_special=True, parse_special=True) == original.encode(text)


@seeded
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151)))
def test_smollm_decodes_as_in_transformers(ours, original, ids):
    stream = TextStream(ours, [], strip_leading_space=True)
    assert "".join(map(stream.push, ids)) + stream.flush() == original.decode(ids, skip_special_tokens=True)


def test_smollm_chats_as_in_transformers(metadata, ours, original):
    messages = [{"role": "user", "content": "What is 12 + 30?"}]
    prompt = ChatTemplate(metadata, ours).render(messages)
    expected = original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(prompt, add_special=True, parse_special=True) == expected
    assert ours.stop_ids == set(original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))


@pytest.mark.parametrize("parse_special", [True, False])
def test_smollm_encodes_as_in_llama_cpp(parse_special):
    assert_agrees_with_llama_cpp(models.converted("135M", "Q8_0"), parse_special=parse_special)


@pytest.mark.parametrize("parse_special", [True, False])
def test_sentencepiece_encodes_as_in_llama_cpp(parse_special):
    assert_agrees_with_llama_cpp(
        public_data("vocab") / "ggml-vocab-llama-spm.gguf", parse_special=parse_special
    )


@pytest.fixture(scope="module")
def unsplit_vocabulary():
    """Its merges cross every kind of boundary, so a cut in the wrong place changes the ids."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<s>"], initial_alphabet=byte_level.alphabet()
    )
    backend.train_from_iterator([MIXED], trainer)
    return json.loads(backend.to_str())["model"]


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_as_in_llama_cpp(pre, unsplit_vocabulary, tmp_path):
    ids = unsplit_vocabulary["vocab"]
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(ids) - 1))
    writer.add_token_merges([" ".join(merge) for merge in unsplit_vocabulary["merges"]])
    writer.add_bos_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    # For tekken, llama.cpp knows the case of ASCII letters only. We follow the publisher's pattern.
    text = MIXED.replace("привет", "privet") if pre == "tekken" else MIXED
    assert_agrees_with_llama_cpp(tmp_path / "vocabulary.gguf", text)
