"""Tool calls and reasoning over HTTP, under the publishers' templates."""

import json
import re
import subprocess
from pathlib import Path

import huggingface_hub
import jsonschema
import openai
import pytest

from support import models
from support.chat_servers import ASK, HARMONY, QWEN, ask, client_of, reciting, template, tokenized
from support.requirements import client_program

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
DSML = "\uff5cDSML\uff5c"
NO = {"type": "regex", "value": "No[!?]"}
OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})
# The template, its special tokens, what the model writes, and the reasoning and the calls in that.
FAMILIES = {
    "qwen": (
        "Qwen-Qwen3-0.6B",
        QWEN,
        '<think>¦\nI should¦ look.\n¦</think>¦\n\n<tool¦_call>\n{"name": "wea¦ther", '
        '"arguments": {"ci¦ty": "Oslo"}}\n¦</tool_call>¦\n<tool_call>\n{"name": "weather", '
        '"arguments": {"city": "Lima"}}\n</tool_call>¦<|im_end|>',
        "I should look.",
        [OSLO, LIMA],
    ),
    "llama": (
        "meta-llama-Llama-3.1-8B-Instruct",
        {
            "controls": [
                "<|python_tag|>",
                "<|eom_id|>",
                "<|eot_id|>",
                "<|start_header_id|>",
                "<|end_header_id|>",
            ]
        },
        '<|python_tag|>¦{"name¦": "weather", "parameters": {"¦city": "Oslo"}}¦<|eom_id|>',
        None,
        [OSLO],
    ),
    "mistral": (
        "mistralai-Mistral-Nemo-Instruct-2407",
        {"controls": ["[TOOL_CALLS]", "[INST]", "[/INST]", "</s>"]},
        '[TOOL_CALLS]¦[{"name": "weather", "arguments": {"city¦": "Oslo"}}, {"name": "weather", "argu¦'
        'ments": {"city": "Lima"}}]¦</s>',
        None,
        [OSLO, LIMA],
    ),
    "deepseek": (
        "deepseek-ai-DeepSeek-V4",
        {"controls": [DSML, "</s>"]},
        f'\n\n<¦{DSML}¦tool_calls>\n<{DSML}invoke name="weather">\n<{DSML}parameter name="city" '
        f'string="true">Os¦lo</{DSML}parameter>\n</{DSML}invoke>\n</{DSML}tool_calls>¦</s>',
        None,
        [OSLO],
    ),
    "gemma": (
        "google-gemma-4-31B-it",
        {"controls": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]},
        '<|tool_call>¦call:weather{city:¦<|"|>¦Oslo<|"|>}¦<tool_call|>¦<|tool_response>',
        None,
        [OSLO],
    ),
    "gpt-oss": (
        "openai-gpt-oss-120b",
        HARMONY,
        "<|channel|>¦analysis<|message|>I should¦ look.¦<|end|>¦<|start|>assistant<|channel|>commentary "
        'to=functions.wea¦ther ¦<|constrain|>¦json<|message|>{"city":¦"Oslo"}¦<|call|>',
        "I should look.",
        [OSLO],
    ),
}


def calls_in(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


@pytest.mark.parametrize("family", FAMILIES)
async def test_calls_are_read_and_can_be_sent_back(tmp_path, shards, family):
    name, special, text, reasoning, calls = FAMILIES[family]
    async with reciting(tmp_path, shards, name, special, text) as client:
        choice = await ask(client, tools=TOOLS)
        message = choice.message
        assert (calls_in(choice), choice.finish_reason, message.content) == (calls, "tool_calls", None)
        assert getattr(message, "reasoning_content", None) == reasoning
        assert len({call.id for call in message.tool_calls}) == len(calls)
        assert not (await ask(client, tools=TOOLS, tool_choice="none")).message.tool_calls

        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "rain ☔"} for call in message.tool_calls
        ]
        body = {"messages": [*ASK, message.model_dump(), *results], "tools": TOOLS}
        shown = (await tokenized(client, **body))["templated_text"]
        assert shown.count("rain ☔") == len(calls) and "Forecasts." in shown
        assert re.search(r'city": "Oslo"}|"true">Oslo<|city:<\|"\|>Oslo', shown)

        async with huggingface_hub.AsyncInferenceClient(base_url=str(client.base_url), token="none") as hub:
            whole = (await hub.chat_completion(ASK, tools=TOOLS)).choices[0].message.tool_calls
            assert [(call.function.name, json.loads(call.function.arguments)) for call in whole] == calls
            chunks = await hub.chat_completion(ASK, tools=TOOLS, stream=True)
            pieces = [call async for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
            assert (
                "".join(p.function.arguments for p in pieces if p.index == 0) == whole[0].function.arguments
            )


@pytest.mark.parametrize(
    "name,special,text,off",
    [
        (
            "Qwen-Qwen3-0.6B",
            QWEN,
            "<think>¦\nHm¦m.\n¦</think>¦\n\nYes¦, it is.¦<|im_end|>",
            "<think>\n\n</think>\n\n",
        ),
        (
            "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
            {"controls": ["</s>"]},
            "Hmm.¦\n</think>¦\n\nYes, it is.¦</s>",
            "</think>",
        ),
        (
            "openai-gpt-oss-120b",
            HARMONY,
            "<|channel|>¦analysis<|message|>Hmm.<|end|><|start|>assistant"
            "<|channel|>final¦<|message|>¦Yes, it is.¦<|return|>",
            "<|channel|>final<|message|>",
        ),
    ],
    ids=["qwen", "deepseek", "gpt-oss"],
)
async def test_reasoning_comes_apart_and_can_be_turned_off(tmp_path, shards, name, special, text, off):
    async with reciting(tmp_path, shards, name, special, text) as client:

        async def prompt(**options):
            return (await tokenized(client, **options))["templated_text"]

        message = (await ask(client, reasoning_effort="low")).message
        assert (message.reasoning_content, message.content) == ("Hmm.", "Yes, it is.")
        message = (await ask(client, reasoning_effort="low", response_format=NO)).message
        assert message.reasoning_content == "Hmm." and message.content in ("No!", "No?")
        assert (await prompt(reasoning_effort="none")).endswith(off)
        assert not (await prompt(reasoning_effort="low")).endswith(off)
        if special is QWEN:
            assert (await prompt(chat_template_kwargs={"enable_thinking": False})).endswith(off)
        if special is HARMONY:
            assert "Reasoning: high" in await prompt(reasoning_effort="high")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.long) if name in ("qwen", "deepseek", "gemma") else name
        for name in FAMILIES
    ],
)
async def test_a_model_that_knows_no_tools_can_be_made_to_call_them(shards, tiny_model, family):
    chosen = template(FAMILIES[family][0])
    path, layers = (models.converted("135M", "Q8_0"), 30) if family == "qwen" else (tiny_model, 6)
    async with client_of(path, shards, layers, template_text=chosen) as client:
        options = {"tools": TOOLS, "reasoning_effort": "none"}
        choice = await ask(client, tool_choice="required", parallel_tool_calls=False, **options)
        assert calls_in(choice) in ([OSLO], [LIMA], [("clock", {})]) and choice.finish_reason == "tool_calls"
        ((name, arguments),) = calls_in(await ask(client, tool_choice=TOOLS[0], **options))
        assert name == "weather"
        jsonschema.validate(arguments, CITY)
        odd = {"properties": {"ids": {"type": "array", "contains": {"const": 1}, "maxItems": 0}}}
        tool = {
            "type": "function",
            "function": {"name": "pick", "parameters": odd | {"additionalProperties": False}},
        }
        assert calls_in(await ask(client, **options | {"tools": [tool], "tool_choice": tool}))[0][0] == "pick"
        tool["function"]["strict"] = True
        with pytest.raises(openai.BadRequestError, match="contains"):
            await ask(client, tools=[tool])
        subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
        choice = await ask(client, tool_choice=subset, parallel_tool_calls=False, **options)
        assert calls_in(choice) == [("clock", {})]


def test_a_model_whose_template_has_no_tools_calls_one_and_reads_its_result(client):
    options = {"model": "any", "tools": TOOLS[:1], "temperature": 0, "max_tokens": 40}
    first = client.chat.completions.create(messages=ASK, tool_choice=TOOLS[0], **options).choices[0]
    assert (calls_in(first), first.finish_reason) == ([OSLO], "tool_calls")
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "It is -17 degrees."}
    second = client.chat.completions.create(messages=[*ASK, first.message, result], **options).choices[0]
    assert "-17" in second.message.content


@pytest.mark.long
def test_langchain_and_pydantic_ai_work_with_the_readmes_model(server):
    command = [client_program("agents", "python"), Path(__file__).with_name("agent_clients.py"), server.url]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    langchain, pydantic_ai = json.loads(ran.stdout).values()
    assert langchain["free"][0] or langchain["free"][1]
    assert {(name, arguments["city"]) for name, arguments in langchain["forced"]} == {("get_weather", "Oslo")}
    assert pydantic_ai["free"] and set(pydantic_ai["asked"]) == {"Oslo"}
    assert "-17" in langchain["answer"][0] and "-17" in pydantic_ai["answer"]
    assert langchain["capital"] == pydantic_ai["capital"] == {"city": "Paris", "continent": "Europe"}
