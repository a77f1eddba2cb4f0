"""Exports and imports saved conversations, a block at a time."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import IO, Any

from layerline.errors import LayerlineError
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.request import Prompt
from layerline_coordinator.kv_cache.prefix_cache import common_length
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.input_processor import render, tokenize_prompt
from layerline_coordinator.serving.saved_state.file_format import (
    Header,
    Identity,
    StateReader,
    StateWriter,
    header_for,
    identity_of,
)
from layerline_coordinator.serving.saved_state.kv_pages import PageExporter, PageImporter, held_positions
from layerline_coordinator.serving.served_model import ServedModel

_DIFFERENCES = {
    "weights": "weights",
    "key_type": "key type",
    "value_type": "value type",
    "wire_type": "wire type",
    "long_rope": "use of LongRoPE's long factors",
    "token_bytes": "size of KV",
    "state_bytes": "size of recurrent state",
    "ratios": "caches",
}


@dataclass(frozen=True)
class ImportedState:
    """The tokens whose KV was imported, and their messages if they were saved as a chat."""

    tokens: list[int]
    messages: list[dict[str, Any]] | None


async def export_state(
    coordinator: Coordinator,
    prompt: Prompt,
    announce: Callable[[int], Awaitable[object]],
    write: Callable[[bytes], Awaitable[object]],
    client: str = "",
    cache_salt: str = "",
) -> None:
    """Writes the prompt's cache, computing whatever the prefix cache of that client and salt lacks.

    `announce` is given the file's size once all of it is there, before the first `write`.
    """
    served = _require_own_model(coordinator)
    if isinstance(prompt, Chat):
        tokens, messages = await _stable_prefix_tokens(served, prompt), [dict(m) for m in prompt.messages]
    else:
        tokens, messages = await tokenize_prompt(served, prompt), None
    _check_room(served, len(tokens))
    header = header_for(served, len(tokens), messages, held_positions(served, len(tokens)))
    writer = StateWriter(header, tokens)
    _require_same_model(coordinator, served, header)
    if not header.end:  # The tokens do not fill a page, and only whole pages are of use to this model.
        await announce(writer.size)
        await write(writer.opening)
        return
    with closing(PageExporter(served, tokens[: header.end], client, cache_salt)) as export:
        await export.computed()
        await announce(writer.size)
        await write(writer.opening)
        for block in header.blocks():
            rows = await export.read(block.section, block.positions)
            _check_identity(served, header)
            await write(await asyncio.to_thread(writer.sealed, rows))


async def import_state(
    coordinator: Coordinator, chunks: AsyncIterator[bytes], client: str = "", cache_salt: str = ""
) -> ImportedState:
    """Puts the state into the cache of that client and salt, or of every client with that salt.

    The whole file is checked, and waits on disk, before a page is taken for it.
    """
    served, reader = _require_own_model(coordinator), StateReader(chunks)
    header = await reader.header()
    _check_identity(served, header)
    _check_room(served, header.tokens)
    _check_cache(served)
    tokens = await reader.tokens(header)
    if max(tokens) >= served.model.profile.vocabulary:
        raise LayerlineError("InvalidState", "the saved state has a token that the model lacks")
    try:
        with tempfile.TemporaryFile() as spool:
            async for block in reader.blocks(header):
                await asyncio.to_thread(spool.write, block)
            _require_same_model(coordinator, served, header)
            await _store(served, header, tokens, spool, client, cache_salt)
    except OSError as error:
        raise LayerlineError(
            "NoSpace", f"cannot keep the state while it is checked: {error.strerror}"
        ) from None
    return ImportedState(tokens, header.messages)


async def _stable_prefix_tokens(served: ServedModel, chat: Chat) -> list[int]:
    """Returns the tokens that the chat's next prompt will begin with.

    Many templates show the last turn unlike an earlier one, so two possible sequels are compared.
    """
    last = chat.messages[-1]
    if last["role"] in ("user", "tool"):
        sequels = [chat, replace(chat, variables={**chat.variables, "add_generation_prompt": False})]
    else:
        calls = last.get("tool_calls")
        turn = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        sequels = [replace(chat, messages=[*chat.messages, turn | {"content": text}]) for text in ("A", "1")]
    one, other = [await tokenize_prompt(served, await render(served.model, sequel)) for sequel in sequels]
    return await tokenize_prompt(served, one[: common_length(one, other)])


async def _store(
    served: ServedModel, header: Header, tokens: list[int], spool: IO[bytes], client: str, cache_salt: str
) -> None:
    """Puts a checked file's cache into the prefix cache, or computes it if the file lacks a part."""
    held = held_positions(served, header.tokens, header.end)
    if not (tokens := tokens[: held[0].stop]):
        return
    # A plan without a window pool lets a request reuse any prefix, so it needs every position of a window's
    # layers. The pages that the file has no KV for would still hold another request's.
    lacks_kv = any(header.start_of(section) > positions.start for section, positions in enumerate(held))
    if lacks_kv or (header.identity.state_bytes and len(tokens) != header.end):
        with closing(PageExporter(served, tokens, client, cache_salt, for_all_clients=not client)) as own:
            await own.computed()
        return
    with closing(PageImporter(served, tokens, client, cache_salt)) as target:
        while True:
            await target.begin()
            if held != held_positions(served, header.tokens, header.end):
                raise LayerlineError("Unavailable", "the cache was laid out anew during the import")
            if await _copy(header, held, spool, target):
                break
        _check_identity(served, header)
        _check_cache(served)
        target.publish()


async def _copy(header: Header, held: list[range], spool: IO[bytes], target: PageImporter) -> bool:
    """Copies each section's positions in `held` into pages. Returns False as soon as the pages are lost."""
    offset = 0
    for block in header.blocks():
        saved, wanted = block.positions, held[block.section]
        if positions := range(max(saved.start, wanted.start), min(saved.stop, wanted.stop)):
            spool.seek(offset + header.bytes_of(block.section, range(saved.start, positions.start)))
            data = await asyncio.to_thread(spool.read, header.bytes_of(block.section, positions))
            await target.write(block.section, positions, data)
            if not target.intact:
                return False
        offset += block.size
    return True


def _require_own_model(coordinator: Coordinator) -> ServedModel:
    """Returns the model that serves, or raises if its pages now belong to a successor."""
    if coordinator.successor:
        raise LayerlineError("Unavailable", "the server is stopping")
    return coordinator.require_served()


def _require_same_model(coordinator: Coordinator, served: ServedModel, header: Header) -> None:
    if _require_own_model(coordinator) is not served:
        raise LayerlineError("Unavailable", "the model was replaced")
    _check_room(served, header.tokens)


def _check_identity(served: ServedModel, header: Header) -> None:
    saved, ours = header.identity, identity_of(served)
    for name in Identity.model_fields:
        if (theirs := getattr(saved, name)) != (own := getattr(ours, name)):
            raise LayerlineError(
                "WrongModel",
                f"the state was saved from {header.model:.100}, which differs from this model "
                f"in its {_DIFFERENCES[name]}: {theirs!s:.100} against {own!s:.100}",
            )


def _check_room(served: ServedModel, tokens: int) -> None:
    if tokens > (limit := min(served.input_tokens, served.context - 2)):
        raise LayerlineError("PromptTooLong", f"the state has {tokens} tokens, but the limit here is {limit}")


def _check_cache(served: ServedModel) -> None:
    if not served.supervisor.directive.shortcuts.prefixes:
        raise LayerlineError(
            "InvalidRequest", "a state is imported into the prefix cache, which is turned off"
        )
