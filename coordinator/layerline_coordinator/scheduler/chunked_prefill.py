"""Divides a step's room for prefill among the prompts, fairly between clients."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import count, groupby

from layerline_coordinator.kv_cache.fair_share import group_by_client, round_robin
from layerline_coordinator.scheduler.scheduled_batch import PipelineLoad, ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence

_GENTLE_CHUNK_TOKENS = 3


class PrefillOrder:
    """Decides in which order prompts get the room for chunks in a step.

    The client that has had the fewest tokens goes first. Its prompts are prefilled one after another, which
    gets each its first token sooner than all at once would. A request queues again after each of its prompts.
    """

    def __init__(self) -> None:
        self._turns = count(1)
        self._tokens: dict[str, int] = {}  # It counts prefilled tokens, for the clients ahead of `_level`.
        self._level = 0  # A client starts at this count, so that none saves up credit while it is idle.

    def order(self, prompts: list[Sequence]) -> list[Sequence]:
        """Sorts prompts that are given oldest first. Each client's prompts end up next to each other."""
        ordered: list[Sequence] = []
        for _, requests in sorted(
            group_by_client(prompts).items(), key=lambda item: self._tokens.get(item[0], 0)
        ):
            for group in requests.values():
                group[0].prefill_turn = group[0].prefill_turn or next(self._turns)
            ordered += round_robin(sorted(requests.values(), key=lambda group: group[0].prefill_turn))
        return ordered

    def charge(self, lengths: Mapping[Sequence, int]) -> None:
        """Records the chunks of one step, which must be in the order that `order` gave."""
        if first := next(iter(lengths), None):
            self._level = self._tokens.get(first.client, self._level)
            for sequence, length in lengths.items():
                self._tokens[sequence.client] = self._tokens.get(sequence.client, self._level) + length
            self._tokens = {client: tokens for client, tokens in self._tokens.items() if tokens > self._level}


def chunk_room(
    batch: ScheduledBatch, load: PipelineLoad, num_prompt_tokens: int, num_decoding_beside: int = 0
) -> int:
    """Returns how many prompt tokens this step may take, or 0 if the pipeline has enough to do."""
    costs, limit = load.costs, load.sizing.step_tokens
    length = (
        _GENTLE_CHUNK_TOKENS if load.gentle else costs.chunk(num_prompt_tokens, limit, num_decoding_beside)
    )
    # More steps would keep decoding sequences waiting, or at full size would overrun the planned memory.
    max_before = costs.stages if num_decoding_beside or 2 * length > limit else costs.steps_in_flight(length)
    # The chunk shares a step with decoding sequences where it can, which spares a step.
    num_before = sum(other.prefills or not batch.decodes for other in load.in_flight)
    # A step that is sent ahead stands for the one that would follow the last, so that one does not count.
    return length if num_before - (batch.ahead and batch.decodes) < max_before else 0


def add_prefill_chunks(
    batch: ScheduledBatch, prompts: list[Sequence], room: int, extend: Callable[[Sequence, int], int]
) -> Counter[Sequence]:
    """Adds up to `room` tokens from the prompts, in their order, and returns the length of each chunk.

    Half of what a client gets goes first to its prompt that is nearest to its end, or a long prompt would
    hold up all the others. `extend` is the `KVCacheManager`'s, which may end a chunk early.
    """
    lengths: Counter[Sequence] = Counter()
    for _, group in groupby(prompts, key=lambda sequence: sequence.client):
        own = list(group)
        nearest = min(own, key=lambda sequence: len(sequence.tokens) - sequence.num_scheduled_tokens)
        for sequence, limit in [(nearest, room // 2), *((sequence, room) for sequence in own)]:
            length = min(limit, room, sequence.num_schedulable_tokens - lengths[sequence])
            if length and (sequence in lengths or len(lengths) < batch.num_free_rows):
                start = sequence.num_scheduled_tokens + lengths[sequence]
                if (length := extend(sequence, start + length) - start) > 0:
                    lengths[sequence] += length
                    room -= length
    for index, (sequence, length) in enumerate(lengths.items(), 1):
        if sequence.logprob_state and (missing := sequence.logprob_state.missing):
            # Each scored prompt token needs a row of logits, and each later chunk needs one too.
            rows = batch.num_free_rows - (len(lengths) - index)
            length = min(length, max(0, missing.start - 1 - sequence.num_scheduled_tokens) + rows)
        batch.advance(sequence, length)
    batch.prefills = bool(lengths)
    return lengths
