"""The replies of /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from layerline_coordinator.api.openai.base_formatter import (
    OpenAIFormatter,
    choice_entry,
    finish_reason,
    token_text,
)
from layerline_coordinator.api.openai.requests import ChatRequest
from layerline_coordinator.interface.output_format import OutputPart
from layerline_coordinator.serving.request_stream import RequestStream, TokenOutput

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ChatFormatter(OpenAIFormatter):
    def __init__(self, completion: RequestStream, request: ChatRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(completion, request, "chatcmpl", kind)
        self._scored = bool(request.logprobs)
        self._calls: Counter[int] = Counter()  # by choice

    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        choices = []
        for index, outputs in enumerate(completions):
            message = self._message([part for output in outputs for part in _parts(output)])
            self._calls[index] = len(message.get("tool_calls", ()))
            choices.append(
                choice_entry(index, {"message": message}, self._logprobs(outputs), self._reason(outputs[-1]))
            )
        return self._reply(choices)

    def events(self, output: TokenOutput) -> str:
        index, events = output.choice.index, ""
        if output.choice.length > 1 and not (output.parts is not None or output.ending or self._scored):
            return output.text and self._text_chunk(index, output.text)  # nearly every token
        if output.choice.length == 1:
            events = self._chunk(choice_entry(index, {"delta": {"role": "assistant", "content": ""}}))
        logprobs = self._logprobs([output]) if self._scored and output.token.finish_reason != "stop" else None
        for part in _parts(output):
            if part.kind == "content" and not logprobs:
                events += self._text_chunk(index, part.text)
            else:
                events += self._chunk(choice_entry(index, {"delta": self._delta(index, part)}, logprobs))
                logprobs = None
        if logprobs:
            events += self._chunk(choice_entry(index, {"delta": {}}, logprobs))
        if output.ending:
            events += self._chunk(choice_entry(index, {"delta": {}}, None, self._reason(output)))
        return events

    def _only(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _message(self, parts: list[OutputPart]) -> dict[str, Any]:
        texts, calls = dict.fromkeys(_FIELDS, ""), []
        for kind, run in groupby(parts, lambda part: part.kind):
            if kind == "call":
                calls += [self._call(part.text) for part in run]
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += "".join(part.text for part in run)
            else:
                texts[kind] += "".join(part.text for part in run)
        message: dict[str, Any] = {
            "role": "assistant",
            "content": texts["content"] or (None if calls else ""),
        }
        extras = {"reasoning_content": texts["reasoning"], "tool_calls": calls}
        return message | {"refusal": None} | {name: value for name, value in extras.items() if value}

    def _delta(self, index: int, part: OutputPart) -> dict[str, Any]:
        if part.kind in _FIELDS:
            return {_FIELDS[part.kind]: part.text}
        self._calls[index] += part.kind == "call"
        call = self._call(part.text) if part.kind == "call" else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _call(self, name: str) -> dict[str, Any]:
        call_id = self.completion.served.model.output_format.call_id()
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _reason(self, last: TokenOutput) -> str:
        called = self._calls[last.choice.index] and last.ending == "end_token"
        return "tool_calls" if called else finish_reason(last.ending)

    def _logprobs(self, outputs: Iterable[TokenOutput]) -> dict[str, Any] | None:
        """Of every token but the one that ends the turn."""
        if not self._scored:
            return None
        content = [
            self._described(token.id, score.logprob)
            | {"top_logprobs": list(map(self._described, score.top_tokens, score.top_logprobs))}
            for token in (output.token for output in outputs)
            if (score := token.score) is not None and token.finish_reason != "stop"
        ]
        return {"content": content, "refusal": None}

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self.completion.served.model.tokenizer.token_name(token)
        return {"token": token_text(spelling), "logprob": logprob, "bytes": list(spelling)}


def _parts(output: TokenOutput) -> Sequence[OutputPart]:
    if output.parts is not None:
        return output.parts
    return [OutputPart("content", output.text)] if output.text else ()
