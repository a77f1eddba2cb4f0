"""Structured output from real weights, judged by jsonschema, pydantic and `re`."""

import contextlib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import psutil
import pydantic
import pytest

ASK = [{"role": "user", "content": "Give an example."}]


def random_schema(rng, depth=0):
    def member():
        return random_schema(rng, depth + 1)

    def record():
        names = rng.sample(["id", "näme", 'a "b"', "x/y", "tags", "$ref"], rng.randint(1, 3))
        properties = {name: member() for name in names}
        required = rng.sample(names, rng.randint(0, len(names)))
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }

    low = rng.randint(-50, 50)
    leaves = [
        lambda: {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 30)},
        lambda: {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.randint(2, 9)},
        lambda: {"type": "number", "minimum": low / 4, "maximum": low / 4 + 1},
        lambda: {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 8)},
        lambda: {"type": "string", "pattern": rng.choice(["^[A-Z]{2}-[0-9]{2}$", "^(ab|é){1,3}$"])},
        lambda: {"type": "string", "format": rng.choice(["date", "ipv4"])},
        lambda: {"enum": rng.sample(["red", "日本", 3, None, True, [1], "</think>"], 3)},
        lambda: {"type": ["boolean", "null"]},
        lambda: {"const": {"k": "\n"}},
    ]
    branches = [
        record,
        record,
        lambda: {"type": "array", "items": member(), "minItems": rng.randint(0, 2), "maxItems": 2},
        lambda: {"type": "array", "prefixItems": [member(), member()], "items": False},
        lambda: {"anyOf": [member(), member()]},
        lambda: {"$ref": "#/$defs/chain"},
    ]
    schema = rng.choice([branches, leaves + branches, leaves][depth])()
    chain = {
        "type": "object",
        "properties": {"next": {"$ref": "#/$defs/chain"}},
        "additionalProperties": False,
    }
    return schema if depth else schema | {"$defs": {"chain": chain}}


@pytest.mark.parametrize("count", [48, pytest.param(200, marks=pytest.mark.long)])
def test_every_generation_that_finishes_is_valid(server, count):
    def generate(seed):
        schema = random_schema(random.Random(seed))
        if seed % 2:
            parameters = {"seed": seed, "temperature": 1.2, "max_new_tokens": 40, "details": True}
            body = {
                "inputs": "JSON: ",
                "parameters": parameters | {"grammar": {"type": "json", "value": schema}},
            }
            reply = server.post("/generate", json=body).json()
            return schema, reply["generated_text"], reply["details"]["finish_reason"] == "eos_token"
        shape = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        body = {"messages": ASK, "seed": seed, "max_tokens": 40, "response_format": shape}
        (choice,) = server.post("/v1/chat/completions", json=body).json()["choices"]
        return schema, choice["message"]["content"], choice["finish_reason"] == "stop"

    with ThreadPoolExecutor(32) as pool:
        finished = [(schema, text) for schema, text, ended in pool.map(generate, range(count)) if ended]
    print(f"{len(finished)} of {count} finished")
    assert len(finished) > 0.65 * count and len({text for _, text in finished}) > 0.4 * count
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=2, le=4)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def test_the_client_parses_its_own_model_whole_and_streamed(client):
    options = {"model": "any", "messages": ASK, "seed": 2, "response_format": Home}
    home = client.chat.completions.parse(**options).choices[0].message.parsed
    with client.chat.completions.stream(**options) as stream:
        assert home.pets and stream.get_final_completion().choices[0].message.parsed == home


@pytest.mark.parametrize(
    "shape,pattern",
    [
        ({"type": "json_object"}, r"\{.*"),
        ({"type": "regex", "value": r" \d{3}/é{1,3}"}, r" [0-9]{3}/é{1,3}"),
        ({"type": "grammar", "value": 'start: "(" start? ")"'}, r"\(+\)*"),
        ({"type": "grammar", "value": 'root ::= ("yes" | "no") [!?]\r\n'}, r"(yes|no)[!?]"),
        ({"type": "grammar", "value": 'start: word "!"\nword[max_tokens=2]: /[a-e]+/'}, r"[a-e]+!"),
    ],
)
def test_regexes_and_grammars_are_followed(client, shape, pattern):
    options = {"model": "any", "prompt": "Well:", "n": 4, "seed": 0, "extra_body": {"response_format": shape}}
    for choice in client.completions.create(**options).choices:
        assert re.fullmatch(pattern, choice.text, re.DOTALL)


@pytest.mark.parametrize(
    "shape,named",
    [
        ({"type": "json_schema"}, "json_schema is missing"),
        ({"type": "json", "value": {"type": "thing"}}, "thing"),
        ({"type": "json", "value": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"type": "json", "value": {"$ref": "https://example.invalid/schema"}}, "cannot be used"),
        ({"type": "json", "value": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"type": "json", "value": "{"}, "response_format"),
        ({"type": "regex", "value": "a" * 300_000}, "256 KiB"),
        ({"type": "regex", "value": "(" * 20_000 + ")" * 20_000}, "cannot be used"),
        ({"type": "grammar", "value": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "schema or grammar"),
        ({"type": "grammar", "value": "start: missing"}, "missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_shape_that_cannot_be_enforced_is_refused(client, shape, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(model="any", messages=ASK, response_format=shape, stream=True)


def test_a_long_chain_of_references_harms_nobody(client, server):
    def children():
        return {
            child.pid
            for child in psutil.Process(server.process.pid).children()
            if "tokenizer.process" in str(child.cmdline())
        }

    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 1}}
    rules = "".join(f'T{i}: "a" T{i + 1}\n' for i in range(13_000))
    before = children()
    for shape in (
        {"type": "json", "value": {"$defs": links, "$ref": "#/$defs/0"}},
        {"type": "grammar", "value": f'start: T0\n{rules}T13000: "a"'},
    ):
        with contextlib.suppress(openai.BadRequestError):
            client.chat.completions.create(model="any", messages=ASK, response_format=shape, max_tokens=1)
    assert children() == before != set()
