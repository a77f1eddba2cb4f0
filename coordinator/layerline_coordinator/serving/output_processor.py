"""Makes the text and the parts of one answer from its tokens."""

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
    arguments: Mapping[str, Mapping[str, Any]]  # by the tool's name

    @classmethod
    def of(cls, job: InferenceRequest) -> "UniqueItemsSchemas":
        """A tool's are enforced only if it is strict."""
        constraint = job.options.constraint
        uses = [prompt.use for prompt in job.prompts if isinstance(prompt, Chat) and prompt.use]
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
    """Decodes an answer, sorts it into parts if it has a reader, and ends it at the request's stops."""

    def __init__(
        self,
        model: Model,
        reader: StreamingParser | None,
        stops: StopConditions,
        sets: UniqueItemsSchemas,
        *,
        strip_leading_space: bool,
    ) -> None:
        if reader is None:  # all of it is content
            stops = replace(stops, anywhere=[*stops.anywhere, *stops.in_content], in_content=())
        markers = model.output_format.markers if reader else ()
        self._stream = IncrementalDetokenizer(
            model.tokenizer, stops, strip_leading_space=strip_leading_space, markers=markers
        )
        self._reader, self._sets = reader, sets
        self._content_stops = StopScanner(stops.in_content, kept=stops.kept)
        self._content_sets = UniqueItemsFilter(sets.content) if sets.content else None
        self._argument_sets: UniqueItemsFilter | None = None

    @property
    def stopped(self) -> bool:
        """Whether it has met one of the request's stops."""
        return self._stream.stopped or self._content_stops.stopped

    def push(self, token: Token) -> tuple[str, list[OutputPart] | None]:
        """Returns the text that is safe to send now, and the parts that the reader made of it."""
        text = "" if token.finish_reason == "stop" else self._stream.push(token.id)
        if is_last := bool(token.finish_reason) or self._stream.stopped:
            text += self._stream.flush()
        if self._reader is None:
            return _filtered(self._content_sets, text, is_last), None
        parts = self._until_stop(
            self._reader.push(text) + (self._reader.finish() if is_last else []), is_last
        )
        if self._sets.content or self._sets.arguments:
            parts = self._without_repeats(parts, is_last or self.stopped)
        return text, [part for part in parts if part.text]

    def _until_stop(self, parts: Iterable[OutputPart], is_last: bool) -> list[OutputPart]:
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
        passed = []
        for kind, text in parts:
            if kind == "call":
                schema = self._sets.arguments.get(text)
                self._argument_sets = UniqueItemsFilter(schema) if schema else None
            sets = {"content": self._content_sets, "arguments": self._argument_sets}.get(kind)
            passed.append(OutputPart(kind, _filtered(sets, text, False)))
        if is_last:
            passed.append(OutputPart("arguments", _filtered(self._argument_sets, "", True)))
            passed.append(OutputPart("content", _filtered(self._content_sets, "", True)))
        return passed


def _filtered(sets: UniqueItemsFilter | None, text: str, is_last: bool) -> str:
    return sets.push(text, is_last=is_last) if sets else text
