"""What two API keys of one server can learn of each other, and whether one can keep the other waiting."""

import itertools
import random

import httpx
import pytest

from support.processes import serving

_seeds = itertools.count()


@pytest.fixture(scope="module")
def post(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    (folder / "keys").write_text("alice\nbob\n")
    (folder / "state").write_text("admin\n")
    flags = ["--api-keys", folder / "keys", "--state-key-file", folder / "state", "--max-batch-size", 4]
    with (
        serving(tiny_model, *flags) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client,
    ):

        def post(key, path, headers=None, stream=False, **body):
            headers = {"Authorization": f"Bearer {key}"} | (headers or {})
            return client.send(client.build_request("POST", path, headers=headers, **body), stream=stream)

        yield post


def new_prompt(length=53):
    return random.Random(next(_seeds)).choices(range(256), k=length)


def ask(post, key, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0} | fields
    reply = post(key, "/v1/completions", json=body).raise_for_status().json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["text"]


def cached(post, key, prompt, **fields):
    return ask(post, key, prompt, **fields)[0]


def exported(post, prompt, headers=None, **fields):
    body = {"prompt": prompt} | fields
    return post("admin", "/v1/state/export", headers, json=body).raise_for_status().content


def test_a_prompt_is_cached_only_for_its_key_and_salt(post):
    prompt = new_prompt()
    callers = [
        (key, salt) for key in ("alice", "bob") for salt in ({}, {"cache_salt": "1"}, {"cache_salt": "2"})
    ]
    for expected in (0, 48):
        assert [cached(post, key, prompt, **salt) for key, salt in callers] == [expected] * 6


def test_an_import_serves_every_key_and_shows_none_what_another_did_with_it(post):
    prompt, sequel = new_prompt(), new_prompt()
    state = exported(post, prompt)
    unaided, text = ask(post, "bob", prompt + sequel, cache_prompt=False)
    post("admin", "/v1/state/import", content=state).raise_for_status()
    assert [ask(post, key, prompt + sequel) for key in ("alice", "bob")] == [(53, text)] * 2
    assert (unaided, ask(post, "alice", prompt + sequel)) == (0, (96, text))
    assert cached(post, "alice", prompt + sequel, cache_salt="1") == 0


def test_an_import_may_be_for_one_key_and_salt(post):
    prompt, headers = new_prompt(), {"X-Api-Key": "alice", "X-Cache-Salt": "sél".encode()}
    state = exported(post, prompt)
    post("admin", "/v1/state/import", headers, content=state).raise_for_status()
    callers = [("bob", "sél"), ("bob", ""), ("alice", ""), ("alice", "sél")]
    assert [cached(post, key, [*prompt, 1], cache_salt=salt) for key, salt in callers] == [0, 0, 0, 53]
    for wrong, status in [({"X-Api-Key": "alicia"}, 401), ({"X-Cache-Salt": b"\xff"}, 400)]:
        assert post("admin", "/v1/state/import", wrong, content=state).status_code == status


def test_an_export_uses_and_fills_only_the_cache_of_the_key_that_it_is_given(post):
    def hits_of_export(*arguments, **fields):
        def total():
            return httpx.get(cluster, headers=alice, trust_env=False).json()["counters"]["cached_tokens"]

        before = total()
        exported(post, prompt, *arguments, **fields)
        return total() - before

    prompt, alice = new_prompt(), {"Authorization": "Bearer alice"}
    cluster = post("alice", "/v1/completions", json={"prompt": prompt, "max_tokens": 1}).url.join(
        "/v1/cluster"
    )
    assert hits_of_export() == 0
    assert hits_of_export({"X-Api-Key": "alice"}, cache_salt="1") == 0
    assert hits_of_export({"X-Api-Key": "alice"}) == 48
    assert cached(post, "bob", prompt) == 0


@pytest.mark.parametrize("key", ["alice", "bob"])
def test_a_short_request_is_answered_while_128_prompts_of_another_still_wait(post, key):
    body = {"prompt": [new_prompt(100) for _ in range(128)], "max_tokens": 100, "ignore_eos": True}
    flood = post("alice", "/v1/completions", stream=True, json=body | {"stream": True})
    try:
        url = post(key, "/v1/completions", json={"prompt": [1, 2], "max_tokens": 2}).raise_for_status().url
        state = httpx.get(url.join("/v1/cluster"), headers={"Authorization": "Bearer bob"}, trust_env=False)
        assert flood.status_code == 200 and state.json()["requests"] > 16
    finally:
        flood.close()
