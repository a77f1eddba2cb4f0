"""`layerline run`, which prints one completion or holds a chat."""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from typing import Any

from layerline.errors import LayerlineError
from layerline.quantity import format_bytes
from layerline_cli.commands.logit_dumps import LogitDumps
from layerline_cli.commands.output_files import check_writable, replacing
from layerline_cli.commands.run_script import RunScript, require_utf8
from layerline_cli.local.cluster import LocalCluster
from layerline_cli.progress import say
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import OutputPart
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest, Prompt
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.input_processor import run_tokenizer
from layerline_coordinator.serving.request_stream import RequestStream
from layerline_coordinator.serving.saved_state.export_import import export_state, import_state

_CHUNK_BYTES = 1 << 20


async def converse(cluster: LocalCluster, script: RunScript, options: GenerationOptions) -> None:
    for path in script.outputs:
        check_writable(path)  # A bad path should fail before the model loads.
    async with cluster.running():
        conversation = _Conversation(cluster.coordinator, script, options)
        if script.load_state:
            await conversation.load(script.load_state)
        if script.prompt is not None:
            await conversation.turn(script.prompt)
            return
        async for line in _typed_lines():
            await conversation.turn(line)


class _Conversation:
    """The messages of a chat so far or, without a chat template, its tokens."""

    def __init__(self, coordinator: Coordinator, script: RunScript, options: GenerationOptions) -> None:
        self._coordinator, self._script, self._options = coordinator, script, options
        self._raw = script.raw
        self._messages: list[dict[str, Any]] = [{"role": "system", "content": script.system}] * bool(
            script.system
        )
        self._tokens: list[int] = []  # Only a raw conversation uses these.

    async def load(self, path: Path) -> None:
        """Goes on from a saved state. One that was saved with no chat template goes on without one."""
        imported = await import_state(self._coordinator, _chunks_of(path))
        self._raw = self._raw or imported.messages is None
        self._messages, self._tokens = imported.messages or [], imported.tokens

    def _so_far(self) -> Prompt:
        return (
            self._tokens
            if self._raw
            else Chat(self._messages, reasoning_effort=self._script.reasoning_effort)
        )

    async def turn(self, text: str) -> None:
        """Adds the user's text, and prints the completion."""
        prompt: Prompt = text
        if not self._raw:
            self._messages.append({"role": "user", "content": text})
            prompt = self._so_far()
        elif self._tokens and (self._script.load_state or self._script.save_state):
            served = self._coordinator.require_served()
            prompt = self._tokens + await run_tokenizer(served, served.model.tokenizer.encode_sequel, text)
        with LogitDumps(self._script.dump_logits, self._script.dump_logprobs) as dumps:
            self._messages.append({"role": "assistant", "content": await self._generate(prompt, dumps)})
        if self._script.save_state:  # Every turn is saved, so that Ctrl-C or a later error loses none.
            await self._save(self._script.save_state)

    async def _save(self, path: Path) -> None:
        async def announce(size: int) -> None:
            say(f"saving {format_bytes(size)} to {path}")

        with replacing(path) as file:
            try:
                await export_state(
                    self._coordinator,
                    self._so_far(),
                    announce,
                    lambda data: asyncio.to_thread(file.write, data),
                )
            except LayerlineError as error:
                raise LayerlineError(error.reason, f"cannot save this turn: {error}") from None

    async def _generate(self, prompt: Prompt, dumps: LogitDumps) -> str:
        """Prints the completion as it comes, with reasoning on standard error, and returns its content."""
        texts, tokens, started, reasoning = [], [], time.perf_counter(), False
        with closing(RequestStream(self._coordinator, InferenceRequest([prompt], self._options))) as stream:
            await stream.start()
            while stream.num_unfinished:
                if not (output := await stream.next()):
                    continue
                dumps.add(stream, output)
                tokens += [output.token_id] * (output.finish_reason != "end_token")
                for part in [OutputPart("content", output.text)] if output.parts is None else output.parts:
                    if reasoning and part.kind != "reasoning":
                        print(file=sys.stderr, flush=True)
                    reasoning = part.kind == "reasoning"
                    print(part.text, end="", file=sys.stderr if reasoning else sys.stdout, flush=True)
                    texts += [part.text] * (not reasoning)
        print(flush=True)
        (choice,), seconds = stream.choices, time.perf_counter() - started
        cached = f" ({choice.num_cached_tokens} cached)" * bool(choice.num_cached_tokens)
        num_prompt_tokens = len(choice.prompt_token_ids)
        say(f"{num_prompt_tokens} tokens in{cached}, {choice.num_output_tokens} out, {seconds:.1f} s")
        self._tokens = choice.prompt_token_ids + tokens
        return "".join(texts)


async def _chunks_of(path: Path) -> AsyncIterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise LayerlineError("InvalidSpec", f"cannot read {path}: {error.strerror}") from None


async def _typed_lines() -> AsyncIterator[str]:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        # It avoids sys.stdin, whose lock this thread would hold while Python exits.
        with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False) as typed:
            for line in typed:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := await lines.get()):
            return
        if line.strip():
            yield require_utf8(line.rstrip("\n"), "standard input")
