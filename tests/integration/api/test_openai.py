"""`layerline serve`, through the official client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from support import transformers_judge
from support.processes import eventually

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
UNCACHED = {"cache_prompt": False}


def complete(client, prompt="Once upon a time", extra=None, **options):
    return client.completions.create(model="any", prompt=prompt, extra_body=extra, **options)


def test_a_chat_gets_the_answer_that_transformers_gives(client):
    prompt = transformers_judge.chat_tokens(QUESTION)
    answer = transformers_judge.greedy(prompt, 40)
    expected = transformers_judge.tokenizer().decode(answer, skip_special_tokens=True)

    whole = client.chat.completions.create(
        model="gpt-4", messages=QUESTION, temperature=0, extra_body=UNCACHED
    )
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(answer))

    *chunks, last = client.chat.completions.create(
        model="gpt-4", messages=QUESTION, temperature=0, extra_body=UNCACHED, **STREAMED
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.usage, last.choices) == (whole.usage, [])


@pytest.mark.parametrize("stream", [False, True])
def test_the_next_turn_of_a_chat_is_told_what_came_from_the_cache(client, stream):
    def ask(messages, **options):
        options |= {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 24}
        if not stream:
            reply = client.chat.completions.create(**options)
            return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens
        *chunks, last = client.chat.completions.create(**options, **STREAMED)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, last.usage.prompt_tokens_details.cached_tokens

    chat = [
        {"role": "system", "content": f"This is {stream}: you are a guide who answers at length."},
        {"role": "user", "content": "Tell me about the rivers and the mountains of Spain."},
    ]
    answer, cached = ask(chat)
    assert cached == 0

    prompt = transformers_judge.chat_tokens(chat)
    computed = (
        len(prompt) + len(transformers_judge.tokenizer().encode(answer)) - 1
    )  # the last token was never fed back
    assert computed // 16 > len(prompt) // 16
    chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And Italy's?"}]
    plain, cached = ask(chat, extra_body=UNCACHED)
    assert cached == 0
    assert ask(chat) == (plain, computed // 16 * 16)


def test_a_prompt_is_kept_only_if_it_may_be(client):
    def cached(extra=None):
        usage = complete(client, " secret" * 48, extra, max_tokens=1).usage
        assert usage.prompt_tokens == 48
        return usage.prompt_tokens_details.cached_tokens

    # The last token is always computed, and with it the rest of its page.
    assert [cached(UNCACHED), cached(), cached(), cached(UNCACHED)] == [0, 0, 32, 0]


def test_ignore_eos_runs_to_the_limit(client):
    reply = client.chat.completions.create(
        model="x", messages=QUESTION, temperature=0, max_completion_tokens=20, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (20, "length")


def test_stop_strings_cut_the_text_even_inside_a_token(client):
    text = complete(client, temperature=0).choices[0].text
    stop = text[14:21]
    whole = complete(client, temperature=0, stop=stop).choices[0]
    assert (whole.text, whole.finish_reason) == (text[: text.index(stop)], "stop")
    chunks = complete(client, temperature=0, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text


def test_sampling_parameters_have_their_effects(client):
    cases = [
        {"seed": 1},
        {"seed": 1},
        {"seed": -2},
        {},
        {},
        {"temperature": 0},
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = list(
            pool.map(lambda case: complete(client, extra={"temperature": 1.5} | case).choices[0].text, cases)
        )
    assert texts[0] == texts[1] and len(set(texts[1:6])) == 5 and len(set(texts[5:])) == 1


def test_it_describes_itself(client, server):
    assert [model.id for model in client.models.list()] == ["SmolLM2-135M-Instruct-F16"]
    assert client.models.retrieve("any/name").max_model_len == 2048
    assert server.get("/health").status_code == 200
    cluster = server.cluster()
    first, second = cluster["shards"]
    assert (first["layers"]["start"], first["layers"]["end"], second["layers"]["end"]) == (
        0,
        second["layers"]["start"],
        30,
    )
    assert (cluster["context"], first["state"]["phase"]) == (2048, "Serving")


@pytest.mark.parametrize("words", [2048, 100_000])
def test_a_prompt_that_is_too_long_is_told_the_limit(client, words):
    with pytest.raises(openai.BadRequestError, match="2048 tokens") as refusal:
        complete(client, " the" * words)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "body,status,named",
    [
        (b"{", 400, "JSON"),
        (b"[" * 100_000, 400, "JSON"),
        (b'{"prompt": "\xff"}', 400, "JSON"),
        (b"{}", 400, "prompt"),
        (b'{"prompt": ""}', 400, "empty"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "a", "max_tokens": 0}', 400, "max_tokens"),
        (b'{"prompt": "a", "cache_prompt": "never"}', 400, "cache_prompt"),
        (b'{"prompt": "a", "suffix": "b"}', 400, "suffix is not supported"),
        (b'{"prompt": "a", "min_tokens": 1}', 400, "min_tokens is not supported; use ignore_eos"),
        (b'{"prompt": "a", "n": 129}', 400, "129 answers, and the limit is 128"),
        (b'{"prompt": "a", "n": 3, "best_of": 2}', 400, "best_of must be at least n"),
        (b'{"prompt": "a", "best_of": 2, "stream": true}', 400, "cannot be streamed"),
        (b'{"prompt": "a", "logprobs": 21}', 400, "logprobs"),
        (b'{"prompt": "a", "logit_bias": {"49152": 1}}', 400, "no token 49152"),
        (b'{"prompt": "a", "logit_bias": {"the": 1}}', 400, "logit_bias"),
        (b'{"prompt": [1, 49152]}', 400, "no token 49152"),
        (b'{"prompt": [[1], [2, -1]]}', 400, "prompt.1.1:"),
        (b'{"prompt": ["a", 1]}', 400, "prompt.1:"),
        (b'{"prompt": []}', 400, "empty"),
        (
            b'{"echo": true, "n": 99, "logprobs": 20, "prompt": [%s1]}' % (b"1," * 200),
            400,
            "more than 300,000",
        ),
        (b'{"logit_bias": {%s}}' % b",".join(b'"x%d":1' % i for i in range(1025)), 400, "more than 1,024"),
        (b'{"prompt": "' + b"a" * (4 << 20) + b'"}', 413, "4.0 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_told_why(server, body, status, named):
    reply = server.post("/v1/completions", content=body)
    assert reply.status_code == status and named in reply.json()["error"]["message"]


def test_defaults_that_clients_spell_out_are_accepted(server):
    body = {
        "prompt": ["a"],
        "n": 1,
        "stop": None,
        "top_k": 10**12,
        "seed": 10**30,
        "user": "u",
        "max_tokens": 1,
    }
    assert (
        server.post("/v1/completions", content=b"\xef\xbb\xbf" + json.dumps(body).encode()).status_code == 200
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_work(server, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 10**12, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        running = eventually(lambda: (cluster := server.cluster())["requests"] and cluster)
    idle = eventually(lambda: not (cluster := server.cluster())["requests"] and cluster)
    assert idle["free_cache_tokens"] == idle["cache_tokens"]
    # Had it run to its end, a step would have been timed for each of 2,047 tokens.
    assert idle["shards"][0]["timing"]["samples"] - running["shards"][0]["timing"]["samples"] < 1000
