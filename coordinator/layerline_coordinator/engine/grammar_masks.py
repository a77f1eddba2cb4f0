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

# The pools are separate, so that no running sequence waits while a new one's matcher is copied.
_first_mask_threads = ThreadPoolExecutor(8, "grammar")
_mask_threads = ThreadPoolExecutor(2, "mask")


class MaskNeed(NamedTuple):
    """Says which masks a sequence needs before its next step."""

    sequence: Sequence
    grammar_state: GrammarState
    proposal: Proposal  # The masks after each of these draft tokens are wanted too.
    max_draft_tokens: int

    @property
    def grammar(self) -> ScopedGrammar:
        return ScopedGrammar(self.grammar_state.grammar, self.sequence.client, self.sequence.cache_salt)

    def request(self) -> MaskRequest:
        """Returns the request for these masks, which starts a matcher if the sequence has none."""
        sequence, state = self.sequence, self.grammar_state
        new_tokens = sequence.tokens[sequence.num_prompt_tokens + (state.num_tokens_consumed or 0) :]
        grammar = self.grammar if state.num_tokens_consumed is None else None
        return MaskRequest(state.key, grammar, new_tokens, list(self.proposal.tokens), self.max_draft_tokens)


class StructuredOutputManager:
    """Keeps each constrained sequence's `GrammarState` supplied with masks."""

    def __init__(self, tokenizer: TokenizerClient) -> None:
        self._tokenizer = tokenizer

    async def compute_masks(self, needs: Items[MaskNeed]) -> list[tuple[Sequence, LayerlineError]]:
        """Stores the masks in each sequence's state, and returns the sequences that cannot go on."""
        pool = (
            _first_mask_threads
            if any(need.grammar_state.num_tokens_consumed is None for need in needs)
            else _mask_threads
        )
        requests, loop = [need.request() for need in needs], asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(pool, self._tokenizer.compute_masks, requests)
        except LayerlineError as error:
            return [(need.sequence, error) for need in needs]
        failed, unknown = [], []
        for need, result in zip(needs, results, strict=True):
            if isinstance(result, Problem):
                failed.append((need.sequence, LayerlineError(result.reason, result.message)))
            # The process has no such matcher: it is a new one, or the sequence was handed over.
            elif result is None:
                need.grammar_state.num_tokens_consumed = None
                unknown.append(need)
            else:
                _store_masks(need, result)
        self.forget(need.sequence for need in needs if need.sequence.done)
        if unknown:
            failed += chain.from_iterable(await asyncio.gather(*map(self._restart_matcher, unknown)))
        return failed

    async def _restart_matcher(self, need: MaskNeed) -> list[tuple[Sequence, LayerlineError]]:
        """Compiles the grammar again, and has a new matcher consume the output so far."""
        try:
            await check_grammar(self._tokenizer, need.grammar, lambda: not need.sequence.done)
        except LayerlineError as error:
            return [(need.sequence, error)]
        return [] if need.sequence.done else await self.compute_masks([need])

    def forget(self, sequences: Iterable[Sequence]) -> None:
        """Drops the matchers of these sequences, in the background."""
        if keys := [sequence.grammar_state.key for sequence in sequences if sequence.grammar_state]:
            _mask_threads.submit(self._tokenizer.forget_matchers, keys)


def _store_masks(need: MaskNeed, result: MaskResult) -> None:
    sequence, state, count = need.sequence, need.grammar_state, len(result.draft_tokens)
    state.num_tokens_consumed, state.masks = len(sequence.tokens) - sequence.num_prompt_tokens, result.masks
    state.proposal = Proposal(
        result.draft_tokens, [1.0] * count if result.forced else need.proposal.chances[:count]
    )
