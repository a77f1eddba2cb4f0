"""Continuous batching: which tokens go into the next step. Touches no tensor, socket or clock.

Every stage runs steps in the order sent, so a page may be given away while an earlier step still names it.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from itertools import groupby

from layerline.errors import LayerlineError
from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import MAX_STEP_CHUNKS, Sizing, pages_for
from layerline.protocol.proto.layerline_pb2 import Sample, SequenceChunk, Step, StepResult
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.manager import Residency
from layerline_coordinator.scheduler.fair_share import PromptTurns, interleave
from layerline_coordinator.scheduler.kv_recompute import Rebuilding
from layerline_coordinator.scheduler.scheduled_batch import Flight
from layerline_coordinator.scheduler.speculative_decoding import Speculation, Wager
from layerline_coordinator.scheduler.step_cost_model import Pace
from layerline_coordinator.sequence.draft_proposer import Guess
from layerline_coordinator.sequence.sequence import Sequence, Token

Outcome = tuple[Sequence, list[Token] | LayerlineError]
_GENTLE_CHUNK = 3
_MOST_FAILED_STEPS = 2


class Scheduler:
    def __init__(
        self, stop_ids: Collection[int], short_context: int | None = None, *, has_draft: bool = False
    ) -> None:
        self._residency = Residency()
        self.pages, self.running = self._residency.pages, self._residency.running
        self.waiting = self._residency.waiting
        self.admitting = True  # or else only those that have begun
        self.gentle = False  # prompts go in tiny chunks, so as not to hold up another ring on the same shards
        self.recomputed_tokens = self.cached_tokens = self.guessed_tokens = self.accepted_tokens = 0
        self._reuse = True
        self._stop_ids = stop_ids
        self._short_context = short_context
        self._step_tokens = self._context = 1
        self._pace = Pace(1)
        self._speculation = Speculation(has_draft=has_draft)
        self._rebuilding = Rebuilding()
        self._prompt_turns = PromptTurns()
        self._flights: dict[int, Flight] = {}
        self._moves: dict[int, int] = {}  # of pages, for the next step
        self.placing: deque[tuple[Sequence, int, int, range, bytes]] = deque()
        self._last_id = 0
        self._written: set[int] = set()

    @property
    def in_flight(self) -> Mapping[int, Flight]:
        return self._flights

    def allow(self, shortcuts: EngineOptions) -> None:
        self._speculation.shortcuts, self._reuse = shortcuts, shortcuts.prefixes
        if not shortcuts.prefixes:
            self.pages.forget_names()
            for sequence in [*self.running, *self.waiting]:
                sequence.reuse = False

    def report_admissions(self, to: Callable[[Sequence], object]) -> None:
        self._residency.on_admission = to

    def limit_batch(self, sequences: int | None, tokens: int | None) -> None:
        self._residency.limit_batch(sequences, tokens)

    def foresee(self, sequence: Sequence) -> tuple[Guess, int]:
        return self._speculation.foresee(sequence)

    def place(self, sequence: Sequence, layer: int, positions: range, data: bytes) -> None:
        """In a step, so that it cannot land after its pages have gone to another."""
        self.placing.append((sequence, sequence.lease, layer, positions, data))

    def add(self, sequence: Sequence) -> None:
        sequence.reuse &= self._reuse
        self._residency.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not sequence.done:
            sequence.done = True
            self.cached_tokens += sequence.cached
            self._residency.remove(sequence)

    def configure(self, sizing: Sizing, stages: int, *, sending: bool = False) -> list[Outcome]:
        """If `sending`, the next step goes out at once, and reaches the shards before their pools shrink."""
        short = self._short_context
        rope_changes = short is not None and (self._context > short) != (sizing.context > short)
        self._step_tokens, self._context = sizing.step_tokens, sizing.context
        if stages != self._pace.stages:
            self._pace = Pace(stages)
        outcomes: list[Outcome] = []
        for sequence in [*self.running, *self.waiting]:
            sequence.end = min(sequence.end, sizing.context)
            if len(sequence.tokens) >= sequence.end:
                outcomes.append(self._fail(sequence, "ContextShrank", "the context became too small for it"))
        if rope_changes:
            self._residency.forget_contents()
        if moves := self._residency.resize(sizing.pages, may_move=sending):
            self._moves = moves
            self._rebuilding.forget_pages()
        return outcomes

    def next_step(self) -> Step | None:
        if len(self._flights) >= self._pace.most_flights and not self._moves:
            return None
        flight = Flight(Step(id=self._last_id + 1, context=self._context), alone=not self._flights)
        if self._moves:
            flight.move(self._moves)
            self._moves = {}
        elif self.placing:
            sequence, lease, layer, positions, data = self.placing.popleft()
            if sequence.lease != lease:
                return self.next_step()
            flight.place(sequence, layer, positions, data)
        elif self.running or self.waiting:
            self._add_spans(flight)
        else:
            flight.step.free_pages.extend(self.pages.take_touched())
        if not flight.written and not flight.step.free_pages:
            return None
        self._last_id = flight.step.id
        self._flights[flight.step.id] = flight
        self._written |= flight.written
        return flight.step

    def complete(self, result: StepResult, trip_seconds: float | None = None) -> list[Outcome]:
        flight = self._flights.pop(result.id)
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
            if not sequence.done and (item := self._settle(sequence, span, sample, sequence.lease == lease)):
                outcomes.append((sequence, item))
        known = trip_seconds - drafting if flight.alone and trip_seconds is not None else None
        self._pace.record(len(flight.step.tokens), result.stage_seconds, known)
        return outcomes

    def blame(self, result: StepResult) -> list[Outcome]:
        """A step that a shard could not run is tried again, but no request may stop the ring for good."""
        outcomes = []
        for sequence, _ in self._flights[result.id].sequences:
            sequence.failed_steps += 1
            if sequence.failed_steps >= _MOST_FAILED_STEPS and not sequence.done:
                outcomes.append(self._fail(sequence, "StepFailed", result.error))
        return outcomes

    def forget_flights(self) -> None:
        """The ring is gone. Running a span again writes the same bits, so unconfirmed ones are resent."""
        rebuilding = any(flight.step.stop_layer for flight in self._flights.values())
        if any(flight.step.moved_pages for flight in self._flights.values()):
            self._residency.forget_contents()  # the originals may be gone too
        self._flights.clear()
        self.placing.clear()
        for sequence in [*self.running, *self.waiting]:
            sequence.sent, sequence.sampling_in_flight = sequence.confirmed, False
        if rebuilding:
            self.lose_layers(self._rebuilding.layers)

    def lose_layers(self, below: int) -> None:
        """Some layers below `below` have no KV. Call it with no step in flight."""
        self._residency.yield_to_streams()
        self.pages.forget_names()
        for sequence in self.running:
            sequence.offered = 0
        self._rebuilding.begin(self.running, below)

    def take_written(self, *, everything: bool = False) -> list[int]:
        """The pages in use or cached that a copy begun at the last call may have missed."""
        kept = {page for sequence in self.running for page in sequence.pages[: pages_for(sequence.sent)]}
        kept.update(self.pages.cached)
        written = kept if everything else kept & self._written
        self._written = {page for flight in self._flights.values() for page in flight.written}
        return sorted(written)

    def _add_spans(self, flight: Flight) -> None:
        if stale := [sequence for sequence in self.running if sequence.stale]:
            self._rebuilding.fill(flight, stale, self._room(flight, sum(s.confirmed for s in self.running)))
            self.recomputed_tokens += len(flight.step.tokens)
            if flight.sequences or any(sequence.stale for sequence in stale):
                return
        if copies := self._residency.admit(only_begun=not self.admitting):
            flight.move(copies)
        unread = [s for s in self.running if len(s.tokens) - s.confirmed > 1 and s.parked != "importing"]
        unclaimed = prefix_cache.unclaimed(self.pages, self._prompt_turns.order(unread)) if unread else []
        prompts = [s for s in unclaimed if len(s.tokens) - s.sent > 1]
        decoding = [
            s for s in self.running if s.sampling_in_flight or (s.sent == len(s.tokens) - 1 and not s.parked)
        ]
        groups, places = self._pace.groups(len(decoding)), min(MAX_STEP_CHUNKS, self._step_tokens)
        # However many decode, prompts keep a quarter of the step.
        share = min(-(-len(decoding) // groups), places - places // 4 * bool(prompts))
        if sum(other.decodes for other in self._flights.values()) < groups:
            # A prompt that waits has a surer use for the time than a guess.
            self._add_decoding(flight, decoding, share, may_guess=not (prompts or self.gentle))
        if prompts := [s for s in prompts if s.pages]:  # decoding may have preempted some
            room = self._room(flight, sum(len(s.tokens) - s.cached for s in prompts), share)
            room = min(room, self._step_tokens - len(flight.step.tokens))
            self._prompt_turns.charge(_add_chunks(flight, prompts, room))

    def _room(self, flight: Flight, prompt: int, beside: int = 0) -> int:
        """For a chunk of a prompt in this step, or 0 if the ring has enough to do."""
        chunk = _GENTLE_CHUNK if self.gentle else self._pace.chunk(prompt, self._step_tokens, beside)
        # More would keep decoding sequences waiting, or steps of full size would overrun the planned memory.
        most = self._pace.stages if beside or 2 * chunk > self._step_tokens else self._pace.flights(chunk)
        # It rides with decoding sequences where it can, which spares a step.
        ahead = sum(other.prefills or not flight.decodes for other in self._flights.values())
        return chunk if ahead < most else 0

    def _add_decoding(self, flight: Flight, decoding: list[Sequence], share: int, *, may_guess: bool) -> None:
        # The ones that waited longest have their turn first.
        chosen = sorted(
            (s for s in decoding if not s.sampling_in_flight and s.may_sample), key=lambda s: s.last_step
        )
        if len(chosen) > share:
            chosen = interleave(chosen)
        taken = 0
        while taken < min(share, len(chosen)):
            length = len(chosen[taken].tokens)
            if self._residency.extend(chosen[taken], length) == length:
                taken += 1
            else:
                self._residency.preempt_one()
                # That may have been any of them, and then the next one takes its place.
                chosen, taken = [s for s in chosen if s.pages], 0
        del chosen[taken:]
        room = min(MAX_STEP_CHUNKS, self._step_tokens) - taken
        wagers = self._speculation.wagers(chosen, room, self._pace.trip, len(decoding)) if may_guess else {}
        for sequence in chosen:
            if wager := wagers.get(sequence):
                self._add_wager(flight, sequence, wager)
            else:
                flight.advance(sequence, 1)
        flight.decodes = bool(chosen)

    def _add_wager(self, flight: Flight, sequence: Sequence, wager: Wager) -> None:
        """No guess is worth a preemption."""
        length = len(sequence.tokens)
        count = self._residency.extend(sequence, length + len(wager.guesses)) - length
        span = flight.advance(sequence, 1, wager.guesses[:count])
        if wager.draft:
            span.draft.count, span.draft.scope = wager.draft, prefix_cache.scope_of(sequence)
            span.draft.history.extend(sequence.tokens)

    def _settle(
        self, sequence: Sequence, span: SequenceChunk, sample: Sample, has_pages: bool
    ) -> list[Token] | LayerlineError:
        guesses = span.draft_tokens
        if sample.error and guesses:  # perhaps only for a wrong one's sake
            sequence.sent, sequence.sampling_in_flight, sequence.cautious = sequence.confirmed, False, True
            return []
        if sample.error:
            return self._fail(sequence, "NotFinite", sample.error)[1]
        end, new = span.position + span.length, []
        if sequence.scorecard and (targets := len(span.scoring.targets)):
            after = end + (not span.HasField("sampling"))
            sequence.scorecard.note(after - targets, sample.scores[:targets])
        if span.HasField("sampling"):
            new = self._append(sequence, [*guesses[: sample.accepted], sample.token], sample)
            end = len(sequence.tokens) - 1
            self.guessed_tokens += len(guesses)
            self.accepted_tokens += sample.accepted
        if has_pages:
            sequence.confirmed, sequence.sent = end, max(sequence.sent, end)
            self.recomputed_tokens += max(0, min(end, sequence.farthest) - span.position)
            sequence.farthest = max(sequence.farthest, end)
            prefix_cache.offer(self.pages, sequence)
            if new and span.position < sequence.prompt_length:
                self._residency.reconsider()  # one that waits may fit now, by sharing this prompt's pages
        if new and new[-1].finish_reason:
            self.remove(sequence)
        return new

    def _append(self, sequence: Sequence, tokens: list[int], sample: Sample) -> list[Token]:
        sequence.sampling_in_flight, sequence.failed_steps, sequence.begun = False, 0, True
        self._speculation.learn(sequence, tokens, sample)
        if sequence.tally:
            sequence.tally.count(tokens)
        if sequence.guide:
            sequence.guide.masks = ()
        new, first = [], len(sequence.tokens) == sequence.prompt_length
        for token in tokens:
            sequence.tokens.append(token)
            stopped = token in self._stop_ids and not sequence.ignore_eos
            reason = "stop" if stopped else "length" if len(sequence.tokens) >= sequence.end else ""
            new.append(Token(token, reason, sample.logits, sequence.cached))
            if reason:
                break
        if card := sequence.scorecard:
            scores = sample.scores[-len(tokens) :]
            new = [token._replace(score=score) for token, score in zip(new, scores, strict=False)]
            new[0] = new[0]._replace(prompt_scores=card.scores if first else ())
        return new

    def _fail(self, sequence: Sequence, reason: str, message: str) -> Outcome:
        self.remove(sequence)
        return sequence, LayerlineError(reason, message)


def _add_chunks(flight: Flight, prompts: list[Sequence], room: int) -> Counter[Sequence]:
    """Fills the room from the prompts in their order, and returns the length of each chunk.

    Half of what a key gets goes first to its prompt that is nearest to its end, or a long one would hold up
    all of them.
    """
    lengths: Counter[Sequence] = Counter()
    for _, group in groupby(prompts, key=lambda sequence: sequence.client):
        own = list(group)
        nearest = min(own, key=lambda sequence: len(sequence.tokens) - sequence.sent)
        for sequence, most in [(nearest, room // 2), *((sequence, room) for sequence in own)]:
            length = min(most, room, sequence.sendable - lengths[sequence])
            if length and (sequence in lengths or len(lengths) < flight.places):
                lengths[sequence] += length
                room -= length
    for index, (sequence, length) in enumerate(lengths.items(), 1):
        if sequence.scorecard and (missing := sequence.scorecard.missing):
            rows = flight.places - (len(lengths) - index)
            length = min(length, max(0, missing.start - 1 - sequence.sent) + rows)
        flight.advance(sequence, length)
    flight.prefills = bool(lengths)
    return lengths
