"""The short generation that a model must get through before it is given requests."""

import asyncio
from contextlib import closing

import numpy as np

from layerline.errors import LayerlineError
from layerline.protocol.directive import Check
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline_coordinator.interface.chat import Chat
from layerline_coordinator.serving.chat_prompt import write_prompt
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.tokenizer.detokenizer import IncrementalDetokenizer
from layerline_coordinator.tokenizer.token_table import PromptText

# The check is short, because in a swap requests wait for it.
_TOKENS = 2
_TOKENS_FOR_AN_EXPECTATION = 64


async def run_check(served: ServedModel, check: Check) -> None:
    """Raises `CheckFailed` unless the model generates, has logits that differ, and says what is expected."""
    try:
        await _generate(served, check)
    except LayerlineError as error:
        raise LayerlineError("CheckFailed", f"{served.model.name} failed its check: {error}") from None


def check_request(tokens: list[int], max_tokens: int) -> Generation:
    """Returns the check's request. It is a client of its own, so that a long queue cannot fail a rollout."""
    sampling = Sampling(temperature=0, return_logits=True)
    return Generation(tokens=tokens, max_tokens=max_tokens, sampling=sampling, no_reuse=True, client="check")


async def _generate(served: ServedModel, check: Check) -> None:
    model, prompt = served.model, PromptText(check.prompt)
    if model.template.available:
        chat = Chat([{"role": "user", "content": check.prompt}])
        prompt = await asyncio.to_thread(write_prompt, model.template, model.output_format, chat)
    tokens = await asyncio.to_thread(model.tokenizer.encode_prompt, prompt.text, prompt.literal)
    tokens = tokens[-(served.context // 2) :]
    if not tokens:
        raise LayerlineError("InvalidRequest", "the prompt has no tokens")
    max_tokens = _TOKENS_FOR_AN_EXPECTATION if check.expect else _TOKENS
    request = check_request(tokens, min(max_tokens, served.context - len(tokens)))
    detokenizer, text, finished = IncrementalDetokenizer(model.tokenizer, strip_leading_space=True), "", False
    with closing(served.engine.submit(request)) as handle:
        while not (finished or (check.expect and check.expect in text)):
            if token := await handle.next():
                if not np.ptp(np.frombuffer(token.logits, np.float32)):
                    raise LayerlineError("InvalidModel", "it finds every token equally likely")
                text += "" if token.finish_reason == "stop" else detokenizer.push(token.id)
                finished = bool(token.finish_reason)
    if check.expect not in text + detokenizer.flush():
        raise LayerlineError("InvalidModel", f"its answer {text!r:.200} lacks {check.expect!r:.80}")
