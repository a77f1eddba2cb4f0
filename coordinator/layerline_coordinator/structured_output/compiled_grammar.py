"""Compiles a grammar with llguidance, and keeps a matcher for each sequence that follows it."""

import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from layerline.errors import LayerlineError
from layerline_coordinator.structured_output.argument_syntax import ArgumentSyntax
from layerline_coordinator.structured_output.arguments.grammar import arguments_grammar
from layerline_coordinator.structured_output.json_schema.references import Schema, mapping_at
from layerline_coordinator.structured_output.json_schema.rewrite import rewrite_schema
from layerline_coordinator.structured_output.regex.syntax import Unenforceable


class ScopedGrammar(NamedTuple):
    """Identifies a grammar within one client's and salt's cache.

    A grammar is compiled anew for each, or the time that it takes would tell who else has sent it.
    """

    text: str
    client: str = ""
    cache_salt: str = ""


class MaskRequest(NamedTuple):
    """Asks what a sequence's grammar allows next."""

    key: int  # It identifies the sequence's matcher.
    grammar: ScopedGrammar | None  # If it is given, a new matcher is started with it.
    new_tokens: list[int]  # The matcher has not consumed these yet.
    draft_tokens: list[int]
    max_draft_tokens: int


class MaskResult(NamedTuple):
    """Holds the reply to a `MaskRequest`."""

    masks: list[bytes]  # There is a mask for the next token, and one after each draft token.
    draft_tokens: list[int]  # They stop before the first that the grammar forbids.
    forced: bool  # The grammar itself forces the draft tokens, so they are certain.


class CompiledGrammar:
    """Follows sequences through one grammar. Building it may take long, and cannot be interrupted."""

    def __init__(self, vocabulary: LLTokenizer, text: str) -> None:
        """Raises `InvalidRequest` for a grammar that llguidance does not take as it stands."""
        self.text = text
        self._eos_tokens = vocabulary.eos_tokens
        self._fresh = LLMatcher(vocabulary, text, log_level=0)
        trial = self._fresh.deep_copy()
        mask = int.from_bytes(trial.compute_bitmask(), "little")
        if trial.is_error():
            raise _unusable(_error_of(trial))
        # Some of Lark's options rule out taking tokens back.
        self._reversible = trial.consume_token(mask.bit_length() - 1) and trial.rollback(1)
        self._copying = threading.Lock()
        self._matchers: dict[int, LLMatcher] = {}

    def compute_masks(self, request: MaskRequest) -> MaskResult | None:
        """Advances the request's matcher and returns its masks, or None if there is no such matcher.

        Raises `GrammarFailed` if the matcher cannot go on.
        """
        if request.grammar is not None:
            with self._copying:
                self._matchers[request.key] = self._fresh.deep_copy()
        if not (matcher := self._matchers.get(request.key)):
            return None
        matcher.consume_tokens(request.new_tokens)
        masks, draft_tokens, forced = [matcher.compute_bitmask()], list[int](), list[int]()
        if self._reversible and request.max_draft_tokens:
            forced = matcher.compute_ff_tokens()
            for token in (forced or request.draft_tokens)[: request.max_draft_tokens]:
                if token in self._eos_tokens or not _allows(masks[-1], token):
                    break
                matcher.consume_token(token)
                draft_tokens.append(token)
                masks.append(matcher.compute_bitmask())
            matcher.rollback(len(draft_tokens))
        if matcher.is_error():
            raise LayerlineError(
                "GrammarFailed", f"the grammar cannot be followed further: {_error_of(matcher)}"
            )
        return MaskResult(masks, draft_tokens, bool(forced))

    def forget(self, key: int) -> None:
        self._matchers.pop(key, None)


def compile_grammar(vocabulary: LLTokenizer, text: str) -> CompiledGrammar:
    """Rewrites a grammar's schemas and compiles it, or raises `InvalidRequest`.

    The schemas of tools that are not strict are loosened until they compile.
    """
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
        return _compiled(vocabulary, grammar)
    except LayerlineError:
        if not loose:
            raise
    for document in loose:
        looser = _ever_looser(vocabulary, document["json_schema"])
        document["json_schema"] = next(schema for schema in looser if _compiles(vocabulary, schema))
    try:
        return _compiled(vocabulary, grammar)
    except LayerlineError:  # Each schema compiles alone, but together they are too large.
        for document in loose:
            document["json_schema"] = _any_object(document["json_schema"])
    return _compiled(vocabulary, grammar)


def _compiled(vocabulary: LLTokenizer, grammar: dict[str, Any]) -> CompiledGrammar:
    documents = [_translated(vocabulary, each) if "syntax" in each else each for each in grammar["grammars"]]
    return CompiledGrammar(vocabulary, json.dumps({"grammars": documents}))


def _translated(vocabulary: LLTokenizer, document: dict[str, Any]) -> dict[str, Any]:
    """Turns the schema of arguments that are not written in JSON into a document of Lark."""
    schema = document["json_schema"]
    syntax, controls = ArgumentSyntax(**document["syntax"]), document["controls"]
    # A schema that is malformed, or would be refused for JSON, is refused here in the same words.
    if (trial := _matcher(vocabulary, schema)).is_error():
        raise _unusable(_error_of(trial))
    try:
        lark = arguments_grammar(schema, syntax, controls, strict=not _is_lenient(schema))
    except (Unenforceable, RecursionError) as error:
        if not _is_lenient(schema):
            raise _unusable(str(error)) from None
        lark = arguments_grammar(_any_object(schema), syntax, controls, strict=False)
    return {"name": document["name"], "lark_grammar": lark}


def _is_lenient(schema: Schema) -> bool:
    return bool(schema["x-guidance"]["lenient"])


def _ever_looser(vocabulary: LLTokenizer, schema: Schema) -> Iterator[Schema]:
    """Yields the schema and then ever looser versions of it, down to one that allows any object."""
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
    return not _matcher(vocabulary, schema).is_error()


def _matcher(vocabulary: LLTokenizer, schema: Schema) -> LLMatcher:
    return LLMatcher(vocabulary, json.dumps({"grammars": [{"json_schema": schema}]}), log_level=0)


def _allows(mask: bytes, token: int) -> bool:
    return token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


def _error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:500]


def _unusable(why: str) -> LayerlineError:
    return LayerlineError("InvalidRequest", f"the schema or grammar cannot be used: {why}")
