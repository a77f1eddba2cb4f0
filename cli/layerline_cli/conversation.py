"""`layerline run`: one answer, or a chat."""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import closing

from layerline_cli.local import LocalCluster
from layerline_cli.meter import say
from layerline_coordinator.completion import Options, Prompt, start_completion


async def converse(cluster: LocalCluster, prompt: str | None, options: Options, *, raw: bool) -> None:
    messages: list[dict[str, str]] = []

    async def turn(text: str) -> None:
        messages.append({"role": "user", "content": text})
        answer = await _answer(cluster, text if raw else messages, options)
        messages.append({"role": "assistant", "content": answer})

    async with cluster.running():
        if prompt is not None:
            await turn(prompt)
            return
        async for line in _typed_lines():
            await turn(line)


async def _answer(cluster: LocalCluster, prompt: Prompt, options: Options) -> str:
    pieces, started = [], time.perf_counter()
    with closing(await start_completion(cluster.coordinator, prompt, options)) as completion:
        while not completion.finish_reason:
            pieces.append(await completion.next() or "")
            print(pieces[-1], end="", flush=True)
    print(flush=True)
    seconds = time.perf_counter() - started
    say(f"{completion.prompt_tokens} tokens in, {completion.completion_tokens} out, {seconds:.1f} s")
    return "".join(pieces)


async def _typed_lines() -> AsyncIterator[str]:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        # Not sys.stdin, whose lock this thread would hold while Python exits.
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
            yield line.rstrip("\n")
