"""The replies of /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from layerline_coordinator.api.openai.base_formatter import Envelope, entry, finish_reason, shown
from layerline_coordinator.api.openai.requests import ChatRequest
from layerline_coordinator.dialects import Part
from layerline_coordinator.serving.request_stream import Completion, Piece

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ChatFormat(Envelope):
    def __init__(self, completion: Completion, request: ChatRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(completion, request, "chatcmpl", kind)
        self._scored = bool(request.logprobs)
        self._calls: Counter[int] = Counter()  # by choice

    def whole(self, answers: Sequence[Sequence[Piece]]) -> object:
        choices = []
        for index, pieces in enumerate(answers):
            message = self._message([part for piece in pieces for part in _parts(piece)])
            self._calls[index] = len(message.get("tool_calls", ()))
            choices.append(
                entry(index, {"message": message}, self._logprobs(pieces), self._reason(pieces[-1]))
            )
        return self._reply(choices)

    def events(self, piece: Piece) -> str:
        index, events = piece.choice.index, ""
        if piece.choice.length > 1 and not (piece.parts is not None or piece.ending or self._scored):
            return piece.text and self._text_chunk(index, piece.text)  # nearly every token
        if piece.choice.length == 1:
            events = self._chunk(entry(index, {"delta": {"role": "assistant", "content": ""}}))
        logprobs = self._logprobs([piece]) if self._scored and piece.token.finish_reason != "stop" else None
        for part in _parts(piece):
            if part.kind == "content" and not logprobs:
                events += self._text_chunk(index, part.text)
            else:
                events += self._chunk(entry(index, {"delta": self._delta(index, part)}, logprobs))
                logprobs = None
        if logprobs:
            events += self._chunk(entry(index, {"delta": {}}, logprobs))
        if piece.ending:
            events += self._chunk(entry(index, {"delta": {}}, None, self._reason(piece)))
        return events

    def _only(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _message(self, parts: list[Part]) -> dict[str, Any]:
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

    def _delta(self, index: int, part: Part) -> dict[str, Any]:
        if part.kind in _FIELDS:
            return {_FIELDS[part.kind]: part.text}
        self._calls[index] += part.kind == "call"
        call = self._call(part.text) if part.kind == "call" else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _call(self, name: str) -> dict[str, Any]:
        call_id = self.completion.served.model.dialect.call_id()
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _reason(self, last: Piece) -> str:
        called = self._calls[last.choice.index] and last.ending == "end_token"
        return "tool_calls" if called else finish_reason(last.ending)

    def _logprobs(self, pieces: Iterable[Piece]) -> dict[str, Any] | None:
        """Of every token but the one that ends the turn."""
        if not self._scored:
            return None
        content = [
            self._described(token.id, score.logprob)
            | {"top_logprobs": list(map(self._described, score.top_tokens, score.top_logprobs))}
            for token in (piece.token for piece in pieces)
            if (score := token.score) is not None and token.finish_reason != "stop"
        ]
        return {"content": content, "refusal": None}

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self.completion.served.model.tokenizer.token_name(token)
        return {"token": shown(spelling), "logprob": logprob, "bytes": list(spelling)}


def _parts(piece: Piece) -> Sequence[Part]:
    if piece.parts is not None:
        return piece.parts
    return [Part("content", piece.text)] if piece.text else ()
