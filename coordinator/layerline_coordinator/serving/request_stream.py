"""Takes one request from its prompts, through the engine, to outputs that carry their text."""

import asyncio
import codecs
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain

from layerline.errors import MODEL_REPLACED, LayerlineError
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline_coordinator.engine.request_handle import OutputQueue, RequestHandle
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.interface.outputs import Choice, ModelInfo, TokenName, TokenOutput
from layerline_coordinator.interface.request import GenerationOptions, InferenceRequest
from layerline_coordinator.sequence.sequence import Token
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.input_processor import PreparedPrompt, prepare_prompts, run_tokenizer
from layerline_coordinator.serving.output_processor import OutputProcessor, UniqueItemsSchemas
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.telemetry.metrics import FIRST_TOKEN_SECONDS, PREPARATION_SECONDS
from layerline_coordinator.telemetry.request_trace import CURRENT_TRACE
from layerline_coordinator.tokenizer.stop_strings import StopConditions

_NUM_SEEDS = 1 << 64
_BAN = -1e30  # It is a bias that leaves a token no chance. The sampler refuses infinities.


class RequestStream:
    """The in-process `OutputStream`, which submits one sequence for each choice and reads them all.

    If an upgrade turns the request back before its first token, it starts again on the new revision.
    """

    model: ModelInfo
    _served: ServedModel

    def __init__(self, coordinator: Coordinator, request: InferenceRequest) -> None:
        self.request = request
        self.choices: list[Choice] = []
        self.token_names: dict[int, TokenName] = {}
        self.num_unfinished = 0
        self._coordinator = coordinator
        self._created_at = time.monotonic()
        self._trace = CURRENT_TRACE.get()
        self._prompts: list[PreparedPrompt] = []
        self._unfinished: dict[RequestHandle, tuple[Choice, OutputProcessor]] = {}
        self._queue = OutputQueue()
        self._has_first_token = False

    @property
    def has_output(self) -> bool:
        return bool(self._queue.items)

    async def start(self) -> None:
        options, served = self.request.options, self._coordinator.require_served()
        with PREPARATION_SECONDS.time(), self._trace.during("prepare") if self._trace else nullcontext():
            self._prompts = await prepare_prompts(served, self.request)
        if self._coordinator.served is not served:
            await self.start()
            return
        self._served, self.model, self.choices, self._queue = served, served.info(), [], OutputQueue()
        # The seed is fixed here, so that a completion is the same however often its tokens are computed.
        # It has 52 bits, because JavaScript could not send a larger one back.
        seed = secrets.randbits(52) if options.seed is None or options.seed == -1 else options.seed
        # The id is random, so that it stays unique when the sequences are handed to another coordinator.
        request_id = secrets.randbits(64) or 1
        stops = StopConditions.of(
            options.stop,
            options.stop_token_ids,
            served.model.tokenizer.controls,
            served.model.output_format.frames,
            kept=options.keep_stop,
        )
        schemas = UniqueItemsSchemas.of(self.request)
        for prompt in self._prompts:
            shared = _generation(served, prompt, options)
            shared.client, shared.request_id = self.request.client, request_id
            for number in range(options.choices):
                generation = Generation()
                generation.CopyFrom(shared)
                generation.sampling.seed = (seed + number) % _NUM_SEEDS
                processor = self._new_processor(prompt, stops, schemas)
                choice = Choice(len(self.choices), generation.sampling.seed, prompt.tokens)
                self.choices.append(choice)
                handle = self._coordinator.submit(generation, self._queue, self._trace)
                self._unfinished[handle] = choice, processor
                self.num_unfinished += 1

    async def next(self) -> TokenOutput | None:
        handle, token = await (self._queue.next() if self._has_first_token else self._wait_for_first())
        if token is None or not (unfinished := self._unfinished.get(handle)):
            return None
        choice, processor = unfinished
        token_id, engine_reason, score = token.id, token.finish_reason, token.score
        if not choice.num_output_tokens:
            choice.num_cached_tokens, choice.prompt_scores = token.cached, token.prompt_scores
            if self.request.options.score_from:
                # A prompt may have so many scores that naming their tokens would hold up other streams.
                await asyncio.to_thread(self._name_prompt_tokens, choice)
        choice.num_output_tokens += 1
        text, parts = processor.push(token)
        is_end_token = engine_reason == "stop"
        if engine_reason or processor.stopped:
            choice.finish_reason = (
                "stop_string" if processor.stopped else "end_token" if is_end_token else "length"
            )
            del self._unfinished[handle]
            self.num_unfinished -= 1
            handle.close()
        if score is not None:
            self._name_tokens((token_id, *score.top_tokens))
        if parts:
            for part in parts:
                if part.kind == "call":
                    choice.tool_call_ids.append(self._served.model.output_format.call_id())
        return TokenOutput(
            choice, token_id, text, parts, choice.finish_reason, is_end_token, score, token.logits
        )

    def close(self) -> None:
        self.num_unfinished = 0
        while self._unfinished:
            self._unfinished.popitem()[0].close()
        self._queue.items.clear()

    async def _wait_for_first(self) -> tuple[RequestHandle, Token | None]:
        """Reads the queue before any token has come, and restarts the request if its model was replaced.

        All choices must come from one revision, so the first token of any pins them all.
        """
        while True:
            try:
                handle, token = await self._queue.next()
                self._queue.raise_any_error()
                break
            except LayerlineError as error:
                if error.reason != MODEL_REPLACED or self._coordinator.require_served() is self._served:
                    raise
            self.close()
            await self.start()
        if token:
            self._has_first_token = True
            FIRST_TOKEN_SECONDS.observe(time.monotonic() - self._created_at)
            for each in self._unfinished:
                each.pin()
            if self.request.options.return_prompt_text:
                await self._add_prompt_texts()
        return handle, token

    def _new_processor(
        self, prompt: PreparedPrompt, stops: StopConditions, schemas: UniqueItemsSchemas
    ) -> OutputProcessor:
        model, options, chat = self._served.model, self.request.options, prompt.prompt
        parser = (
            model.output_format.new_parser(prompt.text, chat.use, options.constraint, prompt.continued)
            if isinstance(chat, Chat)
            else None
        )
        strips = isinstance(chat, Chat) and not options.constraint and not prompt.continued
        return OutputProcessor(model, parser, stops, schemas, strip_leading_space=strips)

    async def _add_prompt_texts(self) -> None:
        options, tokenizer = self.request.options, self._served.model.tokenizer
        offsets: Sequence[int]
        for index, prompt in enumerate(self._prompts):
            text, offsets = prompt.text, ()
            if isinstance(prompt.prompt, list):
                text, offsets = _joined(map(tokenizer.token_name, prompt.tokens))
            elif options.score_from:
                offsets = (await run_tokenizer(self._served, tokenizer.locate, text)).starts
            for choice in self.choices[index * options.choices : (index + 1) * options.choices]:
                choice.prompt_text, choice.prompt_offsets = text, offsets

    def _name_prompt_tokens(self, choice: Choice) -> None:
        self._name_tokens(choice.prompt_token_ids)
        self._name_tokens(chain.from_iterable(score.top_tokens for score in choice.prompt_scores))

    def _name_tokens(self, token_ids: Iterable[int]) -> None:
        names, tokenizer = self.token_names, self._served.model.tokenizer
        for token_id in token_ids:
            if token_id not in names:
                is_control = token_id in tokenizer.control_names
                names[token_id] = TokenName(tokenizer.token_name(token_id), is_control)


def _joined(spellings: Iterable[bytes]) -> tuple[str, Sequence[int]]:
    """Returns the text that the tokens spell, and the character at which each starts."""
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    texts = list(map(decode, spellings))
    return "".join(texts) + decode(b"", True), list(accumulate(map(len, texts), initial=0))


def _generation(served: ServedModel, prompt: PreparedPrompt, options: GenerationOptions) -> Generation:
    """Builds the engine's request for a prompt, with the model's defaults for unset sampling parameters."""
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
            logit_bias={**options.logit_bias, **dict.fromkeys(served.model.tokenizer.suppressed_ids, _BAN)},
            return_logits=options.logits,
        ),
    )
