"""From a job to pieces of text. The HTTP APIs and the commands share it."""

import secrets
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from layerline.errors import MODEL_REPLACED, LayerlineError
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling, Score
from layerline_coordinator.engine.request_handle import OutputQueue, RequestHandle
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.output_format import OutputPart
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest
from layerline_coordinator.sequence.sequence import Token
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.input_processor import PreparedPrompt, prepare_prompts
from layerline_coordinator.serving.output_processor import OutputProcessor, UniqueItemsSchemas
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.telemetry.metrics import FIRST_TOKEN_SECONDS, PREPARATION_SECONDS
from layerline_coordinator.telemetry.request_trace import RequestTrace
from layerline_coordinator.tokenizer.stop_strings import StopConditions

FinishReason = Literal["", "end_token", "stop_string", "length"]
_SEEDS = 1 << 64


@dataclass(eq=False)
class Choice:
    """One answer, as far as it has been read."""

    index: int
    prompt: PreparedPrompt
    seed: int
    text: OutputProcessor
    length: int = 0
    cached_tokens: int = 0
    prompt_scores: Sequence[Score] = field(default_factory=tuple)
    ending: FinishReason = ""


class TokenOutput(NamedTuple):
    choice: Choice
    token: Token
    text: str  # which may be empty
    parts: Sequence[OutputPart] | None  # what a reader made of the text
    ending: FinishReason


class RequestStream:
    """Until its first piece it may start again on another revision, so read its fields only after that."""

    served: ServedModel

    def __init__(self, coordinator: Coordinator, job: InferenceRequest) -> None:
        self.job = job
        self.created = time.monotonic()
        self.choices: list[Choice] = []
        self.open: dict[RequestHandle, Choice] = {}  # empty once all have ended
        self.trace: RequestTrace | None = None
        self._coordinator = coordinator
        self._inbox = OutputQueue()
        self._begun = False

    @property
    def ready(self) -> bool:
        """Whether more has come already, as when guesses were right or the reader is behind."""
        return bool(self._inbox.items)

    async def start(self) -> None:
        options, served = self.job.options, self._coordinator.require_served()
        with PREPARATION_SECONDS.time(), self.trace.during("prepare") if self.trace else nullcontext():
            prompts = await prepare_prompts(served, self.job)
        if self._coordinator.served is not served:
            await self.start()
            return
        self.served, self.choices, self._inbox = served, [], OutputQueue()
        # The seed is fixed here, so that an answer is the same however often its tokens are computed.
        # A small one, since JavaScript could not send a larger one back.
        seed = secrets.randbits(52) if options.seed is None or options.seed == -1 else options.seed
        # It is random, so that it stays unique when the answers are handed to another coordinator.
        request_id = secrets.randbits(64) or 1
        stops = StopConditions.of(
            options.stop,
            options.stop_token_ids,
            served.model.tokenizer.controls,
            served.model.output_format.frames,
            kept=options.keep_stop,
        )
        sets = UniqueItemsSchemas.of(self.job)
        for prompt in prompts:
            request = _generation(served, prompt, options)
            request.client, request.request_id = self.job.client, request_id
            for number in range(options.choices):
                own = Generation()
                own.CopyFrom(request)
                own.sampling.seed = (seed + number) % _SEEDS
                self.choices.append(choice := self._choice(prompt, own.sampling.seed, stops, sets))
                self.open[self._coordinator.submit(own, self._inbox, self.trace)] = choice

    async def next(self) -> TokenOutput | None:
        """None after a wait. Call it while any choice is `open`."""
        ticket, token = await (self._inbox.next() if self._begun else self._first())
        if token is None or not (choice := self.open.get(ticket)):
            return None
        if not choice.length:
            choice.cached_tokens, choice.prompt_scores = token.cached, token.prompt_scores
        choice.length += 1
        text, parts = choice.text.push(token)
        if token.finish_reason or choice.text.stopped:
            ended = token.finish_reason == "stop"
            choice.ending = "stop_string" if choice.text.stopped else "end_token" if ended else "length"
            del self.open[ticket]
            ticket.close()
        return TokenOutput(choice, token, text, parts, choice.ending)

    def close(self) -> None:
        while self.open:
            self.open.popitem()[0].close()
        self._inbox.items.clear()

    async def _first(self) -> tuple[RequestHandle, Token | None]:
        """All choices come from one revision, so they begin, or start again, together."""
        while True:
            try:
                ticket, token = await self._inbox.next()
                self._inbox.raise_any_error()
                break
            except LayerlineError as error:
                if error.reason != MODEL_REPLACED or self._coordinator.require_served() is self.served:
                    raise
            self.close()
            await self.start()
        if token:
            self._begun = True
            FIRST_TOKEN_SECONDS.observe(time.monotonic() - self.created)
            for each in self.open:
                each.pin()
        return ticket, token

    def _choice(
        self, prompt: PreparedPrompt, seed: int, stops: StopConditions, sets: UniqueItemsSchemas
    ) -> Choice:
        model, options, chat = self.served.model, self.job.options, prompt.prompt
        reader = (
            model.output_format.new_parser(prompt.text, chat.use, options.constraint, prompt.continued)
            if isinstance(chat, Chat)
            else None
        )
        strips = isinstance(chat, Chat) and not options.constraint and not prompt.continued
        text = OutputProcessor(model, reader, stops, sets, strip_leading_space=strips)
        return Choice(len(self.choices), prompt, seed, text)


def _generation(served: ServedModel, prompt: PreparedPrompt, options: GenerationOptions) -> Generation:
    vocabulary, room = served.model.profile.vocabulary, served.context - len(prompt.tokens)
    for name, tokens in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
        if (highest := max(tokens, default=0)) >= vocabulary:
            raise LayerlineError(
                "InvalidRequest", f"{name}: there is no token {highest} among {vocabulary:,}"
            )

    def chosen(name: str, off: float) -> float:
        given: float | None = getattr(options, name)
        return served.model.sampling_defaults.get(name, off) if given is None else given

    repetition_penalty = chosen("repetition_penalty", 1)
    return Generation(
        revision=served.model.revision,
        tokens=prompt.tokens,
        max_tokens=max(0, min(options.max_tokens or room, room)),
        ignore_eos=options.ignore_eos,
        no_reuse=not options.cache_prompt,
        cache_salt=options.cache_salt,
        grammar=prompt.grammar,
        alternatives=options.alternatives,
        score_from=options.score_from,
        sampling=Sampling(
            temperature=chosen("temperature", options.fallback_temperature),
            top_k=max(0, min(int(chosen("top_k", 0)), vocabulary)),
            top_p=chosen("top_p", 1),
            min_p=chosen("min_p", 0),
            typical_p=0 if options.typical_p == 1 else options.typical_p,
            repetition_penalty=0 if repetition_penalty == 1 else repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            logit_bias=options.logit_bias,
            return_logits=options.logits,
        ),
    )
