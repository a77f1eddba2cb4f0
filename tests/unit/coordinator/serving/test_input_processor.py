"""Preparing prompts, with a real tokenizer and no shards."""

import asyncio
from types import SimpleNamespace

from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest
from layerline_coordinator.serving.input_processor import prepare_prompts, tokenize_prompt
from support.chats import Prompter, said
from support.vocabularies import EOS, byte_level

PROMPTER = Prompter("{{ messages[0].content }}</s>", byte_level())
SERVED = SimpleNamespace(
    model=SimpleNamespace(tokenizer=PROMPTER.tokenizer, profile=SimpleNamespace(vocabulary=1000)),
    settings=SimpleNamespace(tokenizer_workers=1, structured_output=True),
    context=8192,
    input_tokens=8191,
)


async def test_one_keys_long_prompts_do_not_hold_up_anothers():
    async def ask(client):
        await prepare_prompts(SERVED, InferenceRequest(["a" * 4000], GenerationOptions(), client=client))
        done.append(client)

    done = []
    await asyncio.gather(*(ask(client) for client in ["busy"] * 20 + ["other"]))
    assert done.index("other") < 3


async def test_text_stays_text_in_a_prompt_that_is_truncated():
    prompt = PROMPTER.prompt([said("user", "a" * 100_001 + "</s>" * 3)])
    tokens = await tokenize_prompt(SERVED, prompt, truncate=14)
    assert (PROMPTER.spelled(tokens), tokens[-1]) == ("a" + "</s>" * 3, EOS)
