"""Schemas that take long to compile, beside those that do not."""

import contextlib
import json
import time

import psutil

from support.processes import eventually


def request(schema, **more):
    return {"prompt": "JSON:", "seed": 0, "response_format": {"type": "json", "value": schema}, **more}


def wide(name, properties):
    """llguidance's time grows with the square of the optional properties."""
    return {"properties": {f"{name}{i:x}": {} for i in range(properties)}}


def grammar_processes(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    found = []
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * ("tokenizer.process" in str(child.cmdline()))
    return found


def is_compiling(server):
    def used():
        return {process.pid: sum(process.cpu_times()[:2]) for process in grammar_processes(server)}

    with contextlib.suppress(psutil.NoSuchProcess):
        before = used()
        time.sleep(0.5)
        return used() != before
    return True


def test_wide_schemas_keep_no_small_one_waiting_and_end_with_their_clients(server):
    assert server.post("/v1/completions", json=request({"const": 1})).status_code == 200
    with contextlib.ExitStack() as clients:
        waiting = [
            clients.enter_context(server.streaming("/v1/completions", request(wide(name, 22_000))))
            for name in "ghijklmnop"
        ]
        eventually(lambda: is_compiling(server))
        reply = server.post("/v1/completions", json=request({"const": 2}))
        assert reply.json()["choices"][0]["text"] == "2"
        for client in waiting:
            client.sock.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                assert not client.sock.recv(1), "a wide schema was answered first"
    # Together they would take minutes.
    eventually(lambda: not is_compiling(server), seconds=15)


def test_a_schema_that_compiles_slowly_is_still_followed(server):
    schema = {
        "properties": {"a": {"const": 1}, "rest": wide("p", 4000) | {"type": ["object", "null"]}},
        "required": ["a", "rest"],
    }
    null = server.post("/tokenize", json={"inputs": " null"}).json()[0]["id"]
    body = request(schema | {"additionalProperties": False}, n=2, logit_bias={str(null): 50}, max_tokens=30)
    choices = server.post("/v1/completions", json=body).json()["choices"]
    assert [json.loads(choice["text"]) for choice in choices] == [{"a": 1, "rest": None}] * 2
