"""TGI's API, through huggingface_hub's client, the text-generation package and plain HTTP."""

import json
import re
import subprocess
from pathlib import Path

import huggingface_hub
import jsonschema
import numpy as np
import pytest

from support import transformers_judge
from support.requirements import client_program

PROMPT = "The capital of France is"
PERSON = {
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "maximum": 99, "minimum": 0},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "Who are you?"}]


@pytest.fixture
def hub(server):
    with huggingface_hub.InferenceClient(server.url, token="none", provider="hf-inference") as client:
        yield client


@pytest.fixture(scope="module")
def expected():
    """The prompt's tokens, eight more, and the log probabilities of all but the first."""
    prompt = transformers_judge.tokenizer().encode(PROMPT)
    tokens = prompt + transformers_judge.greedy(prompt, 8)
    return (
        prompt,
        tokens[len(prompt) :],
        transformers_judge.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]],
    )


def test_details_are_those_of_transformers(hub, expected):
    prompt, answer, logprobs = expected
    text = transformers_judge.tokenizer().decode(answer)
    assert hub.text_generation(PROMPT, max_new_tokens=8) == text
    reply = hub.text_generation(
        PROMPT,
        max_new_tokens=8,
        details=True,
        decoder_input_details=True,
        top_n_tokens=2,
        return_full_text=True,
    )
    details = reply.details
    assert (reply.generated_text, details.finish_reason) == (PROMPT + text, "length")
    assert (details.generated_tokens, details.seed) == (8, None)
    first, *others = details.prefill + details.tokens
    assert [token.id for token in (first, *others)] == prompt + answer
    assert "".join(token.text for token in (first, *others)) == PROMPT + text
    assert first.logprob is None and [token.logprob for token in others] == pytest.approx(logprobs, abs=0.05)
    assert [(top[0]["id"], len(top)) for top in details.top_tokens] == [(token, 2) for token in answer]

    events = list(hub.text_generation(PROMPT, max_new_tokens=8, details=True, stream=True, top_n_tokens=2))
    assert [dict(event.token) for event in events] == list(map(dict, details.tokens))
    assert [(event.index, event.top_tokens[0].id) for event in events] == list(enumerate(answer, 1))
    assert [event.generated_text for event in events] == [None] * 7 + [text]
    assert (events[-1].details.finish_reason, events[-1].details.input_length) == ("length", len(prompt))


def test_a_stop_sequence_is_kept_and_an_end_token_is_special(hub, expected):
    text = transformers_judge.tokenizer().decode(expected[1])
    stop = text[4:9]
    reply = hub.text_generation(PROMPT, stop=[stop], details=True)
    assert (reply.generated_text, reply.details.finish_reason) == (text[:9], "stop_sequence")
    assert "".join(hub.text_generation(PROMPT, stop=[stop], stream=True)) == text[:9]

    reply = hub.text_generation(PROMPT, grammar={"type": "regex", "value": " Paris"}, details=True)
    last = reply.details.tokens[-1]
    assert (reply.generated_text, reply.details.finish_reason, last.special) == (" Paris", "eos_token", True)
    assert last.text == transformers_judge.tokenizer().decode([last.id])


def test_truncate_keeps_the_end_of_a_prompt(hub, expected):
    prompt, answer, _ = expected
    long = "word " * 100_000 + "\n" + PROMPT
    assert hub.text_generation(
        long, truncate=len(prompt), max_new_tokens=8
    ) == transformers_judge.tokenizer().decode(answer)


def test_any_parameter_of_the_draw_turns_sampling_on_and_its_seed_repeats_it(hub, expected):
    greedy = transformers_judge.tokenizer().decode(expected[1])
    for options in (
        {"do_sample": True},
        {"temperature": 2},
        {"top_k": 99},
        {"top_p": 0.99},
        {"typical_p": 0.99},
    ):
        assert hub.text_generation(PROMPT, max_new_tokens=8, seed=4, **options) != greedy
    reply = hub.text_generation(PROMPT, max_new_tokens=8, do_sample=True, details=True)
    assert (
        hub.text_generation(PROMPT, max_new_tokens=8, do_sample=True, seed=reply.details.seed)
        == reply.generated_text
    )
    plain = hub.text_generation("a b a b a b", max_new_tokens=12)
    for options in ({"repetition_penalty": 3}, {"frequency_penalty": 2}):
        assert hub.text_generation("a b a b a b", max_new_tokens=12, **options) != plain


def test_best_of_puts_the_likeliest_first(hub):
    details = hub.text_generation(
        PROMPT, max_new_tokens=6, do_sample=True, best_of=4, seed=1, details=True
    ).details
    answers = [details, *details.best_of_sequences]
    means = [np.mean([token.logprob for token in answer.tokens]) for answer in answers]
    assert means == sorted(set(means), reverse=True)
    assert sorted(answer.seed for answer in answers) == [1, 2, 3, 4]


@pytest.mark.parametrize("stream", [False, True])
def test_schemas_are_followed_in_each_form_that_the_client_sends(hub, stream):
    for grammar in (
        {"type": "json", "value": PERSON},
        {"type": "json", "value": json.dumps(PERSON)},
        {"type": "json_schema", "value": {"name": "person", "schema": PERSON}},
    ):
        text = "".join(hub.text_generation("A person: ", grammar=grammar, max_new_tokens=60, stream=stream))
        # As from TGI, a stream ends with the end token's own text.
        jsonschema.validate(
            json.loads(text.rpartition("<|")[0] if stream else text), PERSON | {"type": "object"}
        )

    def chat(response_format):
        reply = hub.chat_completion(
            HELLO, response_format=response_format, seed=1, max_tokens=60, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content

    text = chat({"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}})
    jsonschema.validate(json.loads(text), PERSON | {"type": "object"})
    assert re.fullmatch(r"I am [a-z]{3}", chat({"type": "regex", "value": "I am [a-z]{3}"}))


def test_tokens_come_with_their_places(server):
    text = "<|im_start|>naïve 🦙 text " * 200
    judged = transformers_judge.tokenizer()(text, return_offsets_mapping=True)
    listed = server.post("/tokenize", json={"inputs": text}).json()
    assert [token["id"] for token in listed] == judged["input_ids"]
    assert [(token["start"], token["stop"]) for token in listed] == judged["offset_mapping"]
    assert [token["text"] for token in listed[:2]] == ["<|im_start|>", "na"]
    assert server.post("/tokenize", json={"inputs": ""}).json() == []
    assert len(server.post("/tokenize", json={"inputs": "1 " * 50_000}).json()) == 100_000
    assert (
        "limit of 100,000 tokens"
        in server.post("/tokenize", json={"inputs": "1 " * 2_000_000}).json()["error"]
    )

    chat = server.post("/chat_tokenize", json={"model": "tgi", "messages": HELLO}).json()
    assert [token["id"] for token in chat["tokenize_response"]] == transformers_judge.chat_tokens(HELLO)
    assert chat["templated_text"] == transformers_judge.tokenizer().decode(
        transformers_judge.chat_tokens(HELLO)
    )


def test_the_routes_have_their_own_shapes(server, hub):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}}
    whole = server.post("/generate", json=body).json()
    assert list(whole) == ["generated_text"] and server.post("/", json=body).json() == [whole]
    events = server.post("/generate_stream", json=body).text
    assert events == server.post("/", json=body | {"stream": True}).text
    *_, last = [json.loads(line[5:]) for line in events.splitlines() if line.startswith("data:")]
    assert (last["generated_text"], last["details"]) == (whole["generated_text"], None)
    info = hub.get_endpoint_info()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (
        "SmolLM2-135M-Instruct-F16",
        2047,
        2048,
    )
    assert hub.health_check() and server.get("/ping").status_code == 200


@pytest.mark.parametrize(
    "inputs,parameters,named",
    [
        ("", {}, "empty"),
        (PROMPT, {"max_new_tokens": 2044}, "5 tokens and 2044 new ones pass the limit of 2048"),
        (PROMPT, {"watermark": True}, "watermark is not supported"),
        (PROMPT, {"best_of": 2}, "needs sampling"),
        (PROMPT, {"best_of": 2, "do_sample": True, "stream": True}, "cannot be streamed"),
        (PROMPT, {"top_k": -2}, "parameters.top_k"),
        (PROMPT, {"grammar": {"type": "regex", "value": "("}}, "cannot be used"),
    ],
)
def test_bad_requests_are_validation_errors(hub, inputs, parameters, named):
    with pytest.raises(huggingface_hub.errors.ValidationError, match=named) as refusal:
        list(hub.text_generation(inputs, **parameters))
    assert refusal.value.__cause__.response.status_code == 422


def test_the_text_generation_package_works(server, expected):
    command = [client_program("text-generation", "python"), Path(__file__).with_name("tgi_client.py")]
    ran = subprocess.run([*command, server.url, PROMPT, json.dumps(PERSON)], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    seen, (prompt, answer, logprobs) = json.loads(ran.stdout), expected
    details, text = seen["whole"]["details"], transformers_judge.tokenizer().decode(answer)
    assert seen["whole"]["generated_text"] == PROMPT + text and seen["async"] == seen["truncated"] == text
    assert [token["id"] for token in details["prefill"] + details["tokens"]] == prompt + answer
    assert [token["logprob"] for token in details["tokens"]] == pytest.approx(logprobs[-8:], abs=0.05)
    assert [event["token"] for event in seen["streamed"]] == details["tokens"]
    assert [event["top_tokens"] for event in seen["streamed"]] == details["top_tokens"]
    assert seen["streamed"][-1]["details"]["finish_reason"] == "length"
    assert (seen["stopped"], seen["others"]) == ("stop_sequence", 2)
    for text in seen["json"]:
        jsonschema.validate(json.loads(text), PERSON | {"type": "object"})
    assert seen["chat"] == transformers_judge.tokenizer().decode(
        transformers_judge.greedy(transformers_judge.chat_tokens(HELLO), 4)
    )
    assert "limit of 2048" in seen["refused"]
