"""Stops, sampling defaults and loose tools, with tiny models that were written to show them."""

import json

import pytest

from support.chat_servers import ASK, ask, client_of
from support.reciters import write_reciter
from support.tiny import TEMPLATE, TOKENS, write_tiny_model

# It has only the marks by which the tool-call format is detected.
THINKER = TEMPLATE + '{# tools <think> <tool_call>{"name" #}'
SPECIAL = {"controls": ["<|im_end|>"], "texts": ["<think>", "</think>", "<tool_call>", "</tool_call>"]}


def reciting(folder, shards, text, template=THINKER, **special):
    return client_of(
        write_reciter(folder / "m.gguf", template, text.split("¦"), **SPECIAL | special), shards, 1
    )


async def chat(client, **options):
    """The reasoning, the content, the calls' arguments and the finish reason."""
    choice = await ask(client, **options)
    message = choice.message
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def tool(properties, **more):
    parameters = {"type": "object", "properties": properties}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


async def test_a_stop_string_ends_only_content(tmp_path, shards):
    text = "<think>¦No. ¦Stop.\n¦</think>¦\n\nYes. S¦top. Go.¦<|im_end|>"
    async with reciting(tmp_path, shards, text) as client:
        assert await chat(client, stop="Stop") == ("No. Stop.", "Yes. ", [], "stop")
        assert await chat(client, stop=["\n", "Go.!"]) == ("No. Stop.", "Yes. Stop. Go.", [], "stop")
        assert await chat(client, stop="</think>") == ("No. Stop.\n", "", [], "stop")


CALL = '<tool_call>¦\n{"name": "f", "arguments": ¦{"ids": [1, ¦2, 1]}¦}\n¦</tool_call>¦<|im_end|>'


CALLED = ("", "", [{"ids": [1, 2, 1]}], "tool_calls")


async def test_a_stop_string_cuts_no_call(tmp_path, shards):
    async with reciting(tmp_path, shards, CALL) as client:
        assert await chat(client, tools=tool({}), stop=["\n", "2"]) == CALLED


async def test_a_loose_tool_is_never_refused_and_a_strict_one_gets_no_repeats(tmp_path, shards):
    async with reciting(tmp_path, shards, CALL) as client:
        for odd in ({"pattern": r"^(?!0)\d{2}$"}, {"pattern": r"(a)\1"}, {"type": "int"}, {"$ref": "#/none"}):
            assert await chat(client, tools=tool({"ids": odd}), parallel_tool_calls=False) == CALLED
        strict = tool({"ids": {"type": "array", "uniqueItems": True}}, strict=True)
        assert (await chat(client, tools=strict))[2] == [{"ids": [1, 2]}]


@pytest.mark.parametrize(
    "end,kind", [("<|fim_pad|>", "controls"), ("<|file_sep|>", "texts"), ("<reponame>", "controls")]
)
async def test_filling_in_the_middle_ends_before_the_next_file(tmp_path, shards, end, kind):
    special = {"controls": ["<|im_end|>"], "texts": []}
    special[kind].append(end)
    async with reciting(tmp_path, shards, f"return 1¦{end}¦import os¦<|im_end|>", **special) as client:
        (choice,) = (await client.completions.create(model="any", prompt="def f():", seed=0)).choices
        assert (choice.text, choice.finish_reason) == ("return 1", "stop")


DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.3, "repetition_penalty": 1.5}
OFF = {"temperature": 1, "top_k": 1000, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def recommend(writer, _):
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(0.9)
    writer.add_sampling_min_p(0.3)
    writer.add_sampling_penalty_repeat(1.5)


async def test_the_file_s_sampling_defaults_fill_what_a_request_leaves_out(tmp_path, shards):
    async def answers(client, given):
        body = {"seed": 1, "max_tokens": 30} | given
        text = await client.post("/completions", body=body | {"prompt": "Hi"}, cast_to=object)
        said = await client.post("/chat/completions", body=body | {"messages": ASK}, cast_to=object)
        tgi = {"inputs": "Hi", "parameters": {"seed": 1, "max_new_tokens": 30, "do_sample": True} | given}
        generated = await client.post(str(client.base_url.join("/generate")), body=tgi, cast_to=object)
        return text["choices"], said["choices"], generated

    # Each default alone, so that none can hide behind another.
    requests = [{name: OFF[name] for name in OFF if name != left_out} for left_out in OFF]
    async with client_of(
        write_tiny_model(tmp_path / "own.gguf", layers=1, edit=recommend, context=4096), shards, 1
    ) as client:
        got = [await answers(client, given) for given in [{}, *requests]]
        (card,) = (await client.models.list()).data
    async with client_of(
        write_tiny_model(tmp_path / "plain.gguf", layers=1, context=4096), shards, 1
    ) as client:
        assert got == [await answers(client, DEFAULTS | given) for given in [{}, *requests]]
        assert await answers(client, {}) not in got
    assert card.default_sampling == DEFAULTS


async def test_a_token_that_the_file_suppresses_is_never_written(tmp_path, shards):
    def suppress(writer, _):
        writer.add_array("tokenizer.ggml.suppress_tokens", [TOKENS.index("a"), 10**6])

    async def favouring(client, letter):
        options = {"max_tokens": 8, "temperature": 0, "logit_bias": {TOKENS.index(letter): 100}}
        return (await client.completions.create(model="any", prompt="Hi", **options)).choices[0].text

    path = write_tiny_model(tmp_path / "m.gguf", layers=1, edit=suppress, context=4096)
    async with client_of(path, shards, 1) as client:
        assert await favouring(client, "b") == "b" * 8
        assert "aa" not in await favouring(client, "a")
