"""Turns one completion's tokens into text and parsed parts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import OutputPart
from layerline_coordinator.interface.request import InferenceRequest
from layerline_coordinator.parsers.streaming_parser import StreamingParser
from layerline_coordinator.parsers.unique_items_filter import UniqueItemsFilter, has_unique_items
from layerline_coordinator.sequence.sequence import Token
from layerline_coordinator.serving.model import Model
from layerline_coordinator.tokenizer.detokenizer import IncrementalDetokenizer
from layerline_coordinator.tokenizer.stop_strings import StopConditions, StopScanner


class UniqueItemsSchemas(NamedTuple):
    """Holds those of a request's schemas that have arrays with `uniqueItems`."""

    content: Mapping[str, Any] | None
    arguments: Mapping[str, Mapping[str, Any]]  # These are keyed by the tool's name.

    @classmethod
    def of(cls, request: InferenceRequest) -> "UniqueItemsSchemas":
        """Picks out the request's schemas. A tool's schema is enforced only if the tool is strict."""
        constraint = request.options.constraint
        uses = [prompt.use for prompt in request.prompts if isinstance(prompt, Chat) and prompt.use]
        tools = [tool for use in uses for tool in use.tools if tool.strict]
        return cls(
            constraint.value
            if constraint and constraint.kind == "json_schema" and has_unique_items(constraint.value)
            else None,
            {
                tool.name: tool.parameters
                for tool in tools
                if tool.parameters and has_unique_items(tool.parameters)
            },
        )


class OutputProcessor:
    """Detokenizes a completion, parses it if it has a parser, and ends it at the request's stops."""

    def __init__(
        self,
        model: Model,
        parser: StreamingParser | None,
        stops: StopConditions,
        schemas: UniqueItemsSchemas,
        *,
        strip_leading_space: bool,
    ) -> None:
        if parser is None:  # Without a parser, all of the text is content.
            stops = replace(stops, anywhere=[*stops.anywhere, *stops.in_content], in_content=())
        markers = model.output_format.markers if parser else ()
        self._detokenizer = IncrementalDetokenizer(
            model.tokenizer, stops, strip_leading_space=strip_leading_space, markers=markers
        )
        self._parser, self._schemas = parser, schemas
        self._content_stops = StopScanner(stops.in_content, kept=stops.kept)
        self._content_filter = UniqueItemsFilter(schemas.content) if schemas.content else None
        self._argument_filter: UniqueItemsFilter | None = None

    @property
    def stopped(self) -> bool:
        """Whether it has met one of the request's stops."""
        return self._detokenizer.stopped or self._content_stops.stopped

    def push(self, token: Token) -> tuple[str, list[OutputPart] | None]:
        """Returns the text that is safe to send now, and the parts that the parser made of it."""
        text = "" if token.finish_reason == "stop" else self._detokenizer.push(token.id)
        if is_last := bool(token.finish_reason) or self._detokenizer.stopped:
            text += self._detokenizer.flush()
        if self._parser is None:
            return _filtered(self._content_filter, text, is_last), None
        parts = self._parser.push(text)
        if is_last:
            parts += self._parser.finish(cut=token.finish_reason != "stop")
        parts = self._until_stop(parts, is_last)
        if self._schemas.content or self._schemas.arguments:
            parts = self._without_repeats(parts, is_last or self.stopped)
        return text, [part for part in parts if part.text]

    def _until_stop(self, parts: Iterable[OutputPart], is_last: bool) -> list[OutputPart]:
        """Passes parts on up to the first stop string in the content."""
        scanner, passed = self._content_stops, []
        for part in parts:
            if scanner.stopped:
                break
            if part.kind == "content":
                passed.append(OutputPart("content", scanner.push(part.text)))
            else:
                passed += [OutputPart("content", scanner.flush()), part]
        return [*passed, OutputPart("content", scanner.flush())] if is_last else passed

    def _without_repeats(self, parts: Iterable[OutputPart], is_last: bool) -> list[OutputPart]:
        """Drops the repeated items of arrays whose schema has `uniqueItems`."""
        passed = []
        for kind, text in parts:
            if kind == "call":
                schema = self._schemas.arguments.get(text)
                self._argument_filter = UniqueItemsFilter(schema) if schema else None
            items_filter = {"content": self._content_filter, "arguments": self._argument_filter}.get(kind)
            passed.append(OutputPart(kind, _filtered(items_filter, text, False)))
        if is_last:
            passed.append(OutputPart("arguments", _filtered(self._argument_filter, "", True)))
            passed.append(OutputPart("content", _filtered(self._content_filter, "", True)))
        return passed


def _filtered(items_filter: UniqueItemsFilter | None, text: str, is_last: bool) -> str:
    return items_filter.push(text, is_last=is_last) if items_filter else text
