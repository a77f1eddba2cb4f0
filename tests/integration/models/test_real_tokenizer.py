import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.tokenizer.detokenizer import IncrementalDetokenizer
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support import models
from support.requirements import public_data
from support.vocabularies import MIXED, llama_cpp_ids, metadata_of, texts

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def assert_agrees_with_llama_cpp(path, *, parse_special):
    ids = Tokenizer(metadata_of(path)).encode(MIXED, add_special=True, parse_special=parse_special)
    assert ids == llama_cpp_ids(path, MIXED, parse_special=parse_special)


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


@pytest.fixture(scope="module")
def supplied(metadata):
    folder = models.original("135M")
    files = {kind: (folder / f"{kind}.json").read_bytes() for kind in ("tokenizer", "tokenizer_config")}
    return Tokenizer(metadata | {"tokenizer.ggml.pre": "unheard-of"}, files)


@seeded
@given(text=texts)
def test_smollm_encodes_as_in_transformers(ours, supplied, original, text):
    for tokenizer in (ours, supplied):
        assert tokenizer.encode(text, add_special=True, parse_special=True) == original.encode(text)


@seeded
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151)))
def test_smollm_decodes_as_in_transformers(ours, original, ids):
    stream = IncrementalDetokenizer(ours, strip_leading_space=True)
    assert "".join(map(stream.push, ids)) + stream.flush() == original.decode(ids, skip_special_tokens=True)


def test_smollm_chats_as_in_transformers(metadata, ours, original):
    messages = [{"role": "user", "content": "What is 12 + 30?"}]
    prompt = ChatTemplate(metadata, ours).render(messages)
    expected = original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode_prompt(prompt) == expected
    # llama.cpp takes the last for one of the tokens that end a gap in code.
    assert ours.stop_ids == set(original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>", "<reponame>"]))


@pytest.mark.parametrize("parse_special", [True, False])
def test_smollm_encodes_as_in_llama_cpp(parse_special):
    assert_agrees_with_llama_cpp(models.converted("135M", "Q8_0"), parse_special=parse_special)


@pytest.mark.parametrize("parse_special", [True, False])
def test_sentencepiece_encodes_as_in_llama_cpp(parse_special):
    assert_agrees_with_llama_cpp(
        public_data("vocab") / "ggml-vocab-llama-spm.gguf", parse_special=parse_special
    )
