"""What OpenAI's two kinds of reply have in common."""

import json
import time
import uuid
from typing import Any

from layerline_coordinator.api.generation_response import Formatter, sse_event
from layerline_coordinator.api.openai.requests import Request
from layerline_coordinator.interface.engine_client import OutputStream
from layerline_coordinator.interface.outputs import FinishReason

# Nearly every token passes through this, and `json.dumps` would check its options each time.
_encode_text = json.JSONEncoder().encode


class OpenAIFormatter(Formatter):
    """Writes the envelope, the usage and the plain text chunks of chat and text completions."""

    def __init__(self, stream: OutputStream, request: Request, prefix: str, kind: str) -> None:
        super().__init__(stream)
        self._sends_usage_event = bool(
            request.stream and request.stream_options and request.stream_options.include_usage
        )
        self._head: dict[str, Any] = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
        }
        self._chunk_frames: dict[int, tuple[str, str]] = {}

    def begin(self) -> None:
        model = self.stream.model
        self._head |= {"model": model.name, "system_fingerprint": model.revision}
        if self._sends_usage_event:
            self._head["usage"] = None

    def last_events(self) -> str:
        return (sse_event(self._reply([])) if self._sends_usage_event else "") + "data: [DONE]\n\n"

    def _reply(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"choices": choices, "usage": self._usage()}

    def _chunk(self, choice: dict[str, Any]) -> str:
        return sse_event(self._head | {"choices": [choice]})

    def _text_chunk(self, index: int, text: str) -> str:
        """Returns the event for a piece of text. The rest of the event is encoded once for each choice."""
        if not (frame := self._chunk_frames.get(index)):
            before, _, after = self._chunk(choice_entry(index, self._text_content(""))).rpartition('""')
            frame = self._chunk_frames[index] = before, after
        return frame[0] + _encode_text(text) + frame[1]

    def _text_content(self, text: str) -> dict[str, Any]:
        """Returns the fields in which a streamed choice carries plain text."""
        return {"text": text}

    def _usage(self) -> dict[str, Any]:
        """Counts the tokens. A prompt counts once, however many completions it has."""
        choices = self.stream.choices
        one_per_prompt = choices[:: self.stream.request.options.choices]
        num_prompt_tokens = sum(len(choice.prompt_token_ids) for choice in one_per_prompt)
        num_output_tokens = sum(choice.num_output_tokens for choice in choices)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.num_cached_tokens for choice in one_per_prompt)
            },
        }


def choice_entry(
    index: int, content: dict[str, Any], logprobs: object = None, reason: str | None = None
) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


def finish_reason(reason: FinishReason) -> str:
    return "length" if reason == "length" else "stop"


def token_text(spelling: bytes) -> str:
    """Returns a token's text, or its escaped bytes if they are not whole characters."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
