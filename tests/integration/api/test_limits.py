"""Each limit and setting of `layerline serve`, and the routes for saved states."""

import asyncio
import socket
import threading

import httpx
import huggingface_hub
import openai
import pytest

from layerline.protocol.api_settings import ApiSettings
from layerline_coordinator.serving.input_processor import tokenize_prompt
from support.pipelines import coordinating, plan_for
from support.processes import eventually, serving
from support.runtime import served_file

SITE = "https://app.example"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}{{ '>' * add_generation_prompt }}"
)
FLAGS = {
    "max-input-tokens": 100,
    "max-batch-tokens": 300,
    "max-concurrent-requests": 4,
    "max-prompts-per-request": 3,
    "max-payload-bytes": 2048,
    "tokenizer-workers": 2,
    "cors-origin": SITE,
    "chat-template-text": TEMPLATE,
}
KEY = {"Authorization": "Bearer open sesame"}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "key"
    path.write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
    return path


@pytest.fixture(scope="module")
def limited(tiny_model, key_file):
    flags = [f"--{name}={value}" for name, value in FLAGS.items()]
    with serving(tiny_model, *flags, "--no-structured-output", "--state-key-file", key_file) as server:
        yield server


@pytest.mark.parametrize(
    "body,status,named",
    [
        ({"prompt": [1] * 101}, 400, "101 tokens, but the limit for a prompt is 100"),
        ({"prompt": ["a", "b"], "n": 2}, 400, "4 answers, and the limit is 3"),
        ({"prompt": "a", "user": "u" * 2048}, 413, "2.0 KiB"),
        ({"prompt": "a", "response_format": {"type": "json_object"}}, 400, "turned off"),
    ],
)
def test_what_passes_a_limit_is_told_which(limited, body, status, named):
    reply = limited.post("/v1/completions", json=body)
    assert reply.status_code == status and named in reply.json()["error"]["message"]


def test_what_reaches_a_limit_is_served(limited):
    body = {"prompt": [[1] * 100] * 3, "max_tokens": 999, "ignore_eos": True}
    assert limited.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 3 * 300
    info = limited.get("/info").json()
    names = ("max_input_tokens", "max_total_tokens", "max_concurrent_requests", "validation_workers")
    assert [info[name] for name in names] == [100, 300, 4, 2]


def test_overload_is_refused_before_the_body_is_read(limited):
    def post(**body):
        return limited.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | body)

    def unfinished():
        connection = socket.create_connection(("127.0.0.1", httpx.URL(limited.url).port))
        connection.sendall(
            b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
        )
        return connection, connection.recv(12)[-3:]

    def admitted():
        connection, status = unfinished()
        return connection if status == b"100" else connection.close()

    held = [eventually(admitted) for _ in range(2)]
    assert post(n=3).status_code == 429
    eventually(lambda: post(n=2).status_code == 200)
    held += [eventually(admitted) for _ in range(2)]
    held.append((refused := unfinished())[0])
    assert refused[1] == b"429"
    with pytest.raises(openai.RateLimitError) as refusal:
        openai.OpenAI(base_url=f"{limited.url}/v1", api_key="none", max_retries=0).completions.create(
            model="", prompt="a"
        )
    assert (refusal.value.response.headers["retry-after"], refusal.value.type) == ("1", "rate_limit_error")
    with pytest.raises(huggingface_hub.errors.OverloadedError):
        huggingface_hub.InferenceClient(limited.url, token="none").text_generation("a")
    assert limited.get("/health").status_code == 200
    for connection in held:
        connection.close()
    eventually(lambda: post(n=3).status_code == 200)


def test_only_the_listed_sites_may_call_from_a_browser(limited, server):
    def allowed(url, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        replies = [
            httpx.options(f"{url}/generate", headers=asking, trust_env=False),
            httpx.post(f"{url}/generate", headers={"Origin": origin}, trust_env=False),
        ]
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert allowed(limited.url, SITE) == [SITE, SITE]
    assert allowed(limited.url, f"{SITE}.org") == allowed(server.url, SITE) == [None, None]


@pytest.mark.parametrize("route", ["export", "import"])
def test_saved_states_need_their_key(limited, server, route):
    path = f"/v1/state/{route}"
    assert server.post(path, headers=KEY).status_code == 404
    for wrong in (
        {},
        {"Authorization": "Bearer open"},
        {"Authorization": "Basic open sesame"},
        {"Authorization": b"\xff"},
    ):
        assert limited.post(path, headers=wrong).status_code == 401
    assert limited.post(path, headers=KEY).status_code == 400


def test_a_chat_that_was_saved_on_one_server_is_cached_on_another(limited, tiny_model, key_file):
    chat = [{"role": "user", "content": "Remember this."}, {"role": "assistant", "content": "I will."}]
    later = {
        "messages": [*chat, {"role": "user", "content": "And?"}],
        "seed": 1,
        "max_tokens": 9,
        "logprobs": True,
    }
    saved = limited.post("/v1/state/export", json={"messages": chat}, headers=KEY)
    assert int(saved.headers["content-length"]) == len(saved.content) > FLAGS["max-payload-bytes"]
    expected = limited.post("/v1/chat/completions", json=later).json()["choices"]
    flags = ["--state-key-file", key_file, "--max-payload-bytes=1024", "--chat-template-text", TEMPLATE]
    with serving(tiny_model, "--shards=2", *flags) as other:
        cut = other.post("/v1/state/import", content=saved.content[:-1], headers=KEY)
        assert (cut.status_code, cut.json()["error"]["message"]) == (
            400,
            "the saved state is damaged: it is cut short",
        )
        loaded = other.post("/v1/state/import", content=saved.content, headers=KEY).json()
        reply = other.post("/v1/chat/completions", json=later).json()
    assert loaded["messages"] == chat and reply["choices"] == expected
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(loaded["tokens"]) > 32


@pytest.mark.parametrize("workers", [1, 2])
async def test_long_prompts_take_turns_and_short_ones_pass_them(tiny_model, shards, monkeypatch, workers):
    def encode(text, literal):
        if len(text) > 1:
            entered.append(text)
            gate.wait()
        return [1]

    entered, gate = [], threading.Event()
    with served_file(tiny_model) as location:
        plan = plan_for(location, shards, [0, 6], context=4096)
        async with coordinating(plan, api=ApiSettings(tokenizer_workers=workers)) as coordinator:
            monkeypatch.setattr(coordinator.served.model.tokenizer, "encode_prompt", encode)
            long = asyncio.gather(*(tokenize_prompt(coordinator.served, "a" * 2000) for _ in range(3)))
            try:
                await asyncio.to_thread(eventually, lambda: len(entered) >= workers)
                assert await tokenize_prompt(coordinator.served, "a") == [1]
                assert len(entered) == workers
            finally:
                gate.set()
            assert len(await long) == 3
