"""Does continuous batching: chooses the tokens of each step, and applies the step's results.

The scheduler touches no tensor, socket or clock. Every stage runs steps in the order sent, so a page may be
given away while an earlier step still names it.
"""

from collections.abc import Callable, Collection, Mapping

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import MAX_DRAFT_TOKENS, MAX_PENDING_TOKENS, Sizing
from layerline.protocol.proto.layerline_pb2 import Sample, SequenceChunk, Step, StepResult
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.kv_cache.manager import KVCacheManager, PageMoves
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.scheduler.chunked_prefill import PrefillOrder, add_prefill_chunks, chunk_room
from layerline_coordinator.scheduler.decoding import DecodeScheduler
from layerline_coordinator.scheduler.kv_recompute import KVRecompute, RestartedStreams
from layerline_coordinator.scheduler.parking import Parking
from layerline_coordinator.scheduler.plain_decodes import append_decoded
from layerline_coordinator.scheduler.scheduled_batch import PipelineLoad, ScheduledBatch
from layerline_coordinator.scheduler.speculative_decoding import SpeculationPolicy
from layerline_coordinator.scheduler.step_cost_model import StepCostModel
from layerline_coordinator.scheduler.written_pages import WrittenPages
from layerline_coordinator.sequence.draft_proposer import Proposal
from layerline_coordinator.sequence.sequence import Sequence, Token

Outcome = tuple[Sequence, list[Token] | LayerlineError]
_MAX_FAILED_STEPS = 2


class Scheduler:
    """Makes the steps of one revision's sequences, and keeps several in flight so that every stage has work.

    Call `next_step` until it returns None, and pass each step's result to `complete`, in the order sent.
    """

    def __init__(
        self,
        stop_ids: Collection[int],
        short_context: int | None = None,
        *,
        has_draft: bool = False,
        layout: CacheLayout = CacheLayout(),  # noqa: B008
    ) -> None:
        self._kv_cache = KVCacheManager(layout)
        self.pages, self.running = self._kv_cache.pages, self._kv_cache.running
        self.waiting = self._kv_cache.waiting
        self.parking = Parking(self._kv_cache)
        self.sizing = Sizing(context=1, pages=0, step_tokens=1)
        self.admitting = True  # While it is False, only sequences that have begun are admitted.
        # While it is set, prompts go in tiny chunks, so as not to hold up another pipeline on the same
        # shards.
        self.gentle = False
        self.recomputed_tokens = self.cached_tokens = self.guessed_tokens = self.accepted_tokens = 0
        self._prefix_cache_enabled = True
        self._stop_ids = stop_ids
        self._history = layout.history
        self._short_context = short_context
        self._costs = StepCostModel(1)
        self._speculation = SpeculationPolicy(
            has_draft=has_draft, max_tokens=MAX_PENDING_TOKENS if layout.recurrent else MAX_DRAFT_TOKENS
        )
        self._decoding = DecodeScheduler(self._kv_cache, self._speculation)
        self._has_slots = False
        self._recompute, self._restarted = KVRecompute(), RestartedStreams()
        self._prefill_order = PrefillOrder()
        self._in_flight: dict[int, ScheduledBatch] = {}
        self._page_moves: PageMoves = {}  # The next step is to copy these pages.
        self._last_id = 0
        self._written = WrittenPages(self._kv_cache)

    @property
    def in_flight(self) -> Mapping[int, ScheduledBatch]:
        """The steps that have been sent and have not completed, by id."""
        return self._in_flight

    @property
    def pools(self) -> dict[CacheGroup, PagePool]:
        """The pool of each cache group that is in use. `pages` is the full group's."""
        return {manager.group: manager.pool for manager in self._kv_cache.groups}

    def set_options(self, options: EngineOptions) -> None:
        """Applies the options for speculation and the prefix cache, to present sequences too."""
        self._speculation.options, self._prefix_cache_enabled = options, options.prefixes
        if not options.prefixes:
            self._kv_cache.clear_prefix_cache()
            for sequence in [*self.running, *self.waiting]:
                sequence.uses_prefix_cache = False

    def use_slots(self, keeps_slots: bool, *, overlaps: bool = False) -> None:
        """Starts on a new pipeline's empty sequence slots, if all its shards keep some.

        `overlaps` says that its only stage can take a step before the last one's tokens are back.
        """
        self._has_slots, self._decoding.overlaps = keeps_slots, keeps_slots and overlaps
        self._kv_cache.slots.resize(0, self.running)
        self._resize_slots()

    def report_admissions(self, callback: Callable[[Sequence], object]) -> None:
        """Has `callback` called with each sequence when it is first admitted."""
        self._kv_cache.on_first_admission = callback

    def limit_batch(self, sequences: int | None, tokens: int | None) -> None:
        """Limits how many sequences may run at once, and how many tokens they may reach together."""
        self._kv_cache.limit_batch(sequences, tokens)

    def propose_for_masks(self, sequence: Sequence) -> tuple[Proposal, int]:
        """Returns the draft tokens that are worth a grammar mask, and how many are allowed at all."""
        return self._speculation.propose_for_masks(sequence)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence for admission."""
        sequence.uses_prefix_cache &= self._prefix_cache_enabled
        self._speculation.add(sequence)
        self._kv_cache.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence and frees its pages, unless it has ended already."""
        if not sequence.done:
            sequence.done = True
            self.cached_tokens += sequence.num_cached_tokens
            self._kv_cache.remove(sequence)

    def configure(self, sizing: Sizing, stages: int, *, sending: bool = False) -> list[Outcome]:
        """Adopts a plan's sizes, and returns the failures of sequences that no longer fit its context.

        `sending` says that the next step goes out at once, and so reaches the shards before their pools
        shrink. Only then can pages past the pool's new end be moved. Otherwise their sequences are preempted.
        """
        short = self._short_context
        rope_changes = short is not None and (self.sizing.context > short) != (sizing.context > short)
        if stages != self._costs.stages:
            self._costs = StepCostModel(stages)
        outcomes: list[Outcome] = []
        for sequence in [*self.running, *self.waiting]:
            sequence.max_length = min(sequence.max_length, sizing.context)
            if len(sequence.tokens) >= sequence.max_length:
                outcomes.append(self._fail(sequence, "ContextShrank", "the context became too small for it"))
        if rope_changes:
            self._kv_cache.forget_contents()
        if self.renumbers(sizing):
            self._restart_all()
        if moves := self._kv_cache.resize(sizing, may_move=sending):
            self._page_moves = moves
            self._recompute.forget_pages()
        self.sizing, self._speculation.has_mtp = sizing, sizing.mtp
        self._resize_slots()
        return outcomes

    def renumbers(self, sizing: Sizing) -> bool:
        """Returns whether that sizing turns the window pool on or off, which no KV survives.

        No step may then be in flight at `configure`.
        """
        return self._kv_cache.has_window_pool != bool(sizing.window_pages)

    def next_step(self) -> Step | None:
        """Returns the next step to send, or None if there is no work or enough steps are in flight."""
        in_flight = self._in_flight.values()
        is_ahead = len(in_flight) > 1 and next(reversed(in_flight)).ahead
        if (is_ahead or len(in_flight) >= self._costs.max_in_flight) and not self._page_moves:
            return None
        step = Step(id=self._last_id + 1, context=self.sizing.context)
        groups, slots, alone = self._kv_cache.groups, self._kv_cache.slots, not self._in_flight
        batch = ScheduledBatch(step, groups, slots, self.sizing.step_rows, alone, self._history)
        releases = False
        if self._page_moves:
            batch.move(self._page_moves)
            self._page_moves = {}
        elif not (self.running or self.waiting):
            self.parking.pending_imports.clear()
            releases = batch.release_empty_pages()
        elif not self.parking.fill(batch):
            self._add_chunks(batch)
            self._kv_cache.end_step()
        if not (releases or any(batch.written.values())):
            return None
        self._last_id = step.id
        self._in_flight[step.id] = batch
        self._written.add(batch)
        return step

    def complete(self, result: StepResult, trip_seconds: float | None = None) -> list[Outcome]:
        """Applies a step's result, and returns the new tokens or the error of each sequence that has any."""
        batch = self._in_flight.pop(result.id)
        if batch.step.stop_layer or not batch.step.tokens:
            return []
        outcomes = self._complete_plain(batch, result) if batch.plain else []
        draft_seconds = 0.0
        for (sequence, page_generation), chunk, sample in zip(
            batch.sequences, batch.step.chunks, result.samples, strict=True
        ):
            if chunk.HasField("draft"):
                draft_seconds += sample.draft_seconds
                self._speculation.record(sample)
            if not sequence.done and (
                item := self._complete_chunk(
                    sequence, chunk, sample, sequence.page_generation == page_generation
                )
            ):
                outcomes.append((sequence, item))
        own_trip_seconds = trip_seconds - draft_seconds if batch.alone and trip_seconds is not None else None
        self._costs.record(len(batch.step.tokens), result.stage_seconds, own_trip_seconds)
        return outcomes

    def fail_step(self, result: StepResult) -> list[Outcome]:
        """Notes that a shard could not run a step, and returns the failures of the sequences given up.

        The step's chunks are tried again, but no sequence may stop the pipeline for good.
        """
        outcomes = []
        for sequence in self._in_flight[result.id].members:
            sequence.num_failed_steps += 1
            if sequence.num_failed_steps >= _MAX_FAILED_STEPS and not sequence.done:
                outcomes.append(self._fail(sequence, "StepFailed", result.error))
        return outcomes

    def abort_in_flight(self) -> None:
        """Forgets the steps in flight, because the pipeline is gone.

        Running a chunk again writes the same KV, so the chunks that did not complete are simply sent again.
        A recurrent state may or may not have taken its chunk in, so that sequence goes back to a checkpoint.
        """
        recomputing = any(batch.step.stop_layer for batch in self._in_flight.values())
        if any(batch.moves_pages for batch in self._in_flight.values()):
            self._restart_all()  # The pages that were being copied may be gone too.
        elif self._kv_cache.layout.recurrent:
            self._restart([s for s in self.running if s.num_scheduled_tokens > s.num_computed_tokens])
        self._in_flight.clear()
        self.parking.pending_imports.clear()
        for sequence in [*self.running, *self.waiting]:
            self._unschedule(sequence)
        if recomputing:
            self.lose_layers(self._recompute.layers)

    def lose_layers(self, below: int) -> None:
        """Starts a KV recompute, because some layers below `below` have no KV. No step may be in flight."""
        if not self._kv_cache.only_full_group:
            self._restart_all()
            return
        self._kv_cache.preemptor.yield_to_streams()
        self._kv_cache.clear_prefix_cache()
        for sequence in self.running:
            sequence.num_hashed_pages = 0
        self._recompute.begin(self.running, below)

    def take_written_pages(self, *, everything: bool = False) -> dict[CacheGroup, list[int]]:
        """Returns each group's pages, in use or cached, that a copy begun at the last call may have missed.

        With `everything`, it returns all of the pages in use or cached.
        """
        return self._written.take(self._in_flight.values(), everything=everything)

    def groups_of(self, layer: int) -> set[CacheGroup]:
        """Returns the groups whose numbers a layer's caches use under the present plan."""
        return {self._kv_cache.manager_of(group).group for group in self._kv_cache.layout.groups_of(layer)}

    def _resize_slots(self) -> None:
        self._kv_cache.slots.resize(self.sizing.sequence_slots * self._has_slots, self.running)

    def _restart(self, sequences: list[Sequence]) -> None:
        """Preempts running sequences whose caches are lost. The streams among them are recomputed first."""
        self._restarted.add(sequences)
        for sequence in reversed(sequences):
            self._kv_cache.preemptor.preempt(sequence)

    def _restart_all(self) -> None:
        self._restart(list(self.running))
        self._kv_cache.clear_prefix_cache()

    def _unschedule(self, sequence: Sequence) -> None:
        """Takes back a sequence's chunks in flight, so that they are made again."""
        sequence.num_scheduled_tokens, sequence.num_samples_in_flight = sequence.num_computed_tokens, 0
        self._kv_cache.slots.free(sequence)  # Its slot may or may not have taken those chunks in.
        if sequence.pages and self._kv_cache.has_window_pool and sequence.parked != "importing":
            self._kv_cache.commit(sequence)

    def _load(self) -> PipelineLoad:
        return PipelineLoad(self._in_flight.values(), self.sizing, self._costs, self.gentle)

    def _add_chunks(self, batch: ScheduledBatch) -> None:
        """Fills a step with a KV recompute if one is due, or else with decoding and then with prefill."""
        if stale := self._recompute.stale_among(self.running):
            num_tokens = sum(s.num_computed_tokens for s in self.running)
            self._recompute.fill(batch, stale, chunk_room(batch, self._load(), num_tokens))
            self.recomputed_tokens += len(batch.step.tokens)
            if batch.sequences or any(sequence.stale_positions for sequence in stale):
                return
        self._admit(batch)
        others = [s for s in self.running if len(s.tokens) - s.num_computed_tokens > 1 or s.parked]
        unfinished = [
            s for s in others if len(s.tokens) - s.num_computed_tokens > 1 and s.parked != "importing"
        ]
        distinct = (
            self._kv_cache.without_duplicate_prefills(self._prefill_order.order(unfinished))
            if unfinished
            else []
        )
        prompts = [s for s in distinct if len(s.tokens) - s.num_scheduled_tokens > 1]
        decoding = [s for s in self.running if s.is_decoding] if others else self.running.copy()
        share = self._decoding.fill(batch, self._load(), decoding, prompts)
        if prompts := [s for s in prompts if s.pages]:  # Decoding may have preempted some.
            self._add_prefill(batch, self._restarted.first_of(prompts) if self._restarted else prompts, share)

    def _admit(self, batch: ScheduledBatch) -> None:
        """Admits waiting sequences, but no new request while streams are being restarted."""
        copies: PageMoves = {}
        if self._restarted:
            copies = self._kv_cache.admit(only_begun=True)
            self._restarted.update()
        if not (copies or self._restarted):
            copies = self._kv_cache.admit(only_begun=not self.admitting)
        batch.move(copies)

    def _add_prefill(self, batch: ScheduledBatch, prompts: list[Sequence], num_decoding_beside: int) -> None:
        """Adds chunks of the prompts, and preempts if nothing else could free a window page for them."""
        num_tokens = sum(len(s.tokens) - s.num_cached_tokens for s in prompts)
        room = chunk_room(batch, self._load(), num_tokens, num_decoding_beside)
        room = min(room, self.sizing.step_tokens - len(batch.step.tokens))
        self._prefill_order.charge(add_prefill_chunks(batch, prompts, room, self._kv_cache.extend))
        if not (batch.step.tokens or self._in_flight):
            self._kv_cache.preemptor.preempt_one()
            self._add_chunks(batch)

    def _complete_plain(self, batch: ScheduledBatch, result: StepResult) -> list[Outcome]:
        failed = [(batch.plain[index], error) for index, error in sorted(result.decode_errors.items())]
        failures = [
            self._fail(sequence, "NotFinite", error) for sequence, error in failed if not sequence.done
        ]
        outcomes = append_decoded(batch, result, self._kv_cache, self._stop_ids)
        self._speculation.learn_from_plain(outcomes)
        for sequence in [sequence for sequence, new in outcomes if new[0].finish_reason]:
            self.remove(sequence)
        if self._restarted:
            self._kv_cache.reconsider()
        return [*failures, *outcomes]

    def _complete_chunk(
        self, sequence: Sequence, chunk: SequenceChunk, sample: Sample, has_pages: bool
    ) -> list[Token] | LayerlineError:
        """Applies one chunk's result to its sequence, and returns the new tokens or an error.

        `has_pages` is False if the sequence was preempted meanwhile. Its token still counts, but its KV does
        not.
        """
        draft_tokens = chunk.draft_tokens
        # A wrong draft token may have caused the error, so the chunk is sent again without any.
        if sample.error and draft_tokens:
            if has_pages and self._kv_cache.layout.recurrent:
                self._restart([sequence])  # Its state has taken the chunk in.
            self._unschedule(sequence)
            sequence.speculation_disabled = True
            return []
        if sample.error:
            return self._fail(sequence, "NotFinite", sample.error)[1]
        end, new = chunk.position + chunk.length, []
        samples = chunk.samples_again or chunk.HasField("sampling")
        if sequence.logprob_state and (targets := len(chunk.scoring.targets)):
            after = end + (not samples)
            sequence.logprob_state.note(after - targets, sample.scores[:targets])
        if samples:
            tokens = [*draft_tokens[: sample.accepted], sample.token]
            self._speculation.learn(sequence, tokens, sample)
            new = sequence.append(tokens, sample, self._stop_ids)
            end = len(sequence.tokens) - 1
            self.guessed_tokens += len(draft_tokens)
            self.accepted_tokens += sample.accepted
        if has_pages:
            sequence.num_computed_tokens = end
            sequence.num_scheduled_tokens = max(sequence.num_scheduled_tokens, end)
            self.recomputed_tokens += max(0, min(end, sequence.max_computed_tokens) - chunk.position)
            sequence.max_computed_tokens = max(sequence.max_computed_tokens, end)
            self._kv_cache.commit(sequence)
            if (new and chunk.position < sequence.num_prompt_tokens) or self._restarted:
                self._kv_cache.reconsider()  # A waiting sequence may fit now, by sharing this prompt's pages.
        if new and new[-1].finish_reason:
            self.remove(sequence)
        return new

    def _fail(self, sequence: Sequence, reason: str, message: str) -> Outcome:
        self.remove(sequence)
        return sequence, LayerlineError(reason, message)
