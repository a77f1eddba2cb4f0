"""Continuous batching: which tokens go into the next step. Touches no tensor, socket or clock.

Every stage runs steps in the order sent, so a page may be given away while an earlier step still names it.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from layerline.errors import LayerlineError
from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import MAX_STEP_CHUNKS, Sizing, pages_for
from layerline.protocol.proto.layerline_pb2 import Sample, SequenceChunk, Step, StepResult
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.fair_share import interleave
from layerline_coordinator.kv_cache.manager import KVCacheManager
from layerline_coordinator.scheduler.chunked_prefill import PrefillOrder, add_prefill_chunks
from layerline_coordinator.scheduler.kv_recompute import KVRecompute
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision, SpeculationPolicy
from layerline_coordinator.scheduler.step_cost_model import StepCostModel
from layerline_coordinator.sequence.draft_proposer import Proposal
from layerline_coordinator.sequence.sequence import Sequence, Token

Outcome = tuple[Sequence, list[Token] | LayerlineError]
_GENTLE_CHUNK_TOKENS = 3
_MAX_FAILED_STEPS = 2


class Scheduler:
    def __init__(
        self, stop_ids: Collection[int], short_context: int | None = None, *, has_draft: bool = False
    ) -> None:
        self._kv_cache = KVCacheManager()
        self.pages, self.running = self._kv_cache.pages, self._kv_cache.running
        self.waiting = self._kv_cache.waiting
        self.admitting = True  # or else only those that have begun
        self.gentle = False  # prompts go in tiny chunks, so as not to hold up another ring on the same shards
        self.recomputed_tokens = self.cached_tokens = self.guessed_tokens = self.accepted_tokens = 0
        self._reuse = True
        self._stop_ids = stop_ids
        self._short_context = short_context
        self._step_tokens = self._context = 1
        self._costs = StepCostModel(1)
        self._speculation = SpeculationPolicy(has_draft=has_draft)
        self._recompute = KVRecompute()
        self._prompt_turns = PrefillOrder()
        self._in_flight: dict[int, ScheduledBatch] = {}
        self._moves: dict[int, int] = {}  # of pages, for the next step
        self.pending_imports: deque[tuple[Sequence, int, int, range, bytes]] = deque()
        self._last_id = 0
        self._written: set[int] = set()

    @property
    def in_flight(self) -> Mapping[int, ScheduledBatch]:
        return self._in_flight

    def set_options(self, shortcuts: EngineOptions) -> None:
        self._speculation.shortcuts, self._reuse = shortcuts, shortcuts.prefixes
        if not shortcuts.prefixes:
            self.pages.clear_prefix_cache()
            for sequence in [*self.running, *self.waiting]:
                sequence.uses_prefix_cache = False

    def report_admissions(self, to: Callable[[Sequence], object]) -> None:
        self._kv_cache.on_first_admission = to

    def limit_batch(self, sequences: int | None, tokens: int | None) -> None:
        self._kv_cache.limit_batch(sequences, tokens)

    def propose_for_masks(self, sequence: Sequence) -> tuple[Proposal, int]:
        return self._speculation.propose_for_masks(sequence)

    def import_rows(self, sequence: Sequence, layer: int, positions: range, data: bytes) -> None:
        """In a step, so that it cannot land after its pages have gone to another."""
        self.pending_imports.append((sequence, sequence.page_generation, layer, positions, data))

    def add(self, sequence: Sequence) -> None:
        sequence.uses_prefix_cache &= self._reuse
        self._kv_cache.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not sequence.done:
            sequence.done = True
            self.cached_tokens += sequence.num_cached_tokens
            self._kv_cache.remove(sequence)

    def configure(self, sizing: Sizing, stages: int, *, sending: bool = False) -> list[Outcome]:
        """If `sending`, the next step goes out at once, and reaches the shards before their pools shrink."""
        short = self._short_context
        rope_changes = short is not None and (self._context > short) != (sizing.context > short)
        self._step_tokens, self._context = sizing.step_tokens, sizing.context
        if stages != self._costs.stages:
            self._costs = StepCostModel(stages)
        outcomes: list[Outcome] = []
        for sequence in [*self.running, *self.waiting]:
            sequence.max_length = min(sequence.max_length, sizing.context)
            if len(sequence.tokens) >= sequence.max_length:
                outcomes.append(self._fail(sequence, "ContextShrank", "the context became too small for it"))
        if rope_changes:
            self._kv_cache.forget_contents()
        if moves := self._kv_cache.resize(sizing.pages, may_move=sending):
            self._moves = moves
            self._recompute.forget_pages()
        return outcomes

    def next_step(self) -> Step | None:
        if len(self._in_flight) >= self._costs.max_in_flight and not self._moves:
            return None
        flight = ScheduledBatch(Step(id=self._last_id + 1, context=self._context), alone=not self._in_flight)
        if self._moves:
            flight.move(self._moves)
            self._moves = {}
        elif self.pending_imports:
            sequence, lease, layer, positions, data = self.pending_imports.popleft()
            if sequence.page_generation != lease:
                return self.next_step()
            flight.import_rows(sequence, layer, positions, data)
        elif self.running or self.waiting:
            self._add_spans(flight)
        else:
            flight.step.free_pages.extend(self.pages.take_dirty_free_pages())
        if not flight.written and not flight.step.free_pages:
            return None
        self._last_id = flight.step.id
        self._in_flight[flight.step.id] = flight
        self._written |= flight.written
        return flight.step

    def complete(self, result: StepResult, trip_seconds: float | None = None) -> list[Outcome]:
        flight = self._in_flight.pop(result.id)
        if flight.step.stop_layer or not flight.sequences:
            return []
        outcomes: list[Outcome] = []
        drafting = 0.0
        for (sequence, lease), span, sample in zip(
            flight.sequences, flight.step.chunks, result.samples, strict=True
        ):
            if span.HasField("draft"):
                drafting += sample.draft_seconds
                self._speculation.record(sample)
            if not sequence.done and (
                item := self._settle(sequence, span, sample, sequence.page_generation == lease)
            ):
                outcomes.append((sequence, item))
        known = trip_seconds - drafting if flight.alone and trip_seconds is not None else None
        self._costs.record(len(flight.step.tokens), result.stage_seconds, known)
        return outcomes

    def fail_step(self, result: StepResult) -> list[Outcome]:
        """A step that a shard could not run is tried again, but no request may stop the ring for good."""
        outcomes = []
        for sequence, _ in self._in_flight[result.id].sequences:
            sequence.num_failed_steps += 1
            if sequence.num_failed_steps >= _MAX_FAILED_STEPS and not sequence.done:
                outcomes.append(self._fail(sequence, "StepFailed", result.error))
        return outcomes

    def abort_in_flight(self) -> None:
        """The ring is gone. Running a span again writes the same bits, so unconfirmed ones are resent."""
        rebuilding = any(flight.step.stop_layer for flight in self._in_flight.values())
        if any(flight.step.moved_pages for flight in self._in_flight.values()):
            self._kv_cache.forget_contents()  # the originals may be gone too
        self._in_flight.clear()
        self.pending_imports.clear()
        for sequence in [*self.running, *self.waiting]:
            sequence.num_scheduled_tokens, sequence.sampling_in_flight = sequence.num_computed_tokens, False
        if rebuilding:
            self.lose_layers(self._recompute.layers)

    def lose_layers(self, below: int) -> None:
        """Some layers below `below` have no KV. Call it with no step in flight."""
        self._kv_cache.preemptor.yield_to_streams()
        self.pages.clear_prefix_cache()
        for sequence in self.running:
            sequence.num_hashed_pages = 0
        self._recompute.begin(self.running, below)

    def take_written_pages(self, *, everything: bool = False) -> list[int]:
        """The pages in use or cached that a copy begun at the last call may have missed."""
        kept = {
            page
            for sequence in self.running
            for page in sequence.pages[: pages_for(sequence.num_scheduled_tokens)]
        }
        kept.update(self.pages.cached)
        written = kept if everything else kept & self._written
        self._written = {page for flight in self._in_flight.values() for page in flight.written}
        return sorted(written)

    def _add_spans(self, flight: ScheduledBatch) -> None:
        if stale := [sequence for sequence in self.running if sequence.stale_positions]:
            self._recompute.fill(
                flight, stale, self._room(flight, sum(s.num_computed_tokens for s in self.running))
            )
            self.recomputed_tokens += len(flight.step.tokens)
            if flight.sequences or any(sequence.stale_positions for sequence in stale):
                return
        if copies := self._kv_cache.admit(only_begun=not self.admitting):
            flight.move(copies)
        unread = [
            s for s in self.running if len(s.tokens) - s.num_computed_tokens > 1 and s.parked != "importing"
        ]
        unclaimed = (
            prefix_cache.without_duplicate_prefills(self.pages, self._prompt_turns.order(unread))
            if unread
            else []
        )
        prompts = [s for s in unclaimed if len(s.tokens) - s.num_scheduled_tokens > 1]
        decoding = [
            s
            for s in self.running
            if s.sampling_in_flight or (s.num_scheduled_tokens == len(s.tokens) - 1 and not s.parked)
        ]
        groups, places = self._costs.groups(len(decoding)), min(MAX_STEP_CHUNKS, self._step_tokens)
        # However many decode, prompts keep a quarter of the step.
        share = min(-(-len(decoding) // groups), places - places // 4 * bool(prompts))
        if sum(other.decodes for other in self._in_flight.values()) < groups:
            # A prompt that waits has a surer use for the time than a guess.
            self._add_decoding(flight, decoding, share, may_speculate=not (prompts or self.gentle))
        if prompts := [s for s in prompts if s.pages]:  # decoding may have preempted some
            room = self._room(flight, sum(len(s.tokens) - s.num_cached_tokens for s in prompts), share)
            room = min(room, self._step_tokens - len(flight.step.tokens))
            self._prompt_turns.charge(add_prefill_chunks(flight, prompts, room))

    def _room(self, flight: ScheduledBatch, prompt: int, beside: int = 0) -> int:
        """For a chunk of a prompt in this step, or 0 if the ring has enough to do."""
        chunk = _GENTLE_CHUNK_TOKENS if self.gentle else self._costs.chunk(prompt, self._step_tokens, beside)
        # More would keep decoding sequences waiting, or steps of full size would overrun the planned memory.
        most = (
            self._costs.stages
            if beside or 2 * chunk > self._step_tokens
            else self._costs.steps_in_flight(chunk)
        )
        # It rides with decoding sequences where it can, which spares a step.
        ahead = sum(other.prefills or not flight.decodes for other in self._in_flight.values())
        return chunk if ahead < most else 0

    def _add_decoding(
        self, flight: ScheduledBatch, decoding: list[Sequence], share: int, *, may_speculate: bool
    ) -> None:
        # The ones that waited longest have their turn first.
        chosen = sorted(
            (s for s in decoding if not s.sampling_in_flight and s.may_sample), key=lambda s: s.last_step_id
        )
        if len(chosen) > share:
            chosen = interleave(chosen)
        taken = 0
        while taken < min(share, len(chosen)):
            length = len(chosen[taken].tokens)
            if self._kv_cache.extend(chosen[taken], length) == length:
                taken += 1
            else:
                self._kv_cache.preemptor.preempt_one()
                # That may have been any of them, and then the next one takes its place.
                chosen, taken = [s for s in chosen if s.pages], 0
        del chosen[taken:]
        room = min(MAX_STEP_CHUNKS, self._step_tokens) - taken
        wagers = (
            self._speculation.decide(chosen, room, self._costs.trip, len(decoding)) if may_speculate else {}
        )
        for sequence in chosen:
            if wager := wagers.get(sequence):
                self._add_wager(flight, sequence, wager)
            else:
                flight.advance(sequence, 1)
        flight.decodes = bool(chosen)

    def _add_wager(self, flight: ScheduledBatch, sequence: Sequence, wager: SpeculationDecision) -> None:
        """No guess is worth a preemption."""
        length = len(sequence.tokens)
        count = self._kv_cache.extend(sequence, length + len(wager.guesses)) - length
        span = flight.advance(sequence, 1, wager.guesses[:count])
        if wager.draft:
            span.draft.count, span.draft.scope = wager.draft, prefix_cache.cache_scope(sequence)
            span.draft.history.extend(sequence.tokens)

    def _settle(
        self, sequence: Sequence, span: SequenceChunk, sample: Sample, has_pages: bool
    ) -> list[Token] | LayerlineError:
        guesses = span.draft_tokens
        if sample.error and guesses:  # perhaps only for a wrong one's sake
            sequence.num_scheduled_tokens, sequence.sampling_in_flight, sequence.speculation_disabled = (
                sequence.num_computed_tokens,
                False,
                True,
            )
            return []
        if sample.error:
            return self._fail(sequence, "NotFinite", sample.error)[1]
        end, new = span.position + span.length, []
        if sequence.logprob_state and (targets := len(span.scoring.targets)):
            after = end + (not span.HasField("sampling"))
            sequence.logprob_state.note(after - targets, sample.scores[:targets])
        if span.HasField("sampling"):
            new = self._append(sequence, [*guesses[: sample.accepted], sample.token], sample)
            end = len(sequence.tokens) - 1
            self.guessed_tokens += len(guesses)
            self.accepted_tokens += sample.accepted
        if has_pages:
            sequence.num_computed_tokens, sequence.num_scheduled_tokens = (
                end,
                max(sequence.num_scheduled_tokens, end),
            )
            self.recomputed_tokens += max(0, min(end, sequence.max_computed_tokens) - span.position)
            sequence.max_computed_tokens = max(sequence.max_computed_tokens, end)
            prefix_cache.cache_full_pages(self.pages, sequence)
            if new and span.position < sequence.num_prompt_tokens:
                self._kv_cache.reconsider()  # one that waits may fit now, by sharing this prompt's pages
        if new and new[-1].finish_reason:
            self.remove(sequence)
        return new

    def _append(self, sequence: Sequence, tokens: list[int], sample: Sample) -> list[Token]:
        sequence.sampling_in_flight, sequence.num_failed_steps, sequence.begun = False, 0, True
        self._speculation.learn(sequence, tokens, sample)
        if sequence.penalty_state:
            sequence.penalty_state.count(tokens)
        if sequence.grammar_state:
            sequence.grammar_state.masks = ()
        new, first = [], len(sequence.tokens) == sequence.num_prompt_tokens
        for token in tokens:
            sequence.tokens.append(token)
            stopped = token in self._stop_ids and not sequence.ignore_eos
            reason = "stop" if stopped else "length" if len(sequence.tokens) >= sequence.max_length else ""
            new.append(Token(token, reason, sample.logits, sequence.num_cached_tokens))
            if reason:
                break
        if card := sequence.logprob_state:
            scores = sample.scores[-len(tokens) :]
            new = [token._replace(score=score) for token, score in zip(new, scores, strict=False)]
            new[0] = new[0]._replace(prompt_scores=card.scores if first else ())
        return new

    def _fail(self, sequence: Sequence, reason: str, message: str) -> Outcome:
        self.remove(sequence)
        return sequence, LayerlineError(reason, message)
