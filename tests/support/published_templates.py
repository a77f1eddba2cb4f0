"""Knows the chat templates that llama.cpp collects, and the tokens that their models' vocabularies have."""

import re
from functools import cache

from gguf import TokenType

from support.chats import Prompter, markers_in
from support.requirements import LLAMA_CPP_MODELS, llama_cpp_models
from support.vocabularies import byte_level

# These are for speech and translation, and hold no conversation.
_NOT_CHATS = re.compile("-tts|-ASR|translategemma")
# Their calls cannot be read, so they are refused tools.
UNREADABLE = ["IFM-K2-Horizon", "thinkingmachines-Inkling"]
# llama.cpp has no template of these models. Each is its predecessor's, with the changes of form made here.
_SUCCESSORS = {
    "DeepSeek-V4.1": (
        "deepseek-ai-DeepSeek-V4",
        {
            r"(?<=dsml_token \+ ')(?:tool_)?(?=calls|invoke|parameter)": " ",
            r"\{\{- bos_token -}}": "{{ bos_token }}{% if thinking %}<\uff5cSystem\uff5c>Reasoning Effort: "
            "{{ {'low': 50, 'high': 75, 'xhigh': 75, 'max': 100}[reasoning_effort or 'high'] + 0 }}"
            "{% endif %}",
        },
    ),
    "GLM-5.2": (
        "GLM-4.7-Flash",
        {"<sop>": "<sop><|system|>Reasoning Effort: {{ 'high' if reasoning_effort == 'high' else 'max' }}"},
    ),
    "GLM-5.3": (
        "GLM-4.7-Flash",
        {
            "<sop>": "<sop><|system|>Reasoning Effort: "
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}",
            r"\{\{[^{}]*enable_thinking[^{}]*}}": "{{ '<think>' -}}",
        },
    ),
}
_COLLECTED = {path.stem for path in LLAMA_CPP_MODELS.glob("templates/*.jinja")}
NAMES = sorted(name for name in _COLLECTED - {*UNREADABLE} | {*_SUCCESSORS} if not _NOT_CHATS.search(name))
# These end a completion, beside those that the tokenizer knows by name.
_ENDS = {
    "Apertus": ["<|assistant_end|>"],
    "Cohere": ["<|END_OF_TURN_TOKEN|>"],
    "GLM": ["<|user|>", "<|observation|>"],
    r"GigaChat3\.1": ["<|message_sep|>"],
    "Inkling": ["<|content_model_end_sampling|>"],
    "Kimi-K3": ["<|end_of_msg|>"],
    "M1": ["<end_of_sentence>"],
    "MiniMax-M[23]": ["[e~["],
    "Nano-v2": ["<SPECIAL_12>"],
    "Reka": ["<sep>"],
    "Seed": ["<seed:eos>"],
    "Solar": ["<|calls|>", "<|flush|>"],
    "gemma-2": ["<end_of_turn>"],
    "gemma-4": ["<turn|>", "<|tool_response>"],
    "gpt-oss|llm-jp": ["<|return|>", "<|call|>"],
    "Hy3": ["<\uff5chy_eos:opensource\uff5c>"],
    "Laguna": ["</assistant>"],
    "ling-3": ["<|role_end|>"],
    "muse": ["<|eot|>"],
}
# These are control tokens that do not look like a tag, or that the template never writes.
_MORE = {
    "V3.2|V4": ["\uff5cDSML\uff5c"],
    "LFM": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "Llama-3": ["<|python_tag|>"],
    "M3": ["]<]minimax[>["],
}


def source_of(name):
    if name in _SUCCESSORS:
        predecessor, changes = _SUCCESSORS[name]
        source = source_of(predecessor)
        for pattern, replacement in changes.items():
            source, count = re.subn(pattern, replacement, source)
            assert count, pattern
        return source
    # Otherwise midnight could fall between two renderings.
    return (llama_cpp_models() / f"templates/{name}.jinja").read_text().replace("strftime_now(", "(")


def _listed(table, name):
    return [token for pattern, tokens in table.items() if re.search(pattern, name) for token in tokens]


def prompter_with(source, ends=(), more=(), *, special=True):
    """Unless `special` is set, only the `ends` are control tokens, and `more` are user-defined."""
    # MiniMax-M3's `<item>` is a key like any other.
    markers = [
        tag for tag in markers_in(source) if not any(tag in token for token in (*more, "<item></item>"))
    ]
    kinds = dict.fromkeys([*markers, *more], TokenType.CONTROL) if special else {}
    kinds |= {} if special else dict.fromkeys(more, TokenType.USER_DEFINED)
    vocabulary = byte_level(kinds | dict.fromkeys(ends, TokenType.CONTROL))
    tokens = vocabulary["tokenizer.ggml.tokens"]
    return Prompter(source, vocabulary | {"tokenizer.ggml.eos_token_ids": list(map(tokens.index, ends))})


@cache
def prompter_of(name, special=True):
    source = source_of(name)
    known = [token for token in markers_in(source) if re.fullmatch(r"<.(im_end|eom_id|end.of.\w+).>", token)]
    known += ["<|end|>"] * bool(re.search("Apriel|Phi", name))
    return prompter_with(source, [*known, *_listed(_ENDS, name)], _listed(_MORE, name), special=special)
