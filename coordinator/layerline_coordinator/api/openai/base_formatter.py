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
    def __init__(self, stream: OutputStream, request: Request, prefix: str, kind: str) -> None:
        super().__init__(stream)
        self._usage_event = bool(
            request.stream and request.stream_options and request.stream_options.include_usage
        )
        self._head: dict[str, Any] = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
        }
        self._frames: dict[int, tuple[str, str]] = {}

    def begin(self) -> None:
        model = self.stream.model
        self._head |= {"model": model.name, "system_fingerprint": model.revision}
        if self._usage_event:
            self._head["usage"] = None

    def ending(self) -> str:
        return (sse_event(self._reply([])) if self._usage_event else "") + "data: [DONE]\n\n"

    def _reply(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"choices": choices, "usage": self._usage()}

    def _chunk(self, choice: dict[str, Any]) -> str:
        return sse_event(self._head | {"choices": [choice]})

    def _text_chunk(self, index: int, text: str) -> str:
        """All of a token's event but its text is encoded only once."""
        if not (frame := self._frames.get(index)):
            before, _, after = self._chunk(choice_entry(index, self._only(""))).rpartition('""')
            frame = self._frames[index] = before, after
        return frame[0] + _encode_text(text) + frame[1]

    def _only(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        choices = self.stream.choices
        firsts = choices[:: self.stream.request.options.choices]
        prompt, answer = (
            sum(len(c.prompt_token_ids) for c in firsts),
            sum(c.num_output_tokens for c in choices),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(c.num_cached_tokens for c in firsts)},
        }


def choice_entry(
    index: int, content: dict[str, Any], logprobs: object = None, reason: str | None = None
) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


def finish_reason(ending: FinishReason) -> str:
    return "length" if ending == "length" else "stop"


def token_text(spelling: bytes) -> str:
    """A token that is no whole characters is shown as its bytes."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
