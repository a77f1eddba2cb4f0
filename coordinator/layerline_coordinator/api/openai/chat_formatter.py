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
from layerline_coordinator.interface.engine_client import OutputStream
from layerline_coordinator.interface.output_format import OutputPart
from layerline_coordinator.interface.outputs import Choice, TokenOutput

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ChatFormatter(OpenAIFormatter):
    """Writes outputs as chat messages or their deltas, with content, reasoning and tool calls apart."""

    def __init__(self, stream: OutputStream, request: ChatRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(stream, request, "chatcmpl", kind)
        self._scored = bool(request.logprobs)
        self._num_calls_sent = Counter[int]()  # It is keyed by the choice's index.

    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        choices = []
        for index, outputs in enumerate(completions):
            message = self._message(
                outputs[0].choice, [part for output in outputs for part in _parts(output)]
            )
            choices.append(
                choice_entry(
                    index, {"message": message}, self._logprobs(outputs), self._finish_reason(outputs[-1])
                )
            )
        return self._reply(choices)

    def events(self, output: TokenOutput) -> str:
        index, events = output.choice.index, ""
        if output.choice.num_output_tokens > 1 and not (
            output.parts is not None or output.finish_reason or self._scored
        ):
            return output.text and self._text_chunk(index, output.text)  # Nearly every token ends here.
        if output.choice.num_output_tokens == 1:
            events = self._chunk(choice_entry(index, {"delta": {"role": "assistant", "content": ""}}))
        logprobs = self._logprobs([output]) if self._scored and not output.is_end_token else None
        for part in _parts(output):
            if part.kind == "content" and not logprobs:
                events += self._text_chunk(index, part.text)
            else:
                events += self._chunk(
                    choice_entry(index, {"delta": self._delta(output.choice, part)}, logprobs)
                )
                logprobs = None
        if logprobs:
            events += self._chunk(choice_entry(index, {"delta": {}}, logprobs))
        if output.finish_reason:
            events += self._chunk(choice_entry(index, {"delta": {}}, None, self._finish_reason(output)))
        return events

    def _text_content(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _message(self, choice: Choice, parts: list[OutputPart]) -> dict[str, Any]:
        texts, calls, call_ids = dict.fromkeys(_FIELDS, ""), [], iter(choice.tool_call_ids)
        for kind, run in groupby(parts, lambda part: part.kind):
            if kind == "call":
                calls += [_call(next(call_ids), part.text) for part in run]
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

    def _delta(self, choice: Choice, part: OutputPart) -> dict[str, Any]:
        if part.kind in _FIELDS:
            return {_FIELDS[part.kind]: part.text}
        self._num_calls_sent[choice.index] += part.kind == "call"
        number = self._num_calls_sent[choice.index] - 1
        if part.kind == "call":
            return {"tool_calls": [{"index": number, **_call(choice.tool_call_ids[number], part.text)}]}
        return {"tool_calls": [{"index": number, "function": {"arguments": part.text}}]}

    def _finish_reason(self, last: TokenOutput) -> str:
        called = last.choice.tool_call_ids and last.finish_reason == "end_token"
        return "tool_calls" if called else finish_reason(last.finish_reason)

    def _logprobs(self, outputs: Iterable[TokenOutput]) -> dict[str, Any] | None:
        """Lists the log probability of every token but the end token, if they were asked for."""
        if not self._scored:
            return None
        content = [
            self._logprob_entry(output.token_id, score.logprob)
            | {"top_logprobs": list(map(self._logprob_entry, score.top_tokens, score.top_logprobs))}
            for output in outputs
            if (score := output.score) is not None and not output.is_end_token
        ]
        return {"content": content, "refusal": None}

    def _logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self.stream.token_names[token].spelling
        return {"token": token_text(spelling), "logprob": logprob, "bytes": list(spelling)}


def _call(call_id: str, name: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}


def _parts(output: TokenOutput) -> Sequence[OutputPart]:
    if output.parts is not None:
        return output.parts
    return [OutputPart("content", output.text)] if output.text else ()
