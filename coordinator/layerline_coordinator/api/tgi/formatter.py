"""The replies of TGI's routes that generate."""

from collections.abc import Sequence
from typing import Any

from layerline.protocol.proto.layerline_pb2 import Score
from layerline_coordinator.api.generation_response import Formatter, best_first, sse_event
from layerline_coordinator.api.tgi.requests import GenerateRequest, Parameters
from layerline_coordinator.interface.engine_client import OutputStream
from layerline_coordinator.interface.outputs import Choice, TokenOutput

_REASONS = {"end_token": "eos_token", "stop_string": "stop_sequence", "length": "length"}


class TgiFormatter(Formatter):
    """Writes outputs as TGI's generated text, details and token events."""

    def __init__(self, stream: OutputStream, request: GenerateRequest, *, in_array: bool = False) -> None:
        super().__init__(stream)
        self._given = request.parameters or Parameters()
        self._prefix = request.inputs if self._given.return_full_text else ""
        self._in_array = in_array
        self._streamed: list[str] = []

    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        best, *others = best_first(completions) if len(completions) > 1 else completions
        reply = self._text(best)
        if self._given.details or self._given.decoder_input_details:
            reply["details"] = self._details(best)
            if others:
                reply["details"]["best_of_sequences"] = [self._text(o) | self._details(o) for o in others]
        return [reply] if self._in_array else reply

    def events(self, output: TokenOutput) -> str:
        choice = output.choice
        self._streamed.append(output.text)
        data = {
            "index": choice.num_output_tokens,
            "token": self._token(output),
            "generated_text": None,
            "details": None,
        }
        if self._given.top_n_tokens:
            data["top_tokens"] = self._top(output.score)
        if output.finish_reason:
            data["generated_text"] = self._prefix + "".join(self._streamed)
            if self._given.details:
                data["details"] = self._summary(choice) | {"input_length": len(choice.prompt_token_ids)}
        return sse_event(data)

    def _text(self, outputs: Sequence[TokenOutput]) -> dict[str, Any]:
        return {"generated_text": self._prefix + "".join(output.text for output in outputs)}

    def _summary(self, choice: Choice) -> dict[str, Any]:
        seed = choice.seed if self._given.samples else None
        return {
            "finish_reason": _REASONS[choice.finish_reason],
            "generated_tokens": choice.num_output_tokens,
            "seed": seed,
        }

    def _details(self, outputs: Sequence[TokenOutput]) -> dict[str, Any]:
        choice = outputs[0].choice
        logprobs = [None, *(score.logprob for score in choice.prompt_scores)]
        prompt = (
            zip(choice.prompt_token_ids, logprobs, strict=True) if self._given.decoder_input_details else ()
        )
        details = self._summary(choice) | {
            "prefill": [{"id": token, "text": self._name(token), "logprob": own} for token, own in prompt],
            "tokens": list(map(self._token, outputs)),
        }
        if self._given.top_n_tokens:
            details["top_tokens"] = [self._top(output.score) for output in outputs]
        return details

    def _token(self, output: TokenOutput) -> dict[str, Any]:
        """Lists one token. The texts of the tokens that are not special add up to the generated text."""
        assert output.score
        return self._listed(output.token_id, output.score.logprob, output.text)

    def _top(self, score: Score | None) -> list[dict[str, Any]]:
        assert score
        return list(map(self._listed, score.top_tokens, score.top_logprobs))

    def _listed(self, token: int, logprob: float, text: str | None = None) -> dict[str, Any]:
        special = self.stream.token_names[token].is_control
        if special or text is None:
            text = self._name(token)
        return {"id": token, "text": text, "logprob": logprob, "special": special}

    def _name(self, token: int) -> str:
        return self.stream.token_names[token].spelling.decode(errors="replace")
