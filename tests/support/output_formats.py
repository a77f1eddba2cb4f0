"""Offers templates with their output formats, a vocabulary of bytes, and ways to try parsers and grammars."""

import json
import re
from functools import cache
from itertools import pairwise

from gguf import TokenType
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from layerline_coordinator.chat_template.template import ChatTemplate
from layerline_coordinator.interface.output_format import OutputPart, Tool
from layerline_coordinator.parsers.derived_format import DerivedFormat
from layerline_coordinator.parsers.detection import detect_output_format
from layerline_coordinator.parsers.harmony import HarmonyFormat
from layerline_coordinator.tokenizer.tokenizer import Tokenizer
from support.requirements import public_data
from support.vocabularies import sentencepiece

PUBLISHED = {
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
    "r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "gemma": "google-gemma-2-2b-it",
    "llama": "meta-llama-Llama-3.1-8B-Instruct",
    "phi": "microsoft-Phi-3.5-mini-instruct",
    "nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "gpt-oss": "openai-gpt-oss-120b",
}


def writing(calls, *, reasoning="", content="{{ m.content }}"):
    """Returns a small template that writes a message `m` with these pieces of Jinja."""
    return (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: "
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}{content}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}"
        "</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


def each_call(body, separator=""):
    """In the body, `c` is a call's name and arguments."""
    between = f"{{{{ '' if loop.last else {separator!r} }}}}"
    return f"{{% for call in m.tool_calls %}}{{% set c = call.function %}}{body}{between}{{% endfor %}}"


_NAMED = "[TOOL_CALLS]{{ c.name }}ID[ARGS]{{ c.arguments | tojson }}"
MADE_UP = {
    "named": writing(each_call(_NAMED.replace("ID", ""))),
    "named with ids": writing(each_call(_NAMED.replace("ID", "[CALL_ID]{{ call.id }}"))),
}
_OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}'
# These are just enough of a template for each format, for tests that need no publisher's.
SMALL = {
    "hermes": writing(
        each_call("<tool_call>\n" + _OBJECT + "}\n</tool_call>", "\n"),
        reasoning="<think>\n{{ m.reasoning_content }}\n</think>\n\n",
    ),
    "llama": writing(
        "{% set c = m.tool_calls[0].function %}" + _OBJECT.replace('"arguments"', '"parameters"') + "}"
    ),
    "list": writing("[TOOL_CALLS][" + each_call(_OBJECT + ', "id": "{{ call.id }}"}', ", ") + "]"),
    "named": MADE_UP["named with ids"],
    "harmony": "<|start|><|channel|><|message|><|end|>",
}
MARKERS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]"],
    *["[ARGS]", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
]
SPELLINGS = [bytes([byte]) for byte in range(256)] + [marker.encode() for marker in MARKERS]
EOS = len(SPELLINGS)
CONTROLS = {marker: 256 + i for i, marker in enumerate(MARKERS)}
_ENDS = re.compile(r"(<\|(im_end|eot_id|return|call)\|>|</s>)\s*$")
_TOKENIZER = Tokenizer(sentencepiece(dict.fromkeys(["<|im_end|>", "<|end|>"], TokenType.CONTROL)))

# Both schemas have a `$defs/item`, and they differ.
WEATHER = Tool(
    "get_weather",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"$ref": "#/$defs/item"}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"item": {"type": "integer", "minimum": 1, "maximum": 9}},
    },
)
TREE = Tool(
    "get",
    {
        "properties": {"leaf": {"$ref": "#/$defs/item"}, "next": {"$ref": "#"}},
        "required": ["leaf"],
        "additionalProperties": False,
        "$defs": {"item": {"enum": ["a", "b"]}},
    },
)
NOW = Tool("now", None)
TOOLS = [WEATHER, TREE, NOW]


@cache
def detected(source):
    return detect_output_format(ChatTemplate({"tokenizer.chat_template": source}, _TOKENIZER), _TOKENIZER)


def format_of(source, special=False):
    """Returns a template's output format. With `special`, the `MARKERS` are control tokens."""
    plain, controls = detected(source)[1], CONTROLS if special else {}
    return (
        HarmonyFormat(controls)
        if isinstance(plain, HarmonyFormat)
        else DerivedFormat(plain.layout, controls, ())
    )


class Family:
    """Holds one model family's chat template and the output format that is detected from it."""

    def __init__(self, name):
        self.source = MADE_UP.get(name) or (public_data("templates") / f"{PUBLISHED[name]}.jinja").read_text()
        self._chat, self.output_format = detected(self.source)

    def render(self, messages, tools=None, **variables):
        listed = tools and [
            {"type": "function", "function": {"name": t.name, "description": "", "parameters": t.parameters}}
            for t in tools
        ]
        return self._chat.render(self.output_format.history(messages), tools=listed, variables=variables)

    def prompt(self, tools=None, effort=None):
        text = self.render([{"role": "user", "content": "Hi"}], tools, **self.output_format.variables(effort))
        return text + self.output_format.opening(text, effort, has_tools=bool(tools))

    def written(self, tools=None, content=None, reasoning=None, calls=()):
        """Returns the prompt, and what a model would write after it if it wrote as its template does."""
        prompt = self.prompt(tools)
        message = {"role": "assistant", "content": content, "tool_calls": [call(*each) for each in calls]}
        if reasoning:
            message["reasoning_content"] = reasoning
        whole = self.render([{"role": "user", "content": "Hi"}, message], tools, add_generation_prompt=False)
        assert whole.startswith(prompt)
        return prompt, _ENDS.sub("", whole.removeprefix(prompt))


family = cache(Family)


def call(name, arguments, call_id="call_of_another_server"):
    return {"id": call_id, "type": "function", "function": {"arguments": arguments, "name": name}}


def joined(parts):
    """Joins neighbouring parts of one kind, so that the result does not show where the text was cut."""
    whole = []
    for part in parts:
        assert part.text
        if whole and whole[-1].kind == part.kind != "call":
            part = OutputPart(part.kind, whole.pop().text + part.text)
        whole.append(part)
    return whole


def read(output_format, text, use=None, constraint=None, prompt="", cuts=(), cut=False):
    """Parses a text, and checks that it gives the same whole, cut at `cuts`, and in single characters."""
    results = []
    for places in ((), sorted(cuts), range(len(text))):
        parser = output_format.new_parser(prompt, use, constraint)
        if parser is None:
            return [OutputPart("content", text)] if text else []
        parts = [part for a, b in pairwise([0, *places, len(text)]) for part in parser.push(text[a:b])]
        results.append(joined(parts + parser.finish(cut=cut)))
    assert results[0] == results[1] == results[2]
    return results[0]


def text_of(parts, kind):
    return "".join(part.text for part in parts if part.kind == kind)


def calls_of(parts):
    return [(a.text, json.loads(b.text)) for a, b in pairwise([*parts, None]) if a.kind == "call"]


class _Bytes:
    """Presents to llguidance a vocabulary with one token for each byte and one for each marker."""

    tokens = [*SPELLINGS, b"</s>"]
    eos_token_id = EOS
    bos_token_id = None

    def __init__(self, special):
        self.special_token_ids = [EOS, *(CONTROLS.values() if special else ())]

    def __call__(self, text):
        return list(text)


@cache
def byte_vocabulary(special=False):
    return LLTokenizer(TokenizerWrapper(_Bytes(special)))


def matcher(grammar, special=False):
    """Compiles a grammar.

    With `special`, markers are control tokens, and otherwise tokens that spell text.
    """
    made = LLMatcher(byte_vocabulary(special), grammar, log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def tokens_of(text, markers=MARKERS):
    pieces = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
    return [t for piece in pieces for t in ([CONTROLS[piece]] if piece in markers else piece.encode())]


def accepts(grammar, text, special=False):
    made, tokens = matcher(grammar, special), tokens_of(text)
    return made.try_consume_tokens(tokens) == len(tokens) and made.is_accepting()


def walk(made, random, lures, markers=()):
    """Returns a whole output, made of random tokens and of as much of random lures as the grammar allows."""
    made, tokens = made.deep_copy(), []
    for _ in range(3000):
        if made.is_accepting() and (made.is_stopped() or random.random() < 0.15):
            return b"".join(SPELLINGS[token] for token in tokens).decode()
        lure = tokens_of(random.choice(lures), markers)
        step = lure[: made.validate_tokens(lure)] if random.random() < 0.8 else []
        if not step:
            allowed = [token for token, bias in enumerate(made.compute_logit_bias()[:EOS]) if bias]
            step = [random.choice(allowed)] if allowed else []
        assert made.consume_tokens(step), made.get_error()
        tokens += step
    raise AssertionError(f"the walk does not end: {tokens}")
