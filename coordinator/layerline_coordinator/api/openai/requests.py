"""The bodies of OpenAI's requests."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from layerline_coordinator.api import request_fields
from layerline_coordinator.api.openai.chat_fields import ChatFields
from layerline_coordinator.api.parameter_aliases import UNSUPPORTED
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest, Prompt

_DEFAULT_MAX_TOKENS = 16
_MAX_BIASES = 1024
_PASSED_ON = {
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "ignore_eos", "cache_prompt"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "cache_salt"),
    "stop_token_ids",
}
TokenId = Annotated[int, Field(ge=0, lt=1 << 32)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Tokens = Annotated[list[TokenId], request_fields.FAIL_FAST]


def _form_of(prompt: object) -> str:
    match prompt:
        case [str(), *_]:
            return "TEXTS"
        case [list(), *_]:
            return "LISTS"
    return "TOKENS" if isinstance(prompt, list) else "TEXT"


OnePrompt = Annotated[
    Annotated[str, Tag("TEXT")] | Annotated[Tokens, Tag("TOKENS")],
    Discriminator(lambda prompt: "TOKENS" if isinstance(prompt, list) else "TEXT"),
]
Prompts = Annotated[
    Annotated[str, Tag("TEXT")]
    | Annotated[Tokens, Tag("TOKENS")]
    | Annotated[
        list[str], request_fields.FAIL_FAST, Field(max_length=request_fields.MAX_COMPLETIONS), Tag("TEXTS")
    ]
    | Annotated[
        list[Tokens], request_fields.FAIL_FAST, Field(max_length=request_fields.MAX_COMPLETIONS), Tag("LISTS")
    ],
    Discriminator(_form_of),
]


def _as_biases(biases: object) -> object:
    """Reads `logit_bias` as a map or as pairs, where llama.cpp's clients ban a token with false.

    The entries are counted first, because each wrong one would otherwise make an error of its own.
    """
    if not isinstance(biases, dict | list):
        return biases
    if len(biases) > _MAX_BIASES:
        raise ValueError(f"it has more than {_MAX_BIASES:,} tokens")
    by_token = {}
    for pair in biases.items() if isinstance(biases, dict) else biases:
        match pair:
            case [int() | str() as token, bias]:
                by_token[token] = -100 if bias is False else bias
            case _:
                raise ValueError("it must map token ids to biases")
    return by_token


class StreamOptions(BaseModel):
    """Says whether a stream ends with an event that has the usage."""

    include_usage: bool | None = None


class Request(request_fields.GenerationBody):
    """The sampling and streaming parameters that chat and text completions share."""

    unsupported = UNSUPPORTED

    model: str | None = Field(None, description="Any name is accepted.")
    n: request_fields.NumCompletions | None = None
    temperature: request_fields.Temperature | None = None
    top_k: request_fields.TopK | None = None
    top_p: request_fields.Probability | None = None
    min_p: request_fields.Probability | None = None
    typical_p: request_fields.TypicalP | None = None
    repetition_penalty: request_fields.RepetitionPenalty | None = None
    frequency_penalty: request_fields.Penalty | None = None
    presence_penalty: request_fields.Penalty | None = None
    logit_bias: Annotated[dict[TokenId, Bias], BeforeValidator(_as_biases)] | None = None
    seed: int | None = Field(None, description="-1 is a random one.")
    stop: request_fields.Stops | None = None
    stop_token_ids: Annotated[Tokens, Field(max_length=_MAX_BIASES)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    cache_salt: request_fields.CacheSalt | None = None
    response_format: request_fields.ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def _options(self, **own: Any) -> GenerationOptions:
        constraint = self.response_format.constraint() if self.response_format else None
        passed_on = self.model_dump(include=_PASSED_ON, exclude_none=True)
        return GenerationOptions(
            constraint=constraint, keep_stop=bool(self.include_stop_str_in_output), **passed_on, **own
        )


class CompletionRequest(Request):
    """The body of `/v1/completions`."""

    unsupported = Request.unsupported | {
        "tools": ([],),
        "top_logprobs": (0,),
        "add_special_tokens": (True,),
        "continue_final_message": (False,),
        "add_generation_prompt": (True,),
        "enable_thinking": (),
        "reasoning": (),
    }

    prompt: Prompts
    max_tokens: request_fields.TokenLimit | None = None
    best_of: request_fields.NumCompletions | None = None
    echo: bool | None = None
    logprobs: request_fields.Alternatives | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: object) -> object:
        """Keeps false from passing for 0, which asks for the chosen token's log probability."""
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        if self.best_of and self.best_of < (self.n or 1):
            raise ValueError("best_of must be at least n")
        if self.stream and self.picks_best:
            raise ValueError("the best of best_of answers cannot be streamed")
        return self

    @property
    def picks_best(self) -> bool:
        """Whether more completions are generated than returned."""
        return (self.best_of or 1) > (self.n or 1)

    @property
    def needs_prompt_text(self) -> bool:
        """Whether the reply repeats the prompt, or gives offsets that count from the prompt's start."""
        return bool(self.echo) or self.logprobs is not None

    def inference_request(self) -> InferenceRequest:
        given: Any = self.prompt
        prompts: list[Prompt] = given if _form_of(given) in ("TEXTS", "LISTS") else [given]
        limit = _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        options = self._options(
            max_tokens=None if limit < 0 else max(1, limit),
            choices=self.best_of or self.n or 1,
            alternatives=0 if self.logprobs is None and self.picks_best else self.logprobs,
            score_from=int(bool(self.echo) and self.logprobs is not None),
            return_prompt_text=self.needs_prompt_text,
        )
        return InferenceRequest(prompts, options)


class ChatRequest(ChatFields, Request):
    """The body of `/v1/chat/completions`."""

    unsupported = Request.unsupported | {"echo": (False,), "best_of": (1,)}

    max_tokens: request_fields.TokenLimit | None = None
    max_completion_tokens: request_fields.TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: request_fields.Alternatives | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 0 in (self.max_tokens, self.max_completion_tokens):
            raise ValueError("max_tokens must be at least 1, or -1 for the rest of the context")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def inference_request(self) -> InferenceRequest:
        limits = (self.max_completion_tokens, self.max_tokens)
        options = self._options(
            max_tokens=next((limit for limit in limits if limit and limit > 0), None),
            choices=self.n or 1,
            alternatives=(self.top_logprobs or 0) if self.logprobs else None,
        )
        return InferenceRequest([self.chat], options)
