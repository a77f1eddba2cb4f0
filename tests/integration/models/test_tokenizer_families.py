"""Each family's way of reading text, on a small vocabulary that shows a cut in the wrong place."""

import base64
import functools
import json
import random
from types import SimpleNamespace

import gguf
import pytest
import tiktoken
import tokenizers
import transformers
from gguf import TokenType
from tokenizers import pre_tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from layerline.convert.tokenizer.byte_level import spell_bytes
from layerline.convert.tokenizer.pretokenizers import DIGITS, PRE_TOKENIZERS
from layerline.convert.tokenizer.vocabulary import add_vocabulary
from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support import vocabularies
from support.requirements import llama_cpp, new_llama_cpp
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
    if keys.get("tokenizer.ggml.pre") in ("tekken", "gpt-4o", "llama4", "minimax-m2"):
        # llama.cpp knows the case of ASCII letters only. We follow the publishers' patterns.
        text = text.replace("привет", "privet").replace("ï", "i")
    if keys.get("tokenizer.ggml.pre") in ("deepseek-coder", "deepseek-llm"):
        # And it takes any space for an ASCII one, even where a pattern lists it among Asian characters.
        text = text.replace("\u3000", " ")
    if keys["tokenizer.ggml.model"] == "gemma4":
        # It cuts at line breaks, which no token of the real vocabulary joins to other text.
        text = text.replace("\n", "\t")
    if keys.get("tokenizer.ggml.pre") == "kimi-k2":
        text = text.lower()  # It cuts Kimi's words at no capital.
    programs = new_llama_cpp if keys.get("tokenizer.ggml.pre") == "glm5" else llama_cpp
    expected = llama_cpp_ids(path, text, programs=programs)
    assert Tokenizer(keys).encode(text, add_special=True, parse_special=True) == expected


# llama.cpp reads `pixtral` as Llama 3, which its publisher does not. Only its newer build knows `glm5`.
@pytest.mark.parametrize(
    "pre",
    [
        pytest.param(pre, marks=[pytest.mark.long] * (pre == "glm5"))
        for pre in PRE_TOKENIZERS
        if pre != "pixtral"
    ],
)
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


def gemma(*special):
    model = vocabularies.trained(pre_tokenizers.Metaspace(), [*RESERVED, *BYTES, "▁▁"])
    model["merges"].insert(0, ("▁", "▁"))
    tokenizer = transformers.GemmaTokenizer(**model, **NAMED, add_bos_token=True)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("\n\n", "▁▁", "<b>")])
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


FAMILIES = {
    "Gemma": ("default", gemma),
    "Gemma 4": (None, lambda: gemma("<|turn>")),
    "Qwen 3.5": ("qwen35", lambda: transformers.Qwen3_5Tokenizer(**unsplit(), **NAMED)),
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
    assert keys.get("tokenizer.ggml.pre") == pre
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
    tokenizer = Tokenizer(metadata_of(convert_vocabulary(tmp_path)))
    assert tokenizer.encode_prompt("zq") == [model["vocab"]["zq"]]
    split_by(patterns_of("qwen2"), ignore_merges=True, model=model).save_pretrained(tmp_path)
    with pytest.raises(LayerlineError, match="ignore_merges"):
        convert_vocabulary(tmp_path)


def save_kimi(folder, ranks, tokenizer_class="TikTokenTokenizer"):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(ranks): {"content": "<|im_end|>", "special": True}}
    config = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_kimis_ranks_are_converted_to_what_tiktoken_reads(tmp_path):
    ids = unsplit()["vocab"]
    words = [spell_bytes(token) for token in sorted(ids, key=ids.get) if token not in RESERVED]
    ranks = {word: rank for rank, word in enumerate([*words, b"zqx"])}
    save_kimi(tmp_path, ranks)
    path = convert_vocabulary(tmp_path)
    assert_agrees_with_llama_cpp(path)
    tokenizer, (pattern,) = Tokenizer(metadata_of(path)), PRE_TOKENIZERS["kimi-k2"].patterns
    special = {"<|im_end|>": len(ranks)}
    judge = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    for text in [MIXED, "zqx", *TEXTS]:
        assert tokenizer.encode_prompt(text) == judge.encode(text, allowed_special="all")
    assert tokenizer.stop_ids == {len(ranks)}


def test_other_or_damaged_ranks_are_refused(tmp_path):
    save_kimi(tmp_path, {b"a": 0}, "OtherTokenizer")
    with pytest.raises(LayerlineError, match="OtherTokenizer"):
        convert_vocabulary(tmp_path)
    save_kimi(tmp_path, {})
    for line in (b"YQ==", b"? 1", b"YQ== one", b"YQ== -1"):
        (tmp_path / "tiktoken.model").write_bytes(line)
        with pytest.raises(LayerlineError, match=r"tiktoken\.model"):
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
