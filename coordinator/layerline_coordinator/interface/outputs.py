"""What an `EngineClient` returns, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from layerline.protocol.proto.layerline_pb2 import Score
from layerline_coordinator.interface.output_format import OutputPart

FinishReason = Literal["", "end_token", "stop_string", "length"]  # It is empty until the completion ends.


@dataclass(frozen=True)
class ModelInfo:
    """What clients may know of one revision of a model."""

    name: str
    revision: str
    max_total_tokens: int
    max_input_tokens: int
    sampling_defaults: Mapping[str, float]


@dataclass(eq=False)
class Choice:
    """One completion of a request, as far as its outputs have been read."""

    index: int
    seed: int
    prompt_token_ids: list[int]
    prompt_text: str = ""  # Only `GenerationOptions.return_prompt_text` fills it.
    prompt_offsets: Sequence[int] = ()  # Where each token starts in that text, if the prompt is scored.
    prompt_scores: Sequence[Score] = ()  # They begin at the token `GenerationOptions.score_from`.
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    tool_call_ids: list[str] = field(default_factory=list)  # Each has the form that the template accepts.
    finish_reason: FinishReason = ""


class TokenOutput(NamedTuple):
    """One generated token, and the text that it makes safe to send.

    The text may be empty, as in the middle of a character or of a possible stop string.
    """

    choice: Choice
    token_id: int
    text: str
    parts: Sequence[OutputPart] | None  # The text as reasoning, content and tool calls, if it is parsed.
    finish_reason: FinishReason
    is_end_token: bool
    score: Score | None  # Only `GenerationOptions.alternatives` asks for it.
    logits: bytes  # Only `GenerationOptions.logits` asks for them. They are float32.


class TokenName(NamedTuple):
    """How a list of log probabilities shows a token. Its bytes need not be whole characters."""

    spelling: bytes
    is_control: bool


class TokenizedText(NamedTuple):
    """A text, its tokens, and the range of characters that each token stands for."""

    text: str
    token_ids: Sequence[int]
    starts: Sequence[int]
    stops: Sequence[int]
