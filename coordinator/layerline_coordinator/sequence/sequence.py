"""Defines a sequence, which is one prompt with one completion as the scheduler sees it."""

import os
from collections.abc import Container, Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from layerline.protocol.proto.layerline_pb2 import Generation, Sample, Sampling, Score
from layerline_coordinator.sequence.draft_proposer import DraftProposer
from layerline_coordinator.sequence.sampling_state import GrammarState, LogprobState, PenaltyState
from layerline_coordinator.sequence.slot import SequenceSlot
from layerline_coordinator.telemetry.request_trace import RequestTrace


class Token(NamedTuple):
    """Holds one output token, with whatever else its request wants to know about it."""

    id: int
    finish_reason: str = ""  # It is "stop" for an end token, and "length" at a limit.
    logits: bytes = b""
    cached: int = 0  # This many tokens of the prompt came from the prefix cache.
    score: Score | None = None
    prompt_scores: Items[Score] = ()  # Only the first output token carries these.


class Awaited(NamedTuple):
    """Names a sequence, with its `page_generation`, that is computing a prompt's start up to `position`."""

    sequence: "Sequence"
    page_generation: int
    position: int


@dataclass(eq=False, slots=True)
class Sequence:
    """Holds a sequence's tokens, its sampling parameters and seed, and its progress through the scheduler.

    The fields up to `pages` describe the request. The rest are the bookkeeping of the scheduler and the KV
    cache.
    """

    tokens: list[int]
    max_length: int  # The sequence stops when `tokens` has this length.
    sampling: Sampling
    ignore_eos: bool
    begun: bool = False  # It has yielded a token or was handed over, so only this revision can finish it.
    uses_prefix_cache: bool = True  # It takes pages from the prefix cache, and leaves its own there.
    num_prompt_tokens: int = 0
    penalty_state: PenaltyState | None = None
    grammar_state: GrammarState | None = None
    logprob_state: LogprobState | None = None
    trace: RequestTrace | None = None
    # A parked sequence samples nothing. It only holds pages, for all of its tokens but the last, while a
    # saved conversation is written or read.
    parked: Literal["", "exporting", "importing"] = ""
    client: str = ""  # It is an opaque id of the request's API key.
    cache_salt: str = ""
    request_id: int = 0  # The choices of one HTTP request share it, unless it is 0.
    for_all_clients: bool = False  # It is an import whose pages every client may use.

    pages: list[int] = field(default_factory=list)  # These are in the full group. The others keep their own.
    slot: SequenceSlot | None = None
    # The KV of computed tokens is known to be written. Scheduled tokens include those in flight, so
    # num_computed_tokens <= num_scheduled_tokens <= len(tokens), but for a token that is scheduled ahead.
    num_computed_tokens: int = 0
    num_scheduled_tokens: int = 0
    max_computed_tokens: int = 0  # Unlike `num_computed_tokens`, it survives a preemption.
    stale_positions: range = range(0)  # Their KV was lost, and no step has yet been sent to recompute it.
    page_generation: int = 0  # It rises when the pages are taken away, which outdates the chunks in flight.
    num_samples_in_flight: int = 0  # It is 2 if a token is scheduled ahead.
    last_step_id: int = 0
    num_failed_steps: int = 0
    done: bool = False
    waiting_since: float = 0.0  # It marks the start of the wait for admission, and later for each token.
    prefill_turn: int = 0  # It orders a client's prompts, and is set once this is its request's next prompt.
    # Later sequences were admitted with this many pages while this one was next.
    num_overtaken_pages: int = 0

    # The key is the client whose cache the hashes are for, or None for the cache of all clients.
    prefix_hashes: dict[str | None, list[bytes]] = field(default_factory=dict)
    num_hashed_pages: int = 0
    num_cached_tokens: int = 0
    # Later requests are likely to branch off at these positions, so its window and state there are kept.
    resume_points: set[int] = field(default_factory=set)
    awaited: Awaited | None = None
    proposer: DraftProposer = field(default_factory=DraftProposer)
    speculation_disabled: bool = False  # A step with its draft tokens went wrong.
    _request: Hashable = field(default=None, init=False)
    _private_scope: bytes = field(default=b"", init=False)

    @property
    def request(self) -> Hashable:
        """A value that is equal for the choices of one request, and for no other sequences."""
        if self._request is None:
            self._request = f"{self.request_id} {self.client}" if self.request_id else object()
        return self._request

    @property
    def private_scope(self) -> bytes:
        """Random bytes, which stand for a cache that no other sequence shares."""
        self._private_scope = self._private_scope or os.urandom(16)
        return self._private_scope

    @property
    def may_speculate(self) -> bool:
        # A step returns only the last of a chunk's logits, so a request for logits rules out draft tokens.
        return not (self.speculation_disabled or self.sampling.return_logits)

    @property
    def is_decoding(self) -> bool:
        """Whether a running sequence has nothing left to schedule but its newest token."""
        is_ready = self.num_scheduled_tokens == len(self.tokens) - 1 and not self.parked
        return is_ready or self.num_samples_in_flight > 0

    @property
    def may_sample(self) -> bool:
        """Whether a step may ask for the sequence's next token now."""
        return not (
            self.num_samples_in_flight or self.parked or (self.grammar_state and not self.grammar_state.masks)
        )

    @property
    def may_run_ahead(self) -> bool:
        """Whether a step may ask for the token after the one that a step in flight is sampling."""
        return bool(self.slot and self.slot.feeds_itself and len(self.tokens) + 1 < self.max_length)

    @property
    def may_skip_cached(self) -> bool:
        """Whether the prefix cache may spare it tokens. A prompt that is to be scored must be computed."""
        return self.uses_prefix_cache and not (self.logprob_state and self.logprob_state.missing)

    @property
    def num_schedulable_tokens(self) -> int:
        """How many more tokens a step may take now. The last waits until the sequence may sample."""
        return len(self.tokens) - self.num_scheduled_tokens - (not self.may_sample)

    @classmethod
    def of(cls, request: Generation, trace: RequestTrace | None = None) -> "Sequence":
        """Makes the sequence for a new request, or for one that a predecessor has handed over."""
        tokens, sampling = list(request.tokens), request.sampling
        num_prompt_tokens = len(tokens) - request.answered
        sequence = cls(
            tokens,
            len(tokens) + request.max_tokens,
            sampling,
            request.ignore_eos,
            request.begun,
            not request.no_reuse,
            num_prompt_tokens,
            trace=trace,
            client=request.client,
            cache_salt=request.cache_salt,
            request_id=request.request_id,
        )
        if sampling.repetition_penalty or sampling.frequency_penalty or sampling.presence_penalty:
            sequence.penalty_state = PenaltyState(
                tokens[:num_prompt_tokens] if sampling.repetition_penalty else ()
            )
            sequence.penalty_state.count(tokens[num_prompt_tokens:])
        if request.grammar:
            sequence.grammar_state = GrammarState(request.grammar)
        if request.HasField("alternatives"):
            wanted = range(request.score_from or num_prompt_tokens, num_prompt_tokens)
            sequence.logprob_state = LogprobState(request.alternatives, wanted)
        return sequence

    def outdate_pages(self, index: int) -> None:
        """Has the next chunk bring the pages from that index on. Call it when one of them is replaced."""
        if slot := self.slot:
            slot.outdated_from = index if slot.outdated_from is None else min(index, slot.outdated_from)

    def append(self, tokens: list[int], sample: Sample, stop_ids: Container[int]) -> list[Token]:
        """Appends sampled tokens, up to an end token or the length limit, and returns them."""
        self.num_samples_in_flight -= 1
        self.num_failed_steps, self.begun = 0, True
        if self.penalty_state:
            self.penalty_state.count(tokens)
        if self.grammar_state:
            self.grammar_state.masks = ()
        new, first = [], len(self.tokens) == self.num_prompt_tokens
        for token in tokens:
            self.tokens.append(token)
            stopped = token in stop_ids and not self.ignore_eos
            reason = "stop" if stopped else "length" if len(self.tokens) >= self.max_length else ""
            new.append(Token(token, reason, sample.logits, self.num_cached_tokens))
            if reason:
                break
        if logprobs := self.logprob_state:
            scores = sample.scores[-len(tokens) :]
            new = [token._replace(score=score) for token, score in zip(new, scores, strict=False)]
            new[0] = new[0]._replace(prompt_scores=logprobs.scores if first else ())
        return new

    def remaining_request(self, revision: str) -> Generation:
        """Returns the request that yields the same tokens from here on, for a hand-over."""
        logprobs, num_output_tokens = self.logprob_state, len(self.tokens) - self.num_prompt_tokens
        return Generation(
            revision=revision,
            tokens=self.tokens,
            max_tokens=self.max_length - len(self.tokens),
            ignore_eos=self.ignore_eos,
            sampling=self.sampling,
            begun=self.begun,
            no_reuse=not self.uses_prefix_cache,
            answered=num_output_tokens,
            grammar=self.grammar_state.grammar if self.grammar_state else "",
            alternatives=logprobs.alternatives if logprobs else None,
            score_from=logprobs.wanted.start if logprobs and not num_output_tokens else 0,
            trace=self.trace.headers if self.trace else None,
            client=self.client,
            cache_salt=self.cache_salt,
            request_id=self.request_id,
        )
