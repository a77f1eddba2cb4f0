"""Requests as the clients of other servers write them, each compared with the same request in our words."""

import json
import re

import pytest

CHAT, TEXT, TGI = "/v1/chat/completions", "/v1/completions", "/generate"
ONE = {
    "type": "object",
    "properties": {"v": {"enum": ["x"]}},
    "required": ["v"],
    "additionalProperties": False,
}


def post(server, route, fields):
    if route == TGI:
        body = {"inputs": "one two one two one two one", "parameters": {"details": True} | fields}
    else:
        prompt = {"messages": [{"role": "user", "content": "Say hi."}]} if route == CHAT else {}
        body = (prompt or {"prompt": "one two one two one two one"}) | fields
    return server.post(route, content=json.dumps(body))


def answer(server, route, fields):
    reply = post(server, route, fields)
    assert reply.status_code == 200, reply.text
    if route == TGI:
        return reply.json()["generated_text"], reply.json()["details"]["finish_reason"]
    (choice,) = reply.json()["choices"]
    return choice["message"]["content"] if route == CHAT else choice["text"], choice["finish_reason"]


GREEDY = {"temperature": 0, "max_tokens": 4}
SEEDED = {"seed": 3, "max_tokens": 4}


@pytest.mark.parametrize(
    "route,theirs,ours",
    [
        (CHAT, {"temperature": 0, "n_predict": 2}, {"temperature": 0, "max_tokens": 2}),
        (TEXT, {"temperature": 0, "max_new_tokens": 4}, GREEDY),
        (TEXT, {"options": {"temperature": 0, "num_predict": 4, "num_ctx": 512}}, GREEDY),
        (TEXT, {"do_sample": False, "max_completion_tokens": 4, "n_predict": -1}, GREEDY),
        (TEXT, GREEDY | {"repeat_penalty": 9}, GREEDY | {"repetition_penalty": 9}),
        (TEXT, GREEDY | {"repeat_penalty": 9, "repeat_last_n": 0}, GREEDY),
        (TEXT, GREEDY | {"stop_sequences": ["one"]}, GREEDY | {"stop": "one"}),
        (TEXT, GREEDY | {"logit_bias": [[827, False]]}, GREEDY | {"logit_bias": {"827": -100}}),
        (TEXT, {"random_seed": 3, "max_tokens": 4, "top_k": -1}, SEEDED),
        (TGI, {"max_tokens": 4, "top_k": -1}, {"max_new_tokens": 4}),
        (TGI, {"n_predict": 4, "rep_pen": 9}, {"max_new_tokens": 4, "repetition_penalty": 9}),
    ],
)
def test_another_name_means_the_same(server, route, theirs, ours):
    assert answer(server, route, theirs) == answer(server, route, ours)


@pytest.mark.parametrize("route", [CHAT, TEXT, TGI])
def test_a_seed_of_minus_one_is_random(server, route):
    assert (
        len({answer(server, route, {"seed": -1, "temperature": 50, "max_tokens": 3}) for _ in range(3)}) == 3
    )


@pytest.mark.parametrize("route", [CHAT, TEXT, TGI])
def test_a_limit_of_minus_one_is_none(server, route):
    text, reason = answer(server, route, {"max_tokens": -1, "regex": "[0-9]{18}"})
    assert (len(text), reason) == (18, "eos_token" if route == TGI else "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": ONE}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}, "schema": ONE}},
        {"response_format": {"type": "json_object", "schema": {"name": "x", "schema": ONE}}},
        {"response_format": {"type": "json_object"}, "json_schema": ONE},
        {"response_format": ONE},
        {"guided_json": json.dumps(ONE)},
        {"structured_outputs": {"json": ONE}},
        {"format": ONE},
        {"guided_choice": ['{"v": "x"}', '{"v":"x"}']},
        {"grammar": r'root ::= "{\"v\": \"x\"}"'},
    ],
    ids=lambda fields: str(fields)[:60],
)
def test_a_shape_is_followed_wherever_it_is_put(server, fields):
    assert json.loads(answer(server, CHAT, {"temperature": 0, "max_tokens": 20} | fields)[0]) == {"v": "x"}


@pytest.mark.parametrize(
    "route,fields,named",
    [
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
            "schema is missing",
        ),
        (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "send only repetition_penalty"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repetition_penalty covers"),
        (CHAT, {"regex": "a", "guided_json": ONE}, "send only response_format"),
        (CHAT, {"system": "Be brief."}, "use a message"),
        (TEXT, {"n_probs": 3}, "use logprobs"),
        (TEXT, {"options": {"mirostat": 2}}, "use top_p"),
        (TEXT, {"stop_token_ids": [49152]}, "no token 49152"),
        (TGI, {"logit_bias": {"1": 1}}, "use /v1/completions"),
    ],
)
def test_what_is_not_honoured_is_refused_with_our_name_for_it(server, route, fields, named):
    reply = post(server, route, {"max_tokens": 1} | fields)
    assert reply.status_code in (400, 422) and named in reply.text


def test_a_parameter_beside_tgi_s_parameters_is_refused(server):
    reply = server.post(TGI, json={"inputs": "a", "temperature": 0, "parameters": {"max_new_tokens": 1}})
    assert reply.status_code == 422 and "temperature belongs in parameters" in reply.text


@pytest.mark.parametrize("stop", [{"stop": ["<|im_start|>"]}, {"stop_token_ids": [1]}])
def test_a_control_token_can_be_a_stop(server, stop):
    reply = post(server, TEXT, GREEDY | stop | {"logit_bias": {"1": 100}}).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("", "stop", 1)


def test_a_stop_string_can_be_kept(server):
    fields = GREEDY | {"stop": "one", "include_stop_str_in_output": True}
    assert answer(server, TEXT, fields) == (" two one", "stop")


def test_half_an_emoji_is_the_replacement_character_anywhere(server):
    def tokenized(half):
        call = {"id": half, "function": {"name": "f", "arguments": json.dumps({"a": half})}}
        messages = [
            {"role": "assistant", "content": "Hello", "tool_calls": [call]},
            {"role": "user", "content": f"{half} 🦙{half} \\ud83e"},
        ]
        reply = server.post("/chat_tokenize", content=json.dumps({"messages": messages, half: half}))
        assert reply.status_code == 200, reply.text
        return reply.json()

    assert tokenized("\ud83e") == tokenized("\udd99") == tokenized("\ufffd")
    assert "\ufffd 🦙\ufffd \\ud83e" in tokenized("\ud83e")["templated_text"]
    shape = {"type": "json", "value": json.dumps({"const": "\ud83e"})}
    assert json.loads(answer(server, TEXT, {"response_format": shape})[0]) == "\ufffd"


@pytest.mark.parametrize(
    "value,expected",
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, r"-?\d+"),
        ({"type": "object", "propertyNames": {"enum": ["a"]}, "required": ["a"]}, r'\{"a": .*'),
        ({"type": "string", "format": "pin", "pattern": r"^(?!1)\d{2}$"}, r'"[02-9]\d"'),
        (
            {"type": "array", "items": {"const": 7}, "minItems": 1, "maxItems": 3, "uniqueItems": True},
            r"\[7\]",
        ),
    ],
)
def test_what_schema_libraries_write_is_followed(server, value, expected):
    if value["type"] == "object":
        value = value | {"additionalProperties": {"type": "boolean"}}
    shape = {"type": "json_schema", "json_schema": {"schema": ONE | {"properties": {"v": value}}}}
    # A comma is favoured, so that the model repeats itself where it may.
    fields = {"temperature": 0, "max_tokens": 50, "response_format": shape, "logit_bias": {"28": 50}}
    assert re.fullmatch(expected, json.dumps(json.loads(answer(server, CHAT, fields)[0])["v"]))
