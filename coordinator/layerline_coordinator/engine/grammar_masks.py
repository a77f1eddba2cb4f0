"""Fetches the masks of sequences under a grammar from the tokenizer's process, without holding up a step."""

import asyncio
from collections.abc import Iterable
from collections.abc import Sequence as Items
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from layerline.errors import LayerlineError, Problem
from layerline_coordinator.sequence.draft_proposer import Proposal
from layerline_coordinator.sequence.sampling_state import GrammarState
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.structured_output.compile_queue import check_grammar
from layerline_coordinator.structured_output.compiled_grammar import MaskRequest, MaskResult, ScopedGrammar
from layerline_coordinator.tokenizer.process_client import TokenizerClient

# Apart, so that no running answer waits while a new one's matcher is copied.
_first_mask_threads = ThreadPoolExecutor(8, "grammar")
_mask_threads = ThreadPoolExecutor(2, "mask")


class MaskNeed(NamedTuple):
    sequence: Sequence
    grammar_state: GrammarState
    guess: Proposal  # the masks along it are wanted too
    most_guesses: int

    @property
    def grammar(self) -> ScopedGrammar:
        return ScopedGrammar(self.grammar_state.grammar, self.sequence.client, self.sequence.cache_salt)

    def question(self) -> MaskRequest:
        sequence, guide = self.sequence, self.grammar_state
        news = sequence.tokens[sequence.num_prompt_tokens + (guide.num_tokens_consumed or 0) :]
        grammar = self.grammar if guide.num_tokens_consumed is None else None
        return MaskRequest(guide.key, grammar, news, list(self.guess.tokens), self.most_guesses)


class StructuredOutputManager:
    def __init__(self, tokenizer: TokenizerClient) -> None:
        self._tokenizer = tokenizer

    async def compute_masks(self, needs: Items[MaskNeed]) -> list[tuple[Sequence, LayerlineError]]:
        """Gives each guide its masks. Returns the sequences that cannot go on."""
        pool = (
            _first_mask_threads
            if any(need.grammar_state.num_tokens_consumed is None for need in needs)
            else _mask_threads
        )
        questions, loop = [need.question() for need in needs], asyncio.get_running_loop()
        try:
            answers = await loop.run_in_executor(pool, self._tokenizer.compute_masks, questions)
        except LayerlineError as error:
            return [(need.sequence, error) for need in needs]
        failed, forgotten = [], []
        for need, answer in zip(needs, answers, strict=True):
            if isinstance(answer, Problem):
                failed.append((need.sequence, LayerlineError(answer.reason, answer.message)))
            elif answer is None:  # the process is a new one, or the answer was handed over
                need.grammar_state.num_tokens_consumed = None
                forgotten.append(need)
            else:
                _store_masks(need, answer)
        self.forget(need.sequence for need in needs if need.sequence.done)
        if forgotten:
            failed += chain.from_iterable(await asyncio.gather(*map(self._advise_anew, forgotten)))
        return failed

    async def _advise_anew(self, need: MaskNeed) -> list[tuple[Sequence, LayerlineError]]:
        try:
            await check_grammar(self._tokenizer, need.grammar, lambda: not need.sequence.done)
        except LayerlineError as error:
            return [(need.sequence, error)]
        return [] if need.sequence.done else await self.compute_masks([need])

    def forget(self, sequences: Iterable[Sequence]) -> None:
        if keys := [sequence.grammar_state.key for sequence in sequences if sequence.grammar_state]:
            _mask_threads.submit(self._tokenizer.forget_matchers, keys)


def _store_masks(need: MaskNeed, advice: MaskResult) -> None:
    sequence, guide, count = need.sequence, need.grammar_state, len(advice.draft_tokens)
    guide.num_tokens_consumed, guide.masks = len(sequence.tokens) - sequence.num_prompt_tokens, advice.masks
    guide.proposal = Proposal(
        advice.draft_tokens, [1.0] * count if advice.forced else need.guess.chances[:count]
    )
