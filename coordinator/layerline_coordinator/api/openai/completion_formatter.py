"""The replies of /v1/completions."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from layerline.protocol.proto.layerline_pb2 import Score
from layerline_coordinator.api.generation_response import best_first
from layerline_coordinator.api.openai.base_formatter import (
    OpenAIFormatter,
    choice_entry,
    finish_reason,
    token_text,
)
from layerline_coordinator.api.openai.requests import CompletionRequest
from layerline_coordinator.serving.input_processor import PreparedPrompt, run_tokenizer
from layerline_coordinator.serving.request_stream import Choice, RequestStream, TokenOutput


class _Listed(NamedTuple):
    token: int
    score: Score | None
    offset: int


class CompletionFormatter(OpenAIFormatter):
    def __init__(self, completion: RequestStream, request: CompletionRequest) -> None:
        super().__init__(completion, request, "cmpl", "text_completion")
        self._request = request
        self._plain = not request.echo and request.logprobs is None
        self._prompts: dict[int, tuple[str, Sequence[int]]] = {}  # by id: the text, and where tokens start
        self._offsets: dict[Choice, int] = {}

    async def begin(self) -> None:
        await super().begin()
        for choice in () if self._plain else self.completion.choices:
            if id(choice.prompt) not in self._prompts:
                self._prompts[id(choice.prompt)] = await self._spelt(choice.prompt)

    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        request, size = self._request, self.completion.job.options.choices
        if request.selects:
            groups = (completions[start : start + size] for start in range(0, len(completions), size))
            completions = [outputs for group in groups for outputs in best_first(group)[: request.n or 1]]
        return self._reply([self._entry(index, outputs) for index, outputs in enumerate(completions)])

    def events(self, output: TokenOutput) -> str:
        if self._plain and not output.ending:
            return self._text_chunk(output.choice.index, output.text) if output.text else ""
        return self._chunk(self._entry(output.choice.index, [output]))

    def _entry(self, index: int, outputs: Sequence[TokenOutput]) -> dict[str, Any]:
        choice, ending = outputs[0].choice, outputs[-1].ending
        prompt, starts = self._prompts.get(id(choice.prompt), ("", ()))
        texts, listed = [], []
        if self._request.echo and choice not in self._offsets:
            texts, listed = (
                [prompt],
                list(map(_Listed, choice.prompt.tokens, [None, *choice.prompt_scores], starts)),
            )
        if self._request.max_tokens == 0:  # the one token that the scheduler needs was not asked for
            outputs, ending, choice.length = (), "length", 0
        offset = self._offsets.get(choice, len(prompt))
        for output in outputs:
            if output.token.finish_reason != "stop":
                listed.append(_Listed(output.token.id, output.token.score, offset))
            texts.append(output.text)
            offset += len(output.text)
        self._offsets[choice] = offset
        logprobs = None if self._request.logprobs is None else self._logprobs(listed)
        return choice_entry(
            index, {"text": "".join(texts)}, logprobs, finish_reason(ending) if ending else None
        )

    def _logprobs(self, listed: Sequence[_Listed]) -> dict[str, Any]:
        def top(token: int, score: Score) -> dict[str, float]:
            pairs = [*zip(score.top_tokens, score.top_logprobs, strict=True), (token, score.logprob)]
            return {token_text(name(each)): logprob for each, logprob in pairs}

        name = self.completion.served.model.tokenizer.token_name
        return {
            "tokens": [token_text(name(each.token)) for each in listed],
            "token_logprobs": [each.score and each.score.logprob for each in listed],
            "top_logprobs": [each.score and top(each.token, each.score) for each in listed],
            "text_offset": [each.offset for each in listed],
        }

    async def _spelt(self, prompt: PreparedPrompt) -> tuple[str, Sequence[int]]:
        served = self.completion.served
        if not isinstance(prompt.prompt, str):
            return _joined(map(served.model.tokenizer.token_name, prompt.tokens))
        if not self.completion.job.options.score_from:
            return prompt.text, ()
        return prompt.text, (await run_tokenizer(served, served.model.tokenizer.locate, prompt.text)).starts


def _joined(spellings: Iterable[bytes]) -> tuple[str, Sequence[int]]:
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    texts = list(map(decode, spellings))
    return "".join(texts) + decode(b"", True), list(accumulate(map(len, texts), initial=0))
