"""What a client asks for, whichever API or command it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import OutputConstraint

MAX_ALTERNATIVES = 20

Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class GenerationOptions:
    """Says how to answer. A sampling parameter that is None comes from the model's file, or else is off."""

    max_tokens: int | None = None
    temperature: float | None = None
    fallback_temperature: float = 1.0  # where the file has none either
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float = 1.0
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None and -1 ask for a random one
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    keep_stop: bool = False  # a stop string is part of the text
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""  # only requests with the same one share cached pages
    choices: int = 1  # for each prompt
    constraint: OutputConstraint | None = None
    alternatives: int | None = None  # unless None, each token has a score with so many
    score_from: int = 0  # unless 0, so have the prompt's from this index on
    return_prompt_text: bool = False  # Each choice carries its prompt as text, even if it came as tokens.
    logits: bool = False
    truncate: int | None = None  # only so many last tokens of a prompt count
    must_fit: bool = False  # max_tokens is refused, and not lowered, if it passes the context


@dataclass(frozen=True)
class InferenceRequest:
    prompts: Sequence[Prompt]
    options: GenerationOptions
    client: str = ""  # an opaque id of the caller's API key; empty where there are no keys

    @property
    def num_completions(self) -> int:
        return len(self.prompts) * self.options.choices
