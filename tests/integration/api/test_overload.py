"""Ten times as many clients as the limit admits, of whom many hang up or stop reading."""

import asyncio
import contextlib
import json
import os
import random
from collections import Counter

import httpx
import psutil
import pytest

from support.processes import eventually, serving

LIMIT = 8
ADMITTED = 1000 if os.environ.get("LAYERLINE_SOAK") else 60  # in a round
SCHEMA = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 9}


def random_request(rng):
    text = "".join(rng.choices("abc ", k=rng.randint(1, 200)))
    schema = SCHEMA | {"maxItems": rng.randint(9, 500)}
    shape = rng.choice([None, None, {"type": "json", "value": schema}])
    if rng.random() < 0.4:
        parameters = {
            "max_new_tokens": rng.randint(1, 40),
            "grammar": shape,
            "do_sample": True,
            "details": True,
        }
        return rng.choice(["/generate", "/generate_stream"]), {"inputs": text, "parameters": parameters}
    body = {"max_tokens": rng.randint(1, 40), "stream": rng.random() < 0.7, "response_format": shape}
    body |= {"n": rng.choice([1, 1, 2]), "presence_penalty": rng.choice([0, 1])}
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text, "echo": True, "logprobs": rng.choice([None, 5])}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


async def client(port, rng, outcomes):
    while outcomes.total() - outcomes["429"] < ADMITTED:
        path, body = random_request(rng)
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            if rng.random() < 0.05:
                writer.write(head.encode() + data[:-3])
                continue
            writer.write(head.encode() + data)
            try:
                async with asyncio.timeout(rng.uniform(0, 0.2) if rng.random() < 0.3 else None):
                    reply = await reader.read()
            except TimeoutError:
                outcomes["hung up"] += rng.random() < 0.2  # most of these would have been refused
                continue
            except ConnectionResetError:  # refused and closed, with the body still on its way
                continue
        outcomes[status := reply[9:12].decode()] += 1
        assert b"retry-after: 1" in reply if status == "429" else b'"error"' not in reply
        await asyncio.sleep(0.1 * (status == "429"))


@pytest.mark.long
async def test_memory_stays_flat_and_every_page_comes_back(tiny_model):
    flags = [
        "--shards=2",
        f"--max-concurrent-requests={LIMIT}",
        "--max-total-tokens=256",
        "--cache-tokens=1024",
    ]
    with serving(tiny_model, *flags, cold=True) as server:
        port, coordinator, sizes = httpx.URL(server.url).port, psutil.Process(server.process.pid), []
        for turn in range(4):
            outcomes = Counter()
            await asyncio.gather(
                *(client(port, random.Random(f"{turn} {i}"), outcomes) for i in range(10 * LIMIT))
            )
            idle = eventually(lambda: not (cluster := server.cluster())["requests"] and cluster)
            assert idle["free_cache_tokens"] == idle["cache_tokens"]
            assert outcomes.keys() == {"200", "429", "hung up"}
            # Not the template's processes, whose number depends on the luck of the moment.
            processes = [
                p for p in [coordinator, *coordinator.children()] if "renderer" not in p.cmdline()[-1]
            ]
            sizes.append(sum(process.memory_info().rss for process in processes) >> 20)
            print(dict(outcomes), sizes[-1], "MiB")
        assert sizes[-1] - sizes[1] < 24
        # No admission slot was lost either.
        eventually(
            lambda: server.post("/v1/completions", json={"prompt": "a", "n": LIMIT}).status_code == 200
        )
