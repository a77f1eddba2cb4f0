"""From a prompt to tokens and a grammar, in threads, so that no stream and no short prompt waits for it."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from layerline.errors import LayerlineError
from layerline_coordinator.chat import Chat
from layerline_coordinator.dialects import grammar_of
from layerline_coordinator.guidance import check_grammar
from layerline_coordinator.job import Job, Options, Prompt
from layerline_coordinator.model import Model
from layerline_coordinator.served import Served
from layerline_coordinator.text.lexicon import SLICE_CHARACTERS

ResultT = TypeVar("ResultT")
_SHORT_CHARACTERS = 2000
_MOST_SCORES = 300_000  # each takes about 300 bytes on its way into a reply
# Their own threads, since a slow template would otherwise keep short prompts waiting.
_templates = ThreadPoolExecutor(4, "template")


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    text: str  # as it was tokenized; empty if it came as tokens
    tokens: list[int]
    grammar: str


async def prepare(served: Served, job: Job) -> list[Prepared]:
    options, prepared, scores = job.options, list[Prepared](), 0
    for prompt in job.prompts:
        text = await render(served.model, prompt) if isinstance(prompt, Chat) else prompt
        tokens = await tokens_of(served, text, options.truncate)
        text = text if isinstance(text, str) else ""
        if options.must_fit and len(tokens) + (options.max_tokens or 0) > served.context:
            raise LayerlineError(
                "PromptTooLong",
                f"the prompt's {len(tokens)} tokens and {options.max_tokens} new ones "
                f"pass the limit of {served.context} tokens for both together",
            )
        if options.score_from:
            scores += len(tokens[options.score_from :]) * options.choices * (1 + (options.alternatives or 0))
        if scores > _MOST_SCORES:
            raise LayerlineError(
                "InvalidRequest",
                f"it asks for more than {_MOST_SCORES:,} log probabilities of prompts' tokens",
            )
        alike = prepared and not isinstance(prompt, Chat)
        grammar = prepared[0].grammar if alike else await _grammar(served, prompt, text, options)
        prepared.append(Prepared(prompt, text, tokens, grammar))
    return prepared


async def render(model: Model, chat: Chat) -> str:
    return await asyncio.get_running_loop().run_in_executor(_templates, _render, model, chat)


async def tokens_of(served: Served, prompt: str | list[int], truncate: int | None = None) -> list[int]:
    tokenizer, vocabulary = served.model.tokenizer, served.model.profile.vocabulary
    if isinstance(prompt, str):
        if not truncate and len(prompt) > served.input_tokens * tokenizer.max_token_bytes:
            raise _too_long(f"{len(prompt):,} characters", served)
        if characters := await surely_over(served, prompt, min(truncate or served.context, served.context)):
            if not truncate:
                raise _too_long(f"{len(prompt):,} characters", served)
            prompt = prompt[-characters:]
        prompt = await tokenizing(served, tokenizer.encode_prompt, prompt)
    tokens = prompt[-truncate:] if truncate else prompt
    if not tokens:
        raise LayerlineError("InvalidRequest", "the prompt is empty")
    if len(tokens) > served.input_tokens:
        raise _too_long(f"{len(tokens)} tokens", served)
    if (highest := max(tokens)) >= vocabulary:
        raise LayerlineError(
            "InvalidRequest", f"there is no token {highest} among the model's {vocabulary:,}"
        )
    return tokens


async def surely_over(served: Served, text: str, tokens: int) -> int:
    """How many last characters have more tokens than that. 0 if the text may as well be tokenized whole."""
    if len(text) <= max(tokens, SLICE_CHARACTERS):
        return 0
    return await tokenizing(served, functools.partial(served.model.tokenizer.reach, tokens=tokens), text)


async def tokenizing(served: Served, work: Callable[[str], ResultT], text: str) -> ResultT:
    pool = _long_texts(served.settings.tokenizer_workers) if len(text) >= _SHORT_CHARACTERS else None
    return await asyncio.get_running_loop().run_in_executor(pool, work, text)


@functools.cache
def _long_texts(workers: int) -> ThreadPoolExecutor:
    """Few at a time: tokenizing takes hundreds of bytes for each character."""
    return ThreadPoolExecutor(workers, "tokenizer")


def _render(model: Model, chat: Chat) -> str:
    dialect, effort = model.dialect, chat.reasoning_effort
    if chat.use and not dialect.calls_tools:
        raise LayerlineError(
            "InvalidRequest", "the model's chat template has no tool calls in a format that is supported"
        )
    messages = dialect.history([dict(message) for message in chat.messages])
    variables = {**dialect.variables(effort), **chat.variables}
    text = model.template.render(messages, tools=chat.tools, variables=variables)
    return text + dialect.opening(text, effort) if variables.get("add_generation_prompt", True) else text


async def _grammar(served: Served, prompt: Prompt, text: str, options: Options) -> str:
    shape, grammar = options.shape, None
    use = prompt.use if isinstance(prompt, Chat) else None
    if not served.settings.structured_output:
        if shape or (use and (use.required or any(tool.strict for tool in use.tools))):
            raise LayerlineError("InvalidRequest", "structured output is turned off on this server")
    elif isinstance(prompt, Chat) and (shape or use):
        grammar = await asyncio.to_thread(served.model.dialect.grammar, text, use, shape)
    elif shape:
        grammar = await asyncio.to_thread(grammar_of, shape)
    if grammar:
        if options.ignore_eos:
            raise LayerlineError("InvalidRequest", "ignore_eos would go on past the end of structured output")
        await check_grammar(served.model.tokenizer, grammar)
    return grammar or ""


def _too_long(size: str, served: Served) -> LayerlineError:
    limit = (
        f"for a prompt is {served.input_tokens}"
        if served.input_tokens < served.context - 1
        else f"for prompt and answer together is {served.context}"
    )
    return LayerlineError("PromptTooLong", f"the prompt has {size}, but the limit {limit} tokens")
