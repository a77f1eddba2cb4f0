"""Fetches the masks of sequences under a grammar from the tokenizer's process, without holding up a step."""

import asyncio
from collections.abc import Iterable
from collections.abc import Sequence as Items
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from layerline.errors import LayerlineError, Problem
from layerline_coordinator.sequence.draft_proposer import Guess
from layerline_coordinator.sequence.sampling_state import Guide
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.structured_output.compile_queue import check_grammar
from layerline_coordinator.structured_output.compiled_grammar import Advice, Question, ScopedGrammar
from layerline_coordinator.tokenizer.process_client import HostedTokenizer

# Apart, so that no running answer waits while a new one's matcher is copied.
_starting = ThreadPoolExecutor(8, "grammar")
_masking = ThreadPoolExecutor(2, "mask")


class Need(NamedTuple):
    sequence: Sequence
    guide: Guide
    guess: Guess  # the masks along it are wanted too
    most_guesses: int

    @property
    def grammar(self) -> ScopedGrammar:
        return ScopedGrammar(self.guide.grammar, self.sequence.client, self.sequence.cache_salt)

    def question(self) -> Question:
        sequence, guide = self.sequence, self.guide
        news = sequence.tokens[sequence.prompt_length + (guide.told or 0) :]
        grammar = self.grammar if guide.told is None else None
        return Question(guide.key, grammar, news, list(self.guess.tokens), self.most_guesses)


class Guidance:
    def __init__(self, tokenizer: HostedTokenizer) -> None:
        self._tokenizer = tokenizer

    async def advise(self, needs: Items[Need]) -> list[tuple[Sequence, LayerlineError]]:
        """Gives each guide its masks. Returns the sequences that cannot go on."""
        pool = _starting if any(need.guide.told is None for need in needs) else _masking
        questions, loop = [need.question() for need in needs], asyncio.get_running_loop()
        try:
            answers = await loop.run_in_executor(pool, self._tokenizer.advise, questions)
        except LayerlineError as error:
            return [(need.sequence, error) for need in needs]
        failed, forgotten = [], []
        for need, answer in zip(needs, answers, strict=True):
            if isinstance(answer, Problem):
                failed.append((need.sequence, LayerlineError(answer.reason, answer.message)))
            elif answer is None:  # the process is a new one, or the answer was handed over
                need.guide.told = None
                forgotten.append(need)
            else:
                _take(need, answer)
        self.forget(need.sequence for need in needs if need.sequence.done)
        if forgotten:
            failed += chain.from_iterable(await asyncio.gather(*map(self._advise_anew, forgotten)))
        return failed

    async def _advise_anew(self, need: Need) -> list[tuple[Sequence, LayerlineError]]:
        try:
            await check_grammar(self._tokenizer, need.grammar, lambda: not need.sequence.done)
        except LayerlineError as error:
            return [(need.sequence, error)]
        return [] if need.sequence.done else await self.advise([need])

    def forget(self, sequences: Iterable[Sequence]) -> None:
        if keys := [sequence.guide.key for sequence in sequences if sequence.guide]:
            _masking.submit(self._tokenizer.forget_matchers, keys)


def _take(need: Need, advice: Advice) -> None:
    sequence, guide, count = need.sequence, need.guide, len(advice.guesses)
    guide.told, guide.masks = len(sequence.tokens) - sequence.prompt_length, advice.masks
    guide.guess = Guess(advice.guesses, [1.0] * count if advice.forced else need.guess.chances[:count])
