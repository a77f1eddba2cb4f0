"""Checks the tokenizers that are built from a GGUF's metadata."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.convert.tokenizer.pretokenizers import PRE_TOKENIZERS
from layerline.errors import LayerlineError
from layerline_coordinator.tokenizer.gguf_vocabulary import read_vocabulary
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support.requirements import llama_cpp_models, public_data
from support.vocabularies import (
    BOS,
    CONTROL,
    EOS,
    EOT,
    PADDING,
    TOOL,
    byte_level,
    metadata,
    metadata_of,
    sentencepiece,
)

seeded = settings(derandomize=True, deadline=None, database=None)


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special=False, parse_special=False)


def pieces(tokenizer, text):
    return [tokenizer.token_bytes(token) for token in plain(tokenizer, text)]


def assert_passes_llama_cpps_cases(path, keys):
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    tokenizer = Tokenizer(keys)
    for text, line in zip(texts, lines, strict=True):
        assert plain(tokenizer, text) == [int(token) for token in line.split()], (path.name, text)


def test_llama_cpps_cases():
    paths = sorted(public_data("vocab").glob("*.gguf"))
    assert paths
    for path in paths:
        assert_passes_llama_cpps_cases(path, metadata_of(path))


@pytest.mark.parametrize(
    "name",
    ["gemma-4", "qwen35", *(pytest.param(name, marks=pytest.mark.long) for name in ("qwen2", "llama-bpe"))],
)
@pytest.mark.slow
def test_llama_cpps_cases_for_large_vocabularies(name):
    """Qwen3-Next has Qwen 2's vocabulary, and SmolLM3 has Llama 3's."""
    path = llama_cpp_models() / f"ggml-vocab-{name}.gguf"
    assert_passes_llama_cpps_cases(path, metadata_of(path))


def test_a_sentencepiece_vocabulary_that_lost_its_scores_still_reads_as_its_publishers():
    path = public_data("vocab") / "ggml-vocab-llama-spm.gguf"
    assert_passes_llama_cpps_cases(path, metadata_of(path) | {"tokenizer.ggml.scores": [-1000.0] * 32000})


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
@settings(seeded, max_examples=12)
@given(text=st.text())
def test_byte_level_tokens_spell_the_text(pre, text):
    assert b"".join(pieces(Tokenizer(byte_level(pre=pre)), text)) == text.encode()


@seeded
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_sentencepiece_tokens_spell_the_text_after_a_space(text):
    assert b"".join(pieces(Tokenizer(sentencepiece()), text)) == b" " + text.encode()


def test_sentencepiece_merges_by_score():
    assert pieces(Tokenizer(sentencepiece(add_space_prefix=False)), "abc ab") == [b"a", b"bc", b" ", b"ab"]


def test_llama3_takes_a_known_word_whole():
    assert pieces(Tokenizer(byte_level(pre="llama-bpe")), "abc") == [b"abc"]
    assert pieces(Tokenizer(byte_level(pre="smollm")), "abc") == [b"ab", b"c"]


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
def test_control_tokens_are_read_only_on_request_and_user_tokens_always(build):
    tokenizer = Tokenizer(build(add_space_prefix=False))
    assert tokenizer.encode("<s><tool é>", add_special=False, parse_special=True) == [BOS, TOOL]
    assert pieces(tokenizer, "<s><tool é>") == [b"<", b"s", b">", "<tool é>".encode()]
    assert [tokenizer.token_bytes(token) for token in (0, BOS, CONTROL, PADDING)] == [b""] * 4
    assert tokenizer.special_texts.items() >= {"bos_token": "<s>", "eos_token": "</s>"}.items()
    assert tokenizer.max_token_bytes == len("<|a_long_control_token|>")


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        (byte_level(), "<tool é>", [TOOL]),
        (byte_level(pre="llama-bpe"), "<tool é>", [BOS, TOOL]),
        (byte_level(pre="llama-bpe", add_bos_token=False), "<tool é>", [TOOL]),
        (byte_level(add_bos_token=True), "<s><tool é>", [BOS, TOOL]),
        (byte_level(add_bos_token=True, bos_token_id=None), "<tool é>", [TOOL]),
        (byte_level(add_eos_token=True), "<tool é>", [TOOL, EOS]),
        (sentencepiece(), "", [BOS]),
    ],
)
def test_special_tokens_are_added_once_and_as_the_model_says(keys, text, expected):
    assert Tokenizer(keys).encode(text, add_special=True, parse_special=True) == expected


@pytest.mark.parametrize("text", ["<tool é>", "<s><tool é>"])
def test_a_prompt_has_one_bos_and_is_left_open(text):
    assert Tokenizer(byte_level(add_bos_token=True, add_eos_token=True)).encode_prompt(text) == [BOS, TOOL]


def test_there_may_be_more_embeddings_than_tokens_but_not_fewer():
    size = len(Tokenizer(byte_level()).spellings)
    assert Tokenizer(byte_level(), embeddings=size + 7).token_bytes(size + 6) == b""
    with pytest.raises(LayerlineError, match=f"only {size - 1} embeddings"):
        Tokenizer(byte_level(), embeddings=size - 1)


def test_a_file_that_names_no_pre_tokenizer_works_with_a_warning(caplog):
    assert pieces(Tokenizer(byte_level(pre=None)), "ab") == [b"ab"]
    assert "no pre-tokenizer" in caplog.text


def stop_texts(keys):
    return {keys["tokenizer.ggml.tokens"][token] for token in Tokenizer(keys).stop_ids} - {"<|eot_id|>"}


def test_gpt_oss_goes_on_after_a_message_and_shows_its_frame():
    harmony = dict.fromkeys(["<|end|>", "<|channel|>", "<|return|>", "<|call|>"], TokenType.CONTROL)
    end = len(Tokenizer(byte_level()).spellings)
    keys = byte_level(harmony, eot_token_id=end)
    assert stop_texts(keys) == {"</s>", "<|return|>", "<|call|>"}
    assert [Tokenizer(keys).token_bytes(end + i) for i in range(4)] == [b"<|end|>", b"<|channel|>", b"", b""]
    assert stop_texts(byte_level({"<|end|>": TokenType.USER_DEFINED})) == {"</s>", "<|end|>"}


def test_gemma_ends_in_two_ways_and_html_is_not_one():
    gemma = {"<eos>": TokenType.CONTROL, "<end_of_turn>": TokenType.NORMAL, "</s>": TokenType.USER_DEFINED}
    assert stop_texts(sentencepiece(gemma, eos_token_id=EOT)) == {"<eos>", "<end_of_turn>"}


@pytest.mark.parametrize(
    ("controls", "texts", "ends"),
    [
        ("<|turn> <turn|>", "<|tool_response> <tool_response|>", "<turn|> <|tool_response>"),
        ("[gMASK] <|user|> <|observation|> <|assistant|>", "", "<|user|> <|observation|>"),
        ("<|user|> <|assistant|>", "[EOS]", ""),
        ("[EOS] [EOT] <|im_middle|>", "", "[EOS] [EOT]"),
        ("[EOS] <|open|> <|close|> <|sep|>", "<|end_of_msg|>", "[EOS] <|end_of_msg|>"),
        ("\uff5cDSML\uff5c", *["<\uff5cend\u2581of\u2581sentence\uff5c>"] * 2),
        ("]~b]", "[e~[", "[e~["),
        ("<|eot|> <|eom|>", "", "<|eot|>"),
        ("<|end|> <|flush|> <|calls|>", "", "<|flush|> <|calls|>"),
    ],
    ids=["Gemma 4", "GLM", "not GLM", "Kimi", "Kimi K3", "DeepSeek", "MiniMax", "Muse", "Solar Open"],
)
def test_a_familys_ends_stop_although_its_file_does_not_declare_them(controls, texts, ends):
    more = dict.fromkeys(controls.split(), TokenType.CONTROL) | dict.fromkeys(
        texts.split(), TokenType.USER_DEFINED
    )
    assert stop_texts(byte_level(more)) == {"</s>", *ends.split()}


@pytest.mark.parametrize("named", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_4_merges_by_its_list_and_gets_bos_whatever_its_file_says(named):
    tokenizer = Tokenizer(sentencepiece(**named, merges=["a b"], bos_token_id=BOS, add_bos_token=False))
    assert tokenizer.encode_prompt("") == [BOS]
    assert pieces(tokenizer, "abc é") == [b"ab", b"c", b" ", b"\xc3", b"\xa9"]


def test_ollamas_gemma_4_spells_bytes_though_it_marks_their_tokens_as_text():
    keys = sentencepiece(model="llama", pre="gemma4", merges=["a b"])
    types = keys["tokenizer.ggml.token_type"]
    types[:] = [TokenType.NORMAL if kind == TokenType.BYTE else kind for kind in types]
    assert pieces(Tokenizer(keys), "é") == [b"\xc3", b"\xa9"]


@pytest.mark.parametrize(("architecture", "pre"), [("mistral3", "tekken"), ("llama", "default")])
def test_ollamas_ministral_has_the_pre_tokenizer_that_it_does_not_name(architecture, pre):
    assert read_vocabulary(byte_level(pre="default") | {"general.architecture": architecture}).pre == pre


@pytest.mark.parametrize(("architecture", "expected"), [("phi3", b" a"), ("llama", b" \na")])
def test_phi3_drops_the_space_after_a_turns_token_whatever_the_model_is_called(architecture, expected):
    keys = sentencepiece(dict.fromkeys(["<|assistant|>", "<|end|>"], TokenType.CONTROL))
    tokenizer = Tokenizer(keys | {"general.architecture": architecture, "general.name": "Tuned"})
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_prompt("<|assistant|>\na"))) == expected


def test_declared_and_well_known_ends_stop():
    assert Tokenizer(byte_level()).stop_ids == {EOS, EOT}
    all_text = byte_level(token_type=None, eos_token_id=None)
    assert Tokenizer(all_text).stop_ids == {EOT}
    declared = byte_level(eot_token_id=20, eom_token_id=21, eos_token_ids=[22])
    assert Tokenizer(declared).stop_ids == {EOS, EOT, 20, 21, 22}


@pytest.mark.parametrize(
    ("keys", "reason", "named"),
    [
        (byte_level(pre="chatglm"), "UnsupportedModel", "chatglm"),
        (byte_level(model="bert"), "UnsupportedModel", "bert"),
        ({}, "InvalidModel", "no vocabulary"),
        (byte_level(model=None), "InvalidModel", "tokenizer.ggml.model"),
        (byte_level(tokens=[]), "InvalidModel", "tokens"),
        (byte_level(tokens=[1, 2]), "InvalidModel", "tokens"),
        (byte_level(token_type=[1]), "InvalidModel", "token_type"),
        (byte_level(merges=None), "InvalidModel", "merges"),
        (byte_level(merges=["b a"]), "InvalidModel", "'b a'"),
        (byte_level(eos_token_id=9999), "InvalidModel", "eos_token_id"),
        (sentencepiece(scores=None), "InvalidModel", "scores"),
        (
            metadata({"a": 1, "b": 1, "c": TokenType.BYTE}, model="llama", scores=[0] * 3),
            "InvalidModel",
            "'c'",
        ),
        (metadata({"a": 1, "b": 1, "c" * 999: 1}, model="llama", scores=[0] * 3), "InvalidModel", "999"),
    ],
)
def test_refusals_name_their_cause(keys, reason, named):
    with pytest.raises(LayerlineError, match=named) as raised:
        Tokenizer(keys)
    assert raised.value.reason == reason


scalars = st.integers(-1, 300) | st.floats() | st.booleans() | st.text("ab <>", max_size=4)


@settings(seeded, max_examples=200)
@given(build=st.sampled_from([byte_level, sentencepiece]), data=st.data())
def test_damaged_metadata_is_refused_or_works(build, data):
    keys = build()
    key = data.draw(st.sampled_from(sorted(keys)))
    if isinstance(keys[key], list) and data.draw(st.booleans()):
        keys[key][data.draw(st.integers(0, len(keys[key]) - 1))] = data.draw(scalars)
    else:
        keys[key] = data.draw(scalars | st.lists(scalars, max_size=3))
    try:
        tokenizer = Tokenizer(keys)
    except LayerlineError:
        return
    ids = tokenizer.encode("<s>abc é\0", add_special=True, parse_special=True)
    assert all(0 <= token < len(tokenizer.spellings) for token in [*ids, *tokenizer.stop_ids])


def test_a_lone_surrogate_is_the_requests_fault():
    with pytest.raises(LayerlineError, match="surrogate") as raised:
        plain(Tokenizer(byte_level()), "a\ud800")
    assert raised.value.reason == "InvalidRequest"


@pytest.mark.parametrize(
    "keys", [sentencepiece(), *(byte_level(pre=pre) for pre in ("llama-bpe", "gpt-4o", "deepseek-llm"))]
)
def test_long_runs_take_no_quadratic_time(keys):
    text = "".join(unit * 50_000 for unit in (" ", "日", "A", "ab", "<", "\n "))
    started = time.process_time()
    plain(Tokenizer(keys), text)
    assert time.process_time() - started < 3


def test_other_threads_run_and_encode_during_a_long_text():
    tokenizer = Tokenizer(sentencepiece())
    rounds = 0
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(plain, tokenizer, "<s>abc " * 100_000)
        while not long.done():
            assert tokenizer.encode("<s>", add_special=False, parse_special=True) == [BOS]
            rounds += 1
            time.sleep(0.001)
    assert BOS not in long.result()
    assert rounds > 10


def test_a_gemma_vocabulary_that_leaves_its_settings_out_reads_as_one_that_has_them():
    tokens = ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "\u2581", "a"]
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.NORMAL] * 3]
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens)}
    tokenizer = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer.encode_prompt("<start_of_turn>a a") == [1, 3, 5, 4, 5]
