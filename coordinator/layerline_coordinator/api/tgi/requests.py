"""The bodies of TGI's requests."""

from typing import Self

from pydantic import Field, model_validator

from layerline_coordinator.api import request_fields
from layerline_coordinator.api.parameter_aliases import GENERATION_NAMES, UNSUPPORTED
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest

_DEFAULT_MAX_NEW_TOKENS = 1024
_PASSED_ON = {
    *("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty"),
    *("seed", "stop", "truncate", "min_p", "presence_penalty", "cache_prompt"),
}


class Parameters(request_fields.GenerationBody):
    """The `parameters` of a request to generate."""

    unsupported = UNSUPPORTED | {
        "logit_bias": ({}, []),
        "stop_token_ids": ([],),
        "ignore_eos": (False,),
        "n": (1,),
    }

    max_new_tokens: request_fields.TokenLimit | None = None
    do_sample: bool | None = None
    temperature: request_fields.Temperature | None = None
    top_k: request_fields.TopK | None = None
    top_p: request_fields.Probability | None = None
    min_p: request_fields.Probability | None = None
    typical_p: request_fields.TypicalP | None = None
    repetition_penalty: request_fields.RepetitionPenalty | None = None
    frequency_penalty: request_fields.Penalty | None = None
    presence_penalty: request_fields.Penalty | None = None
    seed: int | None = Field(None, ge=-1, lt=1 << 64)
    stop: request_fields.Stops | None = None
    truncate: int | None = Field(None, ge=1, le=1 << 24)
    best_of: request_fields.NumCompletions | None = None
    grammar: request_fields.ResponseFormat | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: request_fields.Alternatives | None = None
    cache_prompt: bool | None = None
    cache_salt: request_fields.CacheSalt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_new_tokens == 0:
            raise ValueError("max_new_tokens must be at least 1, or -1 for the rest of the context")
        if (self.best_of or 1) > 1 and not self.samples:
            raise ValueError("best_of above 1 needs sampling")
        return self

    @property
    def samples(self) -> bool:
        """Whether tokens are sampled. As in TGI, any sampling parameter turns that on."""
        cuts = (
            (self.top_k or 0) > 0
            or self.min_p
            or any(value not in (None, 1) for value in (self.temperature, self.top_p, self.typical_p))
        )
        return bool(self.do_sample or cuts) and self.temperature != 0


class GenerateRequest(request_fields.Body):
    """The body of `/generate` and `/generate_stream`."""

    inputs: str
    parameters: Parameters | None = None
    cache_salt: request_fields.CacheSalt | None = None

    @model_validator(mode="after")
    def _refuse_misplaced(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and (name in Parameters.model_fields or name in GENERATION_NAMES):
                raise ValueError(f"{name} belongs in parameters")
        return self

    def inference_request(self, *, stream: bool) -> InferenceRequest:
        given = self.parameters or Parameters()
        scored = stream or given.details or given.decoder_input_details or (given.best_of or 1) > 1
        passed_on = given.model_dump(include=_PASSED_ON, exclude_none=True)
        if not given.samples:
            passed_on["temperature"] = 0
        limit = given.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS
        options = GenerationOptions(
            **passed_on,
            max_tokens=limit if limit > 0 else None,
            must_fit=given.max_new_tokens is not None,
            keep_stop=True,
            cache_salt=given.cache_salt or self.cache_salt or "",
            choices=given.best_of or 1,
            constraint=given.grammar.constraint() if given.grammar else None,
            alternatives=(given.top_n_tokens or 0) if scored else None,
            score_from=int(bool(given.decoder_input_details)),
        )
        return InferenceRequest([self.inputs], options)


class RootRequest(GenerateRequest):
    """The body of `POST /`, which says itself whether to stream."""

    stream: bool | None = None


class TokenizeRequest(request_fields.Body):
    """The body of `/tokenize`."""

    inputs: str
