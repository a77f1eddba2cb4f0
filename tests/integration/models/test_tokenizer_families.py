"""Each family's way of reading text, on a small vocabulary that shows a cut in the wrong place."""

import functools
import json
import random
from types import SimpleNamespace

import gguf
import pytest
import tokenizers
import transformers
from gguf import TokenType
from tokenizers import pre_tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from layerline.convert.tokenizer.pretokenizers import DIGITS, PRE_TOKENIZERS
from layerline.convert.tokenizer.vocabulary import add_vocabulary
from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support import vocabularies
from support.vocabularies import BYTES, FRAGMENTS, MIXED, llama_cpp_ids, metadata_of, write_vocabulary

RESERVED = ["<unk>", "<s>", "</s>", "<|im_end|>"]
TO_BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
TEXTS = ["a" + "".join(random.Random(seed).choices(FRAGMENTS, k=12)) for seed in range(100)]


@functools.cache
def unsplit():
    """Its merges cross every kind of boundary."""
    return vocabularies.trained(TO_BYTES, RESERVED, ByteLevel.alphabet())


def assert_agrees_with_llama_cpp(path, text=MIXED):
    keys = metadata_of(path)
    if keys.get("tokenizer.ggml.pre") in ("tekken", "gpt-4o"):
        # llama.cpp knows the case of ASCII letters only. We follow the publishers' patterns.
        text = text.replace("привет", "privet").replace("ï", "i")
    if keys.get("tokenizer.ggml.pre") in ("deepseek-coder", "deepseek-llm"):
        # And it takes any space for an ASCII one, even where a pattern lists it among Asian characters.
        text = text.replace("\u3000", " ")
    assert Tokenizer(keys).encode(text, add_special=True, parse_special=True) == llama_cpp_ids(path, text)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_as_in_llama_cpp(pre, tmp_path):
    ids, merges = unsplit()["vocab"], unsplit()["merges"]
    types = {t: TokenType.CONTROL if t in RESERVED else TokenType.NORMAL for t in sorted(ids, key=ids.get)}
    keys = vocabularies.metadata(
        types, model="gpt2", pre=pre, merges=[*map(" ".join, merges)], bos_token_id=1
    )
    assert_agrees_with_llama_cpp(write_vocabulary(tmp_path / "vocabulary.gguf", keys))


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        (dict.fromkeys(["<|endoftext|>", "<|end|>"], TokenType.CONTROL), {"general.name": "Phi-3-mini"}),
        (
            dict.fromkeys(["  ", "   ", "\n\n", "<|end|>"], TokenType.USER_DEFINED),
            {"tokenizer.ggml.add_space_prefix": False},
        ),
    ],
    ids=["Phi-3", "Gemma"],
)
def test_sentencepiece_quirks_as_in_llama_cpp(more, keys, tmp_path):
    path = write_vocabulary(tmp_path / "vocabulary.gguf", vocabularies.sentencepiece(more) | keys)
    fragments = ["<s>", "</s>", "<|end|>", "<|endoftext|>", "<tool é>", " ", "  ", "\n", "a", "bc", "é"]
    assert_agrees_with_llama_cpp(path, "a" + "".join(random.Random(0).choices(fragments, k=600)))


def split_by(patterns, *, behavior="isolated", invert=False, last=(), ignore_merges=False, model=None):
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), behavior, invert) for pattern in patterns]
    cuts = pre_tokenizers.Sequence([*splits, *last, TO_BYTES])
    model = model or vocabularies.trained(cuts, RESERVED, ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**model, ignore_merges=ignore_merges))
    backend.pre_tokenizer = cuts
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(RESERVED)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def patterns_of(name):
    """DeepSeek's files hold line breaks as they are."""
    return [p.replace(r"\r\n", "\r\n") for p in PRE_TOKENIZERS[name].patterns if p != DIGITS]


NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<|im_end|>"}


def gemma():
    model = vocabularies.trained(pre_tokenizers.Metaspace(), [*RESERVED, *BYTES, "▁▁"])
    model["merges"].insert(0, ("▁", "▁"))
    tokenizer = transformers.GemmaTokenizer(**model, **NAMED, add_bos_token=True)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("\n\n", "▁▁", "<b>")])
    return tokenizer


FAMILIES = {
    "Gemma": ("default", gemma),
    "Qwen": ("qwen2", lambda: transformers.Qwen2Tokenizer(**unsplit(), **NAMED)),
    "Phi-4": (
        "dbrx",
        lambda: split_by(patterns_of("dbrx"), behavior="removed", invert=True, model=unsplit()),
    ),
    "Mistral Nemo": ("tekken", lambda: split_by(patterns_of("tekken"), ignore_merges=True, model=unsplit())),
    "gpt-oss": ("gpt-4o", lambda: split_by(patterns_of("gpt-4o"), ignore_merges=True)),
    "DeepSeek V2": (
        "deepseek-llm",
        lambda: split_by(patterns_of("deepseek-llm"), last=[pre_tokenizers.Digits(individual_digits=True)]),
    ),
    "DeepSeek V3": ("deepseek-v3", lambda: split_by(patterns_of("deepseek-v3"), model=unsplit())),
}


def convert_vocabulary(folder):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    add_vocabulary(writer, folder, SimpleNamespace(vocab_size=1600, bos_token_id=None, eos_token_id=None))
    return vocabularies.finish(writer)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_or_supplied_tokenizer_reads_as_the_original(family, tmp_path):
    pre, build = FAMILIES[family]
    original = build()
    original.save_pretrained(tmp_path)
    path = convert_vocabulary(tmp_path)
    keys = metadata_of(path)
    assert keys["tokenizer.ggml.pre"] == pre
    assert_agrees_with_llama_cpp(path)
    files = {kind: (tmp_path / f"{kind}.json").read_bytes() for kind in ("tokenizer", "tokenizer_config")}
    for tokenizer in (Tokenizer(keys), Tokenizer(keys, files)):
        for text in TEXTS:
            ids = tokenizer.encode_prompt(text)
            assert ids == original.encode(text)
            spelled = b"".join(map(tokenizer.token_bytes, ids)).decode()
            assert spelled == original.decode(ids, skip_special_tokens=True)


def test_ignore_merges_is_not_dropped_where_it_matters(tmp_path):
    model = unsplit() | {"vocab": unsplit()["vocab"] | {"zq": len(unsplit()["vocab"])}}
    split_by(patterns_of("gpt-4o"), ignore_merges=True, model=model).save_pretrained(tmp_path)
    with pytest.raises(LayerlineError, match="ignore_merges"):
        convert_vocabulary(tmp_path)


def test_named_templates_are_converted_and_a_file_of_its_own_wins(tmp_path):
    gemma().save_pretrained(tmp_path)
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": named}))

    def templates():
        keys = metadata_of(convert_vocabulary(tmp_path))
        return keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]

    assert templates() == ("default", "tool_use")
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert templates() == ("a\nb", "tool_use")
