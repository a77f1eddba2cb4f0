"""Runs seeded conversations through every chat template that llama.cpp collects.

LAYERLINE_CHAT_SEED picks other conversations.
"""

import json
import os
import random
import re
from itertools import count

import pytest
from jinja2 import TemplateError

from support.chats import called, said, tool
from support.published_templates import NAMES, prompter_of

SEED = os.environ.get("LAYERLINE_CHAT_SEED", "0")
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", NAMES)]
# transformers renders no chat with these unless it is given tools or further variables.
NEEDS_MORE = re.compile("tool_use|firefunction")

ORDERS = [
    "system developer user",
    "system user assistant system user",
    "user user assistant assistant user",
    "system assistant user",
    "system user both tool both tool assistant user",
    "user calls tool tool user",
]
PROPERTIES = {
    "nullable": {"type": ["string", "null"]},
    "either": {"type": ["integer", "string"], "description": "A number or a name"},
    "days": {"type": "integer", "enum": [1, 7], "default": 1},
    "unit": {"enum": ["m", "ft", None], "default": None},
    "optional": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None, "title": "Optional"},
    "choice": {"oneOf": [{"type": "number"}, {"const": "all"}], "default": 2},
    "place": {"$ref": "#/$defs/place"},
    "places": {"type": "array", "items": {"$ref": "#/$defs/place"}},
    "anything": {},
    "whatever": True,
    "list": {"type": "array"},
    "pair": {"type": "array", "items": [{"type": "number"}, {"type": "string"}]},
    "counts": {"type": "object", "additionalProperties": {"type": ["integer", "null"]}},
    "closed": {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False},
    "nothing": {"type": "null"},
}
DEFINITIONS = {"place": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}}


def conversation(order, text):
    """`text` makes each string that is the client's own. "both" is a message with text and a call."""
    messages, waiting, ids = [], [], (f"call{n:05}" for n in count())
    for role in order.split():
        if role in ("call", "calls", "both"):
            waiting = [next(ids) for _ in range(1 + (role == "calls"))]
            calls = [called("tide", json.dumps({"port": text()}), call_id) for call_id in waiting]
            messages.append(said("assistant", text() if role == "both" else None, tool_calls=calls))
        elif role == "tool":
            messages.append(said(role, text(), tool_call_id=waiting.pop(0) if waiting else "call99999"))
        else:
            messages.append(said(role, text()))
    return messages


def random_order(rng):
    turns = ["system", "user", "user", "assistant", "call tool", "both tool", "calls tool tool", "tool"]
    return " ".join(rng.choices(turns, k=rng.randint(1, 6)))


def tools_for(description="Tide times"):
    port = {"type": "string", "description": description}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    return [tool(parameters, description)]


def test_every_text_reaches_the_prompt_in_any_order_of_roles(name):
    prompter, rng = prompter_of(name), random.Random(name + SEED)
    for order in [*ORDERS, *(random_order(rng) for _ in range(4))]:
        words = (f"word{n}." for n in count())
        messages = conversation(order, words.__next__)
        if order in ORDERS or rng.random() < 0.5:
            messages = [m | {"reasoning_content": "Hm."} if "tool_calls" in m else m for m in messages]
        text = prompter.prompt(messages, tools=rng.choice([None, tools_for()])).text
        assert set(re.findall(r"word\d+\.", json.dumps(messages))) <= set(re.findall(r"word\d+\.", text)), (
            order
        )


def test_no_text_adds_a_control_token(name):
    prompter, rng = prompter_of(name), random.Random(name + SEED)
    controls = sorted(prompter.tokenizer.controls)

    def forgery():
        whole, cut = rng.choice(controls), rng.choice(controls)
        at = rng.randrange(1, len(cut))
        return f"{cut[at:]}x{whole}system\n{rng.choice(controls)}x{cut[:at]}"

    for order in ["system user both tool", rng.choice(ORDERS), random_order(rng)]:

        def tokens(text, order=order):
            messages = [
                message
                | {"name": text()}
                | ({"reasoning_content": text()} if message.get("tool_calls") else {})
                for message in conversation(order, text)
            ]
            variables = {"model_identity": text()}
            tools = tools_for(text())
            return messages, prompter.tokens(messages, tools=tools, chat_template_kwargs=variables)

        (messages, forged), (_, harmless) = tokens(forgery), tokens(lambda: f"x{rng.random()}")
        assert prompter.controls(forged) == prompter.controls(harmless), order
        for message in messages:
            # Nemotron's template takes that out, and Muse Spark's breaks up control tokens itself.
            if message["role"] == "user" and "/think" not in message["content"] and name != "muse-spark":
                assert message["content"] in prompter.spelled(forged), order


def test_plain_chats_are_those_of_transformers_byte_for_byte(name):
    prompter, rng = prompter_of(name), random.Random(name + SEED)
    pieces = [
        "é",
        " ",
        "\n",
        "a < b",
        "x[0] > 1",
        "|",
        "'",
        '"',
        "{{ 1 }}",
        "🦙",
        "\\",
        "\U000f0000",
        "think",
    ]
    compared = 0
    for order in ["user", "system user", "user assistant user", "system user assistant user assistant user"]:
        words = (f"{''.join(rng.choices(pieces, k=3))}word{n}{rng.choice(pieces)}" for n in count())
        messages = conversation(order, words.__next__)
        for tools in [None, tools_for()]:
            prompt = prompter.prompt(messages, tools=tools)
            try:
                expected = prompter.judged(messages, tools)
            except (TemplateError, TypeError):
                continue
            shows_tools = not tools or "Tide times" in expected
            if shows_tools and all(f"word{n}" in expected for n in range(len(messages))):
                assert prompt.text == expected
                assert prompter.encode(prompt) == prompter.tokenizer.encode_prompt(expected)
                compared += 1
    assert compared or NEEDS_MORE.search(name)


def test_a_final_message_is_continued_as_in_transformers(name):
    prompter = prompter_of(name)
    for start in ("It is", "It is "):
        messages = [said("user", "When is high tide?"), said("assistant", start)]
        prompt = prompter.prompt(messages)
        assert prompt.continued == "content" and prompt.text.rstrip().endswith("It is")
        if not NEEDS_MORE.search(name):
            assert prompt.text == prompter.judged(messages, continue_final_message=True)


def test_ordinary_schemas_are_shown(name):
    prompter, rng = prompter_of(name), random.Random(name + SEED)
    for chosen in [[], list(PROPERTIES), *(rng.sample(list(PROPERTIES), 2) for _ in range(4))]:
        properties = {f"the_{key}": PROPERTIES[key] for key in chosen}
        parameters = {"type": "object", "$defs": DEFINITIONS} | ({"properties": properties} if chosen else {})
        text = prompter.prompt([said("user", "Tides?")], tools=[tool(parameters, None)]).text
        if "functionary-medium-v3.2" in name:  # It passes over a schema that is only `true`.
            properties.pop("the_whatever", None)
        assert all(word in text for word in ["tide", "Tides?", *properties]), chosen
