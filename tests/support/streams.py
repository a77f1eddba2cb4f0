"""Streams that a fault lands in the middle of, under `layerline serve`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from support.processes import PLAIN_HTTP, eventually

TOKENS = 1500


def stream(server, seed, started, tokens):
    body = {
        "prompt": "abc",
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "seed": seed,
        "temperature": seed % 2,
    }
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120, **PLAIN_HTTP) as reply:
        lines = []
        for line in filter(None, reply.iter_lines()):
            lines.append(line)
            started.set()
    return lines


def text_of(lines):
    assert lines[-1] == "data: [DONE]"
    return "".join(
        json.loads(line[6:])["choices"][0]["text"] for line in lines[:-1] if line.startswith("data")
    )


def four_streams(server, fault=None, tokens=TOKENS):
    with ThreadPoolExecutor(4) as pool:
        events = [threading.Event() for _ in range(4)]
        streams = [pool.submit(stream, server, seed, started, tokens) for seed, started in enumerate(events)]
        eventually(lambda: all(started.is_set() for started in events))
        if fault:
            fault()
            assert not any(one.done() for one in streams)
        return [one.result() for one in streams]


def process_of(server, stage):
    port = int([s for s in server.cluster()["shards"] if s["layers"]][stage]["address"].rpartition(":")[2])
    # Not by descent: a shard outlives the one that it was forked from.
    (pid,) = {n.pid for n in psutil.net_connections() if n.laddr.port == port and n.status == "LISTEN"}
    return psutil.Process(pid)
