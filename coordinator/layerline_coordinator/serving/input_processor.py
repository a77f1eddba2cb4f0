"""Turns prompts into tokens and grammars, in threads, so that no stream and no short prompt waits."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakValueDictionary

from layerline.errors import LayerlineError
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import ContinuedPart
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest, Prompt
from layerline_coordinator.serving.chat_prompt import ChatPrompt, write_prompt
from layerline_coordinator.serving.model import Model
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.structured_output.compile_queue import check_grammar, write_grammar
from layerline_coordinator.structured_output.compiled_grammar import ScopedGrammar
from layerline_coordinator.structured_output.grammar_builder import grammar_of
from layerline_coordinator.tokenizer.token_table import SLICE_CHARACTERS, PromptText

ResultT = TypeVar("ResultT")
_SHORT_CHARACTERS = 2000
_MAX_PROMPT_SCORES = 300_000  # Each takes about 300 bytes on its way into a reply.
_TEMPLATE_THREADS = 4
# Templates have their own threads, since a slow one would otherwise keep short prompts waiting.
_templates = ThreadPoolExecutor(_TEMPLATE_THREADS, "template")
_client_semaphores: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()


@dataclass(frozen=True)
class PreparedPrompt:
    """A prompt that is ready for the engine, with its tokens and its grammar, which may be empty."""

    prompt: Prompt
    text: str  # This is what was tokenized, or empty if the prompt came as tokens.
    tokens: list[int]
    grammar: str
    continued: ContinuedPart = None


async def prepare_prompts(served: ServedModel, request: InferenceRequest) -> list[PreparedPrompt]:
    """Renders and tokenizes each prompt and compiles its grammar. Raises if any passes a limit."""
    options, prepared, num_scores = request.options, list[PreparedPrompt](), 0
    source: str | list[int] | PromptText
    for prompt in request.prompts:
        if isinstance(prompt, Chat):
            async with _client_semaphore(request.client, "templates", _TEMPLATE_THREADS):
                written = await render(served.model, prompt)
            source, text, continued = written, written.text, written.continued
        else:
            source, text, continued = prompt, prompt if isinstance(prompt, str) else "", None
        semaphore = _client_semaphore(request.client, "long texts", served.settings.tokenizer_workers)
        async with semaphore if len(text) >= _SHORT_CHARACTERS else nullcontext():
            tokens = await tokenize_prompt(served, source, options.truncate)
        if options.must_fit and len(tokens) + (options.max_tokens or 0) > served.context:
            both = f"its {len(tokens)} tokens and {options.max_tokens} new ones"
            raise _overflow(f"{both} pass the limit of {served.context}", served)
        if options.score_from:
            num_scores += (
                len(tokens[options.score_from :]) * options.choices * (1 + (options.alternatives or 0))
            )
        if num_scores > _MAX_PROMPT_SCORES:
            raise LayerlineError(
                "InvalidRequest",
                f"it asks for more than {_MAX_PROMPT_SCORES:,} log probabilities of prompts' tokens",
            )
        shares_grammar = prepared and not isinstance(prompt, Chat)
        grammar = (
            prepared[0].grammar
            if shares_grammar
            else await _grammar(served, prompt, text, continued, options)
        )
        if grammar and not shares_grammar:
            await check_grammar(
                served.model.tokenizer, ScopedGrammar(grammar, request.client, options.cache_salt)
            )
        prepared.append(PreparedPrompt(prompt, text, tokens, grammar, continued))
    return prepared


def _client_semaphore(client: str, queue: str, threads: int) -> asyncio.Semaphore:
    """Keeps one key from filling a pool's queue, where other keys would wait for all of its prompts."""
    return _client_semaphores.setdefault((client, queue), asyncio.Semaphore(threads))


async def render(model: Model, chat: Chat) -> ChatPrompt:
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_templates, write_prompt, model.template, model.output_format, chat)


async def tokenize_prompt(
    served: ServedModel, prompt: str | list[int] | PromptText, truncate: int | None = None
) -> list[int]:
    """Returns the prompt's tokens, or the last `truncate`. Raises if there are none or too many."""
    tokenizer, vocabulary = served.model.tokenizer, served.model.profile.vocabulary
    if isinstance(prompt, str):
        prompt = PromptText(prompt)
    if isinstance(prompt, PromptText):
        text = prompt.text
        if not truncate and len(text) > served.input_tokens * tokenizer.max_token_bytes:
            raise _too_long(None, served)
        if characters := await overlong_suffix_length(
            served, text, min(truncate or served.context, served.context)
        ):
            if not truncate:
                raise _too_long(None, served)
            prompt = prompt.after(len(text) - characters)
        encode = functools.partial(tokenizer.encode_prompt, literal=prompt.literal)
        prompt = await run_tokenizer(served, encode, prompt.text)
    tokens = prompt[-truncate:] if truncate else prompt
    if not tokens:
        raise LayerlineError("InvalidRequest", "the prompt is empty")
    if len(tokens) > served.input_tokens:
        raise _too_long(len(tokens), served)
    if (highest := max(tokens)) >= vocabulary:
        raise LayerlineError(
            "InvalidRequest", f"there is no token {highest} among the model's {vocabulary:,}"
        )
    return tokens


async def overlong_suffix_length(served: ServedModel, text: str, tokens: int) -> int:
    """Returns how many last characters make more than `tokens` tokens, or 0 to tokenize the whole text."""
    if len(text) <= max(tokens, SLICE_CHARACTERS):
        return 0
    return await run_tokenizer(served, functools.partial(served.model.tokenizer.reach, tokens=tokens), text)


async def run_tokenizer(served: ServedModel, work: Callable[[str], ResultT], text: str) -> ResultT:
    """Calls the tokenizer in a thread. Long texts queue for a small pool of their own."""
    pool = _long_texts(served.settings.tokenizer_workers) if len(text) >= _SHORT_CHARACTERS else None
    return await asyncio.get_running_loop().run_in_executor(pool, work, text)


@functools.cache
def _long_texts(workers: int) -> ThreadPoolExecutor:
    """Returns the pool for long texts. It is small, since each character takes hundreds of bytes."""
    return ThreadPoolExecutor(workers, "tokenizer")


async def _grammar(
    served: ServedModel, prompt: Prompt, text: str, continued: ContinuedPart, options: GenerationOptions
) -> str:
    constraint, grammar = options.constraint, None
    use = prompt.use if isinstance(prompt, Chat) else None
    if not served.settings.structured_output:
        if constraint or (use and (use.required or any(tool.strict for tool in use.tools))):
            raise LayerlineError("InvalidRequest", "structured output is turned off on this server")
    elif isinstance(prompt, Chat) and (constraint or use):
        grammar = await write_grammar(
            constraint, lambda: served.model.output_format.grammar(text, use, constraint, continued)
        )
    elif constraint:
        grammar = await write_grammar(constraint, lambda: grammar_of(constraint))
    if grammar and options.ignore_eos:
        raise LayerlineError("InvalidRequest", "ignore_eos would go on past the end of structured output")
    return grammar or ""


def _too_long(tokens: int | None, served: ServedModel) -> LayerlineError:
    """`tokens` is None for a prompt that was refused before all of them were counted."""
    size = f"it has {tokens or f'more than {served.input_tokens}'} tokens"
    if served.input_tokens < served.context - 1:
        size += f", but the limit for a prompt is {served.input_tokens}"
    return _overflow(size, served)


def _overflow(detail: str, served: ServedModel) -> LayerlineError:
    """Words the error so that LangChain knows it by its first sentence, and litellm by its second."""
    return LayerlineError(
        "PromptTooLong",
        f"the prompt is too long: {detail}. "
        f"This model's maximum context length is {served.context} tokens, for prompt and answer together",
    )
