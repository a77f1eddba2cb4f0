"""The replies of /v1/completions."""

from collections.abc import Sequence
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
from layerline_coordinator.interface.engine_client import OutputStream
from layerline_coordinator.interface.outputs import Choice, TokenOutput


class _ListedToken(NamedTuple):
    """One entry of a reply's `logprobs`, with the character at which its token starts."""

    token: int
    score: Score | None
    offset: int


class CompletionFormatter(OpenAIFormatter):
    """Writes outputs as text completions, with the echoed prompt and log probabilities if asked."""

    def __init__(self, stream: OutputStream, request: CompletionRequest) -> None:
        super().__init__(stream, request, "cmpl", "text_completion")
        self._request = request
        self._plain = not request.needs_prompt_text
        self._offsets: dict[Choice, int] = {}

    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        request, size = self._request, self.stream.request.options.choices
        if request.picks_best:
            groups = (completions[start : start + size] for start in range(0, len(completions), size))
            completions = [outputs for group in groups for outputs in best_first(group)[: request.n or 1]]
        return self._reply([self._entry(index, outputs) for index, outputs in enumerate(completions)])

    def events(self, output: TokenOutput) -> str:
        if self._plain and not output.finish_reason:
            return self._text_chunk(output.choice.index, output.text) if output.text else ""
        return self._chunk(self._entry(output.choice.index, [output]))

    def _entry(self, index: int, outputs: Sequence[TokenOutput]) -> dict[str, Any]:
        """Returns one choice's JSON for some of its outputs. The first call for a choice adds the echo."""
        choice, reason = outputs[0].choice, outputs[-1].finish_reason
        prompt, starts = choice.prompt_text, choice.prompt_offsets
        texts, listed = [], []
        if self._request.echo and choice not in self._offsets:
            texts, listed = (
                [prompt],
                list(map(_ListedToken, choice.prompt_token_ids, [None, *choice.prompt_scores], starts)),
            )
        # The scheduler needs to generate one token, which the client did not ask for.
        if self._request.max_tokens == 0:
            outputs, reason, choice.num_output_tokens = (), "length", 0
        offset = self._offsets.get(choice, len(prompt))
        for output in outputs:
            if not output.is_end_token:
                listed.append(_ListedToken(output.token_id, output.score, offset))
            texts.append(output.text)
            offset += len(output.text)
        self._offsets[choice] = offset
        logprobs = None if self._request.logprobs is None else self._logprobs(listed)
        return choice_entry(
            index, {"text": "".join(texts)}, logprobs, finish_reason(reason) if reason else None
        )

    def _logprobs(self, listed: Sequence[_ListedToken]) -> dict[str, Any]:
        def name(token: int) -> bytes:
            return self.stream.token_names[token].spelling

        def top(token: int, score: Score) -> dict[str, float]:
            pairs = [*zip(score.top_tokens, score.top_logprobs, strict=True), (token, score.logprob)]
            return {token_text(name(each)): logprob for each, logprob in pairs}

        return {
            "tokens": [token_text(name(each.token)) for each in listed],
            "token_logprobs": [each.score and each.score.logprob for each in listed],
            "top_logprobs": [each.score and top(each.token, each.score) for each in listed],
            "text_offset": [each.offset for each in listed],
        }
