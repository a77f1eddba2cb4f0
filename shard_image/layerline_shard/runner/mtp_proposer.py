"""Proposes draft tokens with the model's own multi-token prediction (MTP) head.

The model verifies every draft token, so nothing here can change the output. Nothing here may fail a step
either.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.draft_model import MAX_SEQUENCES
from layerline.protocol.plan import MAX_DRAFT_TOKENS, PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import StepResult
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import RecordedPass, Rows
from layerline_shard.backends.queued_pass import QueueingBackend, QueueingPass
from layerline_shard.kv_cache.mtp_pool import MtpPool
from layerline_shard.model.mtp_head import MtpHead, MtpStorePass
from layerline_shard.runner.proposal import MAX_FAULTS, DraftOrder, Proposal, draft_orders, grow
from layerline_shard.sampling.sample_plan import SamplePlan
from layerline_shard.sampling.selection import draft_drawing_for

log = logging.getLogger(__name__)


@dataclass
class _MtpProposal(Proposal):
    """A proposal with what the head's next pass needs."""

    hidden: Tensor  # the state before the last token: the model's, and later the head's own
    pages: NDArray[np.int32]  # those that the head attends to, and then its scratch pages
    num_skipped_tokens: int  # the positions in the pages that it has no KV for

    def extend(self, token: int, probability: float) -> None:
        # One sequence must not cost the others the head. A wrong token makes the coordinator ask less.
        super().extend(max(token, 0), probability)


class MtpProposer:
    """Keeps the head's KV up with every step of the last stage, and runs the rest of it only when asked.

    After a few failures it does neither.
    """

    def __init__(self, head: MtpHead, pool: MtpPool) -> None:
        self.head, self.pool = head, pool
        self._store: RecordedPass | None = None
        self._proposals: list[_MtpProposal] = []
        self._num_faults = 0
        self._queueing = head.ops if isinstance(head.ops, QueueingBackend) else None
        self._draw = draft_drawing_for(head.ops)
        head.ops.prepare(head.requirements(pool.kv))

    @property
    def working(self) -> bool:
        return self._num_faults < MAX_FAULTS

    def resize(self, pages: int) -> None:
        """Resizes the pool. No step may be running."""
        self._store = None  # The recording keeps the old memory alive.
        self.pool.resize(pages)

    def follow_step(self, plan: SamplePlan, result: StepResult, batch: Batch, stream: Rows) -> None:
        """Writes the head's KV for a step's tokens. `stream` has the last layer's result for each of them.

        It reuses the backend's buffers, so `stream` and the step's logits are invalid afterwards.
        """
        ends = plan.decode_positions.tolist() + [
            own.chunk.position + own.chunk.length - len(own.chunk.draft_tokens) + sample.accepted
            for own, sample in zip(plan.chunks, result.samples, strict=True)
        ]
        self._proposals = []
        with self._tolerating_failure():
            earlier = self.pool.advance(batch, stream, ends)
            proposals: list[_MtpProposal] = []
            for order in draft_orders(plan, result)[:MAX_SEQUENCES]:
                row, _, position, first_page = batch.chunks[order.number].tolist()
                end = ends[order.number]
                own, scratch = batch.pages[first_page:][: pages_for(end)], len(proposals)
                state = torch.as_tensor(stream[row + end - 1 - position]).clone()
                proposals.append(self._begin(order, state, own, scratch))
            self._store = self._store or self.head.ops.record(MtpStorePass(self.head, self.pool.kv))
            if self._queueing:
                cast("QueueingPass", self._store).queue(torch.as_tensor(earlier), batch)
            else:
                self._store(to_host(earlier).tobytes(), batch)
            self._proposals = proposals

    def propose(self) -> None:
        """Adds draft tokens to the samples that `follow` was last given, where their chunks ask for them."""
        proposals, self._proposals = self._proposals, []
        with self._tolerating_failure():
            grow(proposals, self._next_logits, self._draw)

    def _begin(
        self,
        order: DraftOrder,
        state: Tensor,
        pages: NDArray[np.int32],
        number: int,
    ) -> _MtpProposal:
        """Starts the step's proposal of that number."""
        whole = self.pool.whole(pages[:-1])
        return _MtpProposal(
            order.state.sampling,
            order.position,
            min(order.limit, MAX_DRAFT_TOKENS),
            order.result,
            state,
            np.concatenate([whole, pages[-1:], self.pool.scratch_pages(number)], dtype=np.int32),
            PAGE_TOKENS * (len(pages) - 1 - len(whole)),
        )

    def _next_logits(self, proposals: Sequence[_MtpProposal]) -> Rows:
        """Runs the head on the last token of each proposal. They all have as many tokens."""
        num_drafted = len(proposals[0].result.draft)
        tokens = np.array(
            [p.result.draft[-1] if num_drafted else p.result.token for p in proposals], np.int64
        )
        positions = [p.position - 1 + num_drafted for p in proposals]
        # The first batch only gives tokens and positions, so its chunks share one table of any pages.
        chunks = np.array([(row, 1, position, 0) for row, position in enumerate(positions)], np.int32)
        batch = Batch(
            chunks, np.zeros(pages_for(max(positions) + 1), np.int32), len(chunks), 0, tokens=tokens
        )
        lowered = [at - p.num_skipped_tokens for at, p in zip(positions, proposals, strict=True)]
        visible = _one_token_each(lowered, [p.pages for p in proposals], tokens)
        if self._queueing:  # Otherwise each op would upload them again.
            batch, visible = self._queueing.upload(batch), self._queueing.upload(visible)
        earlier = torch.stack([p.hidden for p in proposals])
        hidden, logits = self.head.predict(earlier, self.pool.kv, batch, visible, chained=bool(num_drafted))
        for proposal, state in zip(proposals, hidden.clone(), strict=True):
            proposal.hidden = state
        return logits

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """Logs and suppresses a failure, after which no page can be trusted to have the head's KV."""
        try:
            yield
        except Exception:
            self._num_faults += 1
            self.pool.free(range(self.pool.size))
            log.exception("the MTP head failed (%d of at most %d times)", self._num_faults, MAX_FAULTS)


def _one_token_each(
    positions: Sequence[int], tables: Sequence[NDArray[np.int32]], tokens: NDArray[np.int64]
) -> Batch:
    """Returns a batch with a chunk of one token at each position. A table may have pages to spare."""
    used = [table[: pages_for(position + 1)] for position, table in zip(positions, tables, strict=True)]
    first_pages = np.cumsum([0, *map(len, used[:-1])])
    chunks = [(row, 1, position, first_pages[row]) for row, position in enumerate(positions)]
    return Batch(np.array(chunks, np.int32), np.concatenate(used), len(positions), 0, tokens=tokens)
