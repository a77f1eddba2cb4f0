"""Servers in the test's own process, whose models have a publisher's chat template."""

import contextlib

import openai

from layerline_coordinator.server.http_server import bind, serving_http
from support.pipelines import coordinating, plan_for
from support.published_templates import source_of
from support.reciters import write_reciter
from support.requirements import public_data
from support.runtime import served_file

COLLECTED_ONLY = ("deepseek-ai-DeepSeek-V4", "google-gemma-4-31B-it")
ASK = [{"role": "user", "content": "Is it raining in Oslo?"}]
HARMONY = {
    "controls": [
        "<|return|>",
        "<|call|>",
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
        "<|end|>",
    ]
}
QWEN = {
    "controls": ["<|im_start|>", "<|im_end|>"],
    "texts": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
}


def template(name):
    if name in COLLECTED_ONLY:
        return source_of(name)
    return (public_data("templates") / f"{name}.jinja").read_text()


@contextlib.asynccontextmanager
async def client_of(path, shards, layers, **options):
    with served_file(path, **options) as location:
        async with coordinating(plan_for(location, shards, [0, layers], context=4096)) as coordinator:
            listener = bind("127.0.0.1", 0)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            async with (
                serving_http(coordinator, listener),
                openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client,
            ):
                yield client


def reciting(folder, shards, name, special, text):
    return client_of(
        write_reciter(folder / "model.gguf", template(name), text.split("¦"), **special), shards, 1
    )


async def ask(client, messages=ASK, **options):
    """The choice, once its streamed form has been found to say the same."""

    def essence(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason

    options = {"model": "any", "messages": messages, "seed": 0, "max_tokens": 200} | options
    (whole,) = (await client.chat.completions.create(**options)).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    assert essence(state.current_completion_snapshot.choices[0]) == essence(whole)
    return whole


async def tokenized(client, messages=ASK, **options):
    """The reply of /chat_tokenize."""
    url = str(client.base_url.join("/chat_tokenize"))
    return await client.post(url, body={"messages": messages, **options}, cast_to=object)
