"""A grammar that llguidance has compiled, and its matchers, one for each answer under it."""

import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from layerline.errors import LayerlineError
from layerline_coordinator.structured_output.json_schema.references import Schema, mapping_at
from layerline_coordinator.structured_output.json_schema.rewrite import rewrite_schema
from layerline_coordinator.structured_output.regex.syntax import Unenforceable


class ScopedGrammar(NamedTuple):
    """Is compiled anew for each key and salt, or the time that it takes would tell who else has sent it."""

    text: str
    client: str = ""
    cache_salt: str = ""


class MaskRequest(NamedTuple):
    """Asks what an answer's grammar allows next."""

    key: int
    grammar: ScopedGrammar | None  # to start a matcher with
    news: list[int]  # the tokens that it has not had
    guesses: list[int]
    most_guesses: int


class MaskResult(NamedTuple):
    """Answers a question."""

    masks: list[bytes]  # for the next token, and after each guess
    guesses: list[int]  # as far as they are allowed
    forced: bool  # they are the grammar's own, and certain


class CompiledGrammar:
    """Follows answers through one grammar. Building it may take long, and cannot be interrupted."""

    def __init__(self, vocabulary: LLTokenizer, text: str) -> None:
        """Raises `InvalidRequest` for a grammar that llguidance does not take as it stands."""
        self.text = text
        self._ends = vocabulary.eos_tokens
        self._fresh = LLMatcher(vocabulary, text, log_level=0)
        trial = self._fresh.deep_copy()
        mask = int.from_bytes(trial.compute_bitmask(), "little")
        if trial.is_error():
            raise _unusable(_error_of(trial))
        # Some of Lark's options rule out taking tokens back.
        self._reversible = trial.consume_token(mask.bit_length() - 1) and trial.rollback(1)
        self._copying = threading.Lock()
        self._matchers: dict[int, LLMatcher] = {}

    def compute_masks(self, question: MaskRequest) -> MaskResult | None:
        """None for a matcher that is not known."""
        if question.grammar is not None:
            with self._copying:
                self._matchers[question.key] = self._fresh.deep_copy()
        if not (matcher := self._matchers.get(question.key)):
            return None
        matcher.consume_tokens(question.news)
        masks, guesses, forced = [matcher.compute_bitmask()], list[int](), list[int]()
        if self._reversible and question.most_guesses:
            forced = matcher.compute_ff_tokens()
            for token in (forced or question.guesses)[: question.most_guesses]:
                if token in self._ends or not _allows(masks[-1], token):
                    break
                matcher.consume_token(token)
                guesses.append(token)
                masks.append(matcher.compute_bitmask())
            matcher.rollback(len(guesses))
        if matcher.is_error():
            raise LayerlineError(
                "GrammarFailed", f"the grammar cannot be followed further: {_error_of(matcher)}"
            )
        return MaskResult(masks, guesses, bool(forced))

    def forget(self, key: int) -> None:
        self._matchers.pop(key, None)


def compile_grammar(vocabulary: LLTokenizer, text: str) -> CompiledGrammar:
    """Rewrites its schemas first. Those of tools that are not strict are loosened until they compile."""
    grammar = json.loads(text)
    documents = [document for document in grammar["grammars"] if "json_schema" in document]
    loose = [document for document in documents if _is_lenient(document["json_schema"])]
    for schema in (document["json_schema"] for document in documents):
        try:
            rewrite_schema(schema, strict=not _is_lenient(schema))
        except (Unenforceable, RecursionError) as error:
            if not _is_lenient(schema):
                raise _unusable(str(error)) from None
    try:
        return CompiledGrammar(vocabulary, json.dumps(grammar))
    except LayerlineError:
        if not loose:
            raise
    for document in loose:
        looser = _ever_looser(vocabulary, document["json_schema"])
        document["json_schema"] = next(schema for schema in looser if _compiles(vocabulary, schema))
    try:
        return CompiledGrammar(vocabulary, json.dumps(grammar))
    except LayerlineError:  # they are too much together
        for document in loose:
            document["json_schema"] = _any_object(document["json_schema"])
    return CompiledGrammar(vocabulary, json.dumps(grammar))


def _is_lenient(schema: Schema) -> bool:
    return bool(schema["x-guidance"]["lenient"])


def _ever_looser(vocabulary: LLTokenizer, schema: Schema) -> Iterator[Schema]:
    yield schema
    frame = _any_object(schema) | {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    properties: dict[str, Any] = {
        name: value
        if _compiles(vocabulary, frame | {"properties": {name: value}, "required": [name]})
        else {}
        for name, value in mapping_at(schema, "properties").items()
    }
    yield schema | {"properties": properties}
    yield frame | {"properties": properties}
    yield _any_object(schema)


def _any_object(schema: Schema) -> Schema:
    return {"type": "object", "x-guidance": schema["x-guidance"]}


def _compiles(vocabulary: LLTokenizer, schema: Schema) -> bool:
    return not LLMatcher(
        vocabulary, json.dumps({"grammars": [{"json_schema": schema}]}), log_level=0
    ).is_error()


def _allows(mask: bytes, token: int) -> bool:
    return token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


def _error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:500]


def _unusable(why: str) -> LayerlineError:
    return LayerlineError("InvalidRequest", f"the schema or grammar cannot be used: {why}")
