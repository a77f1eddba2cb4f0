"""What a client asks for, whichever API or command it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import OutputConstraint

MAX_ALTERNATIVES = 20

Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class GenerationOptions:
    """Says how to generate. A sampling parameter that is None comes from the model's file, or is off."""

    max_tokens: int | None = None
    temperature: float | None = None
    fallback_temperature: float = 1.0  # It applies where the file has no temperature either.
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float = 1.0
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None and -1 ask for a random one.
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    keep_stop: bool = False  # A stop string stays part of the text.
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""  # Only requests with the same salt share cached pages.
    choices: int = 1  # Each prompt gets this many completions.
    constraint: OutputConstraint | None = None
    alternatives: int | None = None  # Unless it is None, each token has a score with this many alternatives.
    score_from: int = 0  # Unless it is 0, the prompt's tokens are scored too, from this index on.
    return_prompt_text: bool = False  # Each choice carries its prompt as text, even if it came as tokens.
    logits: bool = False
    truncate: int | None = None  # Only this many last tokens of a prompt are kept.
    must_fit: bool = False  # A `max_tokens` that passes the context is refused, and not lowered.


@dataclass(frozen=True)
class InferenceRequest:
    """One or more prompts to complete with the same options."""

    prompts: Sequence[Prompt]
    options: GenerationOptions
    client: str = ""  # This is an opaque id of the caller's API key, or empty where there are no keys.

    @property
    def num_completions(self) -> int:
        return len(self.prompts) * self.options.choices
