"""Checks tokenizer files and chat templates that the user supplies in place of the GGUF's."""

import codecs
import json

import pytest
import tokenizers
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support.vocabularies import BOS, CONTROL, EOS, EOT, PADDING, TOOL, byte_level, sentencepiece

TOKENS = byte_level()["tokenizer.ggml.tokens"]
SIZE = len(TOKENS)
A, B, AB = map(TOKENS.index, ["a", "b", "ab"])
USER = [{"role": "user", "content": "hi"}]
TEMPLATE = "{% for m in messages %}\n{{ m.content }}{{ '\n' }}\n{% endfor %}\n{{ eos_token }}\n"


def tokenizer_json(renamed=None, added=(), first=None):
    """Returns the tokenizer.json of `byte_level()`, changed to read capitals as small letters."""
    tokens = [(renamed or {}).get(token, token) for token in TOKENS]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, [("a", "b")]))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens([*tokens[:TOOL], *added])
    backend.add_tokens([tokenizers.AddedToken(tokens[TOOL], rstrip=True, normalized=False)])
    backend.enable_truncation(1)
    if first:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{first} $A", special_tokens=[(first, backend.token_to_id(first))]
        )
    return backend.to_str(pretty=True).encode()


def config(**keys):
    return {"tokenizer_config": json.dumps(keys, indent=1).encode()}


def opened(supplied, keys=None, embeddings=None):
    keys = (keys or byte_level()) | {"tokenizer.chat_template": "the GGUF's"}
    tokenizer = Tokenizer(keys, supplied, embeddings)
    return tokenizer, ChatTemplate(keys, tokenizer, supplied)


def assert_refused(named, *arguments):
    with pytest.raises(LayerlineError, match=named) as raised:
        opened(*arguments)
    assert raised.value.reason in ("InvalidModel", "UnsupportedModel")


@pytest.mark.parametrize(
    "keys", [byte_level(pre="unheard-of"), byte_level(model="t5"), {"tokenizer.ggml.model": "no_vocab"}]
)
def test_a_tokenizer_json_runs_as_written_where_the_ggufs_would_be_refused(keys):
    tokenizer, _ = opened({"tokenizer": tokenizer_json(first="<s>")}, keys, SIZE)
    assert tokenizer.encode_prompt("AB<tool é>  a</s>") == [BOS, AB, TOOL, A, EOS]
    assert tokenizer.encode_prompt("<s>a") == [BOS, A]
    assert EOS not in tokenizer.encode("</s>", add_special=False, parse_special=False)
    assert [tokenizer.token_bytes(token) for token in (AB, TOOL, EOS)] == [b"ab", "<tool é>".encode(), b""]
    assert tokenizer.stop_ids == {EOS, EOT}


def test_reserved_tokens_may_be_renamed_and_spare_embeddings_filled():
    file = tokenizer_json({TOKENS[CONTROL]: "<|im_end|>"}, added=["<new>", "<no row>"])
    tokenizer, _ = opened({"tokenizer": file}, None, SIZE + 1)
    assert tokenizer.encode_prompt("<|im_end|><new>") == [CONTROL, SIZE]
    assert CONTROL in tokenizer.stop_ids
    assert max(tokenizer.encode_prompt("<no row>")) < SIZE


def test_added_tokens_keep_their_ids_or_are_refused():
    file = json.loads(tokenizer_json(added=["<new>"]))
    file["added_tokens"][-1]["id"] = SIZE + 2
    more = {"[PAD900]": TokenType.UNUSED, "[PAD901]": TokenType.UNUSED, "<new>": TokenType.CONTROL}
    assert_refused("'<new>' is its token", {"tokenizer": json.dumps(file).encode()}, byte_level(more))


@pytest.mark.parametrize(
    ("file", "keys", "embeddings", "named"),
    [
        (tokenizer_json({"x": "y", "y": "x"}), None, None, "'y' is its token"),
        (tokenizer_json({"abc": "abd"}), None, None, "is 'abd', and the model's is 'abc'"),
        (tokenizer_json({"<s>": "</s>", "</s>": "<s>"}), None, None, "'</s>' is its token 1"),
        (tokenizer_json(), byte_level({"<think>": TokenType.USER_DEFINED}), None, "lacks .*<think>"),
        (tokenizer_json(), sentencepiece(), None, "not this model's"),
        (tokenizer_json(), {"general.name": "bare"}, SIZE - 1, "has room for"),
        (tokenizer_json(), {"general.name": "bare"}, 32000, "for 32,000 embeddings"),
        (tokenizer_json(added=["<new>"], first="<new>"), None, SIZE, "no embedding"),
        (tokenizer_json().replace(b'"ByteLevel"', b'"Whitespace"'), None, None, "neither byte-level"),
        (tokenizer_json()[:-9], None, None, "not a valid tokenizer.json"),
        (config(eos_token="</s>")["tokenizer_config"], None, None, "not a valid tokenizer.json"),
        (tokenizer_json().decode().encode("utf-16"), None, None, "not UTF-8"),
    ],
    ids=range(12),
)
def test_a_tokenizer_that_does_not_suit_is_refused(file, keys, embeddings, named):
    assert_refused(named, {"tokenizer": file}, keys, embeddings)


def test_a_config_names_tokens_in_either_way_and_the_ggufs_ends_stay():
    supplied = config(
        bos_token={"__type": "AddedToken", "content": "<unk>"},
        eos_token="[PAD6]",
        pad_token="<never given a row>",
        add_bos_token=True,
        add_eos_token=True,
        added_tokens_decoder={CONTROL: {"content": TOKENS[CONTROL], "lstrip": True}, 9999: {"content": "?"}},
        chat_template="{{ bos_token }}{{ messages | length }}{{ eos_token }}",
    )
    tokenizer, chat = opened(supplied)
    assert tokenizer.encode(f"a {TOKENS[CONTROL]}", add_special=True, parse_special=False) == [
        0,
        A,
        CONTROL,
        PADDING,
    ]
    assert tokenizer.stop_ids == {EOS, EOT, PADDING}
    assert chat.render(USER) == "<unk>1[PAD6]"


def test_a_config_can_take_away_bos_and_the_first_space():
    tokenizer, chat = opened(config(bos_token=None, add_prefix_space=False), sentencepiece())
    assert [tokenizer.token_bytes(token) for token in tokenizer.encode_prompt("a")] == [b"a"]
    assert chat.render(USER) == "the GGUF's"


def test_named_templates_are_chosen_by_tools_and_a_template_file_wins():
    named = [{"name": name, "template": name + "{# messages #}"} for name in ("rag", "tool_use", "default")]
    _, chat = opened(config(chat_template=named))
    assert (chat.render(USER), chat.render(USER, tools=[{}])) == ("default", "tool_use")
    _, chat = opened(config(chat_template=named) | {"chat_template": TEMPLATE.encode()})
    assert chat.render(USER, tools=[{}]) == "hi\n\n</s>"


@pytest.mark.parametrize("template", [TEMPLATE.encode(), config(chat_template=TEMPLATE)["tokenizer_config"]])
def test_files_saved_on_windows_give_the_same(template):
    files = {"tokenizer": tokenizer_json(), "chat_template": template} | config(add_bos_token=True)
    tokenizer, chat = opened({k: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") for k, data in files.items()})
    assert tokenizer.encode_prompt("BA") == [BOS, B, A]
    assert chat.render(USER) == "hi\n\n</s>"


@pytest.mark.parametrize(
    ("supplied", "named"),
    [
        (config(eos_token="<|im_end|>"), "eos_token.*not one of the model's"),
        (config(add_bos_token=True, bos_token=None), "no file names a bos_token"),
        (config(added_tokens_decoder={BOS: {"content": "<bos>"}}), "token 1 is '<bos>'"),
        (config(bos_token=7), "bos_token"),
        (config(hidden_size=64), "has none of"),
        (config(chat_template=[{"name": "rag", "template": TEMPLATE}]), "named 'default'"),
        ({"tokenizer_config": b"{"}, "Invalid JSON"),
        ({"tokenizer_config": b"[" * 100_000}, "Invalid JSON"),
        ({"chat_template": b"{{ messages }}\n{{ .Prompt }}"}, "line 2"),
        ({"chat_template": b"chatml"}, "uses `messages`"),
        ({"chat_template": b'{"chat_template": "{{ messages }}",}'}, "JSON"),
        ({"chat_template": "{{ messages }}é".encode("cp1252")}, "not UTF-8"),
    ],
    ids=range(12),
)
def test_a_bad_config_or_template_is_refused_when_the_model_opens(supplied, named):
    assert_refused(named, supplied)


values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1 << 33) | st.sampled_from(["", "a", "ab", "<s>", "BPE"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "a"]), inner),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(data=st.data())
def test_a_damaged_tokenizer_json_is_refused_or_stays_within_the_embeddings(data):
    file = place = json.loads(tokenizer_json(added=["<new>"], first="<s>"))
    while True:
        key = data.draw(st.sampled_from(sorted(place) if isinstance(place, dict) else range(len(place))))
        if not (isinstance(place[key], dict | list) and place[key] and data.draw(st.integers(0, 3))):
            break
        place = place[key]
    place[key] = data.draw(values)
    try:
        tokenizer = Tokenizer(byte_level(), {"tokenizer": json.dumps(file).encode()}, SIZE)
    except LayerlineError:
        return
    assert all(0 <= token < SIZE for token in tokenizer.encode_prompt("<s>abc é\0<new><tool é>"))
