"""What one coordinator can stream over shards that answer at once, and the CPU time that it takes."""

import argparse
import contextlib
import http.client
import io
import json
import selectors
import socket
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil

from harness import (
    LAYERLINE,
    cluster_file,
    cpu_seconds,
    free_port,
    get,
    prompt_of,
    running,
    wait_for,
    workers,
)
from instant_shard import token_at
from layerline.models.gguf_header import read_header

CLIENTS, TOKENS = 256, 400
TARGET = 10_000
# The client shares the cores, so it reads its sockets in passes and is not woken for each event.
READ_PAUSE_SECONDS = 0.002
LONE_TOKENS = 1000
LONG_PROMPT_TOKENS = 2000


def chat_request(seed, prompt_tokens, tokens):
    body = json.dumps(
        {
            "messages": [{"role": "user", "content": prompt_of(prompt_tokens, seed)}],
            "max_tokens": tokens,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    headers = f"Host: bench\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def exchange(port, requests):
    """Returns each reply's bytes, and the most that were streaming at once.

    They are parsed later, or the client would be what is timed.
    """
    replies, streaming, most = [bytearray() for _ in requests], 0, 0
    with selectors.DefaultSelector() as selector:
        for request, reply in zip(requests, replies, strict=True):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.fileobj.recv(1 << 16):
                    streaming += not key.data
                    key.data.extend(data)
                else:
                    streaming, most = streaming - 1, max(most, streaming)
                    selector.unregister(key.fileobj).fileobj.close()
            if len(selector.get_map()) > 1:
                time.sleep(READ_PAUSE_SECONDS)
    return replies, most


def check(reply, seed, tokens, words):
    """Every token must have come as an event of its own, in order."""
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(reply)))
    response.begin()
    body = response.read()
    if not body.endswith(b"data: [DONE]\n\n"):
        sys.exit(f"a stream did not end well: {body[-300:]}")
    *events, last = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
    start = last["usage"]["prompt_tokens"]
    pieces = [piece for event in events if (piece := event["choices"][0]["delta"].get("content"))]
    if pieces != [words[token_at(position, seed)] for position in range(start, start + tokens)]:
        sys.exit("a stream's text is not what the shards sampled")


def words_of(model):
    with model.open("rb") as file:
        tokens = read_header(file, model.stat().st_size).metadata["tokenizer.ggml.tokens"]
    return [token.replace("Ġ", " ").replace("Ċ", "\n") for token in tokens]


@contextlib.contextmanager
def coordinator(model, shards):
    """Yields its port, and its processes: itself, the tokenizer's and the templates'."""
    stand_in, port = [sys.executable, Path(__file__).with_name("instant_shard.py")], free_port()
    with tempfile.TemporaryDirectory() as folder, workers(stand_in, shards, pinned=False) as started:
        flags = ["--distributed", cluster_file(folder, [address for _, address in started])]
        flags += ["--cache-tokens", CLIENTS * (TOKENS + 88)]
        with running(*LAYERLINE, "serve", model, *flags, "--port", port) as process:
            wait_for(process, lambda: get(f"http://127.0.0.1:{port}/health"))
            if not all(shard["layers"] for shard in get(f"http://127.0.0.1:{port}/v1/cluster")["shards"]):
                sys.exit("the plan leaves a shard out")
            yield port, psutil.Process(process.pid)


def stream(port, process, words, clients, prompt_tokens, tokens):
    """The time taken, the CPU time of the coordinator and its helpers, and the most streams at once."""
    requests = [chat_request(seed, prompt_tokens, tokens) for seed in range(clients)]
    before, started = cpu_seconds([process, *process.children()]), time.perf_counter()
    replies, most = exchange(port, requests)
    seconds, cpu = time.perf_counter() - started, cpu_seconds([process, *process.children()]) - before
    for seed, reply in enumerate(replies):
        check(reply, seed, tokens, words)
    return seconds, cpu, most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="SmolLM2-135M, for its tokenizer and template")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    words = words_of(options.model)

    with coordinator(options.model, options.shards) as (port, process):
        stream(port, process, words, CLIENTS, 8, 2)
        print("| Clients | Streaming at once | Tokens a second | Coordinator's CPU for a token, µs |")
        print("|---|---|---|---|")
        rates = {}
        for clients, tokens in [(CLIENTS, TOKENS), (1, LONE_TOKENS)]:
            rounds = [stream(port, process, words, clients, 8, tokens) for _ in range(options.rounds)]
            seconds, cpu, most = map(median, zip(*rounds, strict=True))
            rates[clients], micros = clients * tokens / seconds, 1e6 * cpu / (clients * tokens)
            print(f"| {clients} | {most:.0f} | {rates[clients]:,.0f} | {micros:.0f} |", flush=True)

        print("\n| Prompt, tokens | A chat for one token takes, ms |\n|---|---|")
        for length in (8, LONG_PROMPT_TOKENS):
            seconds = median(stream(port, process, words, 1, length, 1)[0] for _ in range(4 * options.rounds))
            print(f"| {length:,} | {1e3 * seconds:.1f} |")
    if rates[CLIENTS] < TARGET:
        sys.exit(f"the target is {TARGET:,} tokens a second")


if __name__ == "__main__":
    main()
