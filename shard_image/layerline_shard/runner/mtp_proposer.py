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
from torch import Tensor

from layerline.models.draft_model import MAX_SEQUENCES
from layerline.protocol.plan import MAX_DRAFT_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import StepResult
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import RecordedPass, Rows
from layerline_shard.backends.queued_pass import QueueingBackend, QueueingPass
from layerline_shard.kv_cache.mtp_pool import MtpPool
from layerline_shard.kv_cache.mtp_tables import MtpTables, ProposalTable
from layerline_shard.model.mtp_head import MtpHead, MtpStorePass
from layerline_shard.runner.proposal import MAX_FAULTS, Proposal, draft_orders, grow
from layerline_shard.sampling.sample_plan import SamplePlan
from layerline_shard.sampling.selection import draft_drawing_for

log = logging.getLogger(__name__)


@dataclass
class _MtpProposal(Proposal):
    """A proposal with what the head's next pass needs."""

    hidden: Tensor  # the state before the last token: the model's, and later the head's own
    table: ProposalTable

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
        self._tables = MtpTables(pool, head.ops.device, in_place=bool(self._queueing))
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
            orders, proposals = draft_orders(plan, result)[:MAX_SEQUENCES], []
            tables = self._tables.follow(batch, [(order.number, ends[order.number]) for order in orders])
            for order, table in zip(orders, tables, strict=True):
                row, _, position, _ = batch.chunks[order.number].tolist()
                state = torch.as_tensor(stream[row + ends[order.number] - 1 - position]).clone()
                count = min(order.limit, MAX_DRAFT_TOKENS)
                proposals.append(
                    _MtpProposal(order.state.sampling, order.position, count, order.result, state, table)
                )
            self._store = self._store or self.head.ops.record(MtpStorePass(self.head, self.pool.kv))
            if self._queueing:
                cast("QueueingPass", self._store).queue(torch.as_tensor(earlier), batch)
            else:
                self._store(to_host(earlier).tobytes(), batch)
            self._proposals = proposals

    def propose(self) -> None:
        """Adds draft tokens to the samples that `follow_step` was last given, where they were asked for."""
        proposals, self._proposals = self._proposals, []
        with self._tolerating_failure():
            grow(proposals, self._next_logits, self._draw)

    def _next_logits(self, proposals: Sequence[_MtpProposal]) -> Rows:
        """Runs the head on the last token of each proposal. They all have as many tokens."""
        num_drafted = len(proposals[0].result.draft)
        tokens = np.array(
            [p.result.draft[-1] if num_drafted else p.result.token for p in proposals], np.int64
        )
        positions = [p.position - 1 + num_drafted for p in proposals]
        batch = visible = self._uploaded(
            self._tables.batch_of([p.table for p in proposals], positions, tokens)
        )
        if any(p.table.num_skipped_tokens for p in proposals):
            # This one only gives tokens and positions, so its chunks share one table of any pages.
            chunks = np.array([(row, 1, position, 0) for row, position in enumerate(positions)], np.int32)
            pages = np.zeros(pages_for(max(positions) + 1), np.int32)
            batch = self._uploaded(Batch(chunks, pages, len(chunks), 0, tokens=tokens))
        earlier = torch.stack([p.hidden for p in proposals])
        hidden, logits = self.head.predict(earlier, self.pool.kv, batch, visible, chained=bool(num_drafted))
        for proposal, state in zip(proposals, hidden.clone(), strict=True):
            proposal.hidden = state
        return logits

    def _uploaded(self, batch: Batch) -> Batch:
        """Uploads the batch once, which each op would otherwise do again."""
        return self._queueing.upload(batch) if self._queueing else batch

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """Logs and suppresses a failure, after which no page can be trusted to have the head's KV."""
        try:
            yield
        except Exception:
            self._num_faults += 1
            self.pool.free(range(self.pool.size))
            log.exception("the MTP head failed (%d of at most %d times)", self._num_faults, MAX_FAULTS)
