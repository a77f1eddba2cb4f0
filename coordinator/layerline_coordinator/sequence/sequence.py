"""One request as the scheduler sees it: tokens, parameters and a seed."""

import os
from collections.abc import Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from layerline.protocol.proto.layerline_pb2 import Generation, Sampling, Score
from layerline_coordinator.sequence.draft_proposer import DraftProposer
from layerline_coordinator.sequence.sampling_state import GrammarState, LogprobState, PenaltyState
from layerline_coordinator.telemetry.request_trace import RequestTrace


class Token(NamedTuple):
    id: int
    finish_reason: str = ""  # "stop" for an end token, "length" at a limit
    logits: bytes = b""
    cached: int = 0  # how much of the request's prompt came from the prefix cache
    score: Score | None = None
    prompt_scores: Items[Score] = ()  # with the first token


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    max_length: int  # the length at which it stops
    sampling: Sampling
    ignore_eos: bool
    begun: bool = False  # it has yielded a token, so only this revision can finish it
    uses_prefix_cache: bool = True  # it takes pages from the prefix cache, and leaves its own there
    num_prompt_tokens: int = 0
    penalty_state: PenaltyState | None = None
    grammar_state: GrammarState | None = None
    logprob_state: LogprobState | None = None
    trace: RequestTrace | None = None  # if its request is traced
    # It only holds pages, for all of its tokens but the last, while a saved state is written or read.
    parked: Literal["", "exporting", "importing"] = ""
    client: str = ""  # an opaque id of its API key
    cache_salt: str = ""
    request_id: int = 0  # shared by the choices of one HTTP request, unless 0
    for_all_clients: bool = False  # an import whose pages every key may use

    pages: list[int] = field(default_factory=list)
    # Always confirmed <= sent <= len(tokens): positions whose KV is known to be written, and on their way.
    num_computed_tokens: int = 0
    num_scheduled_tokens: int = 0
    max_computed_tokens: int = 0  # the most that was ever confirmed
    stale_positions: range = range(0)  # positions whose lost KV is still to be sent for rebuilding
    page_generation: int = 0  # rises when its pages are taken away, which outdates its steps in flight
    sampling_in_flight: bool = False
    last_step_id: int = 0
    num_failed_steps: int = 0
    done: bool = False
    waiting_since: float = 0.0  # for admission, and then for each token
    prefill_turn: int = 0  # its place among its key's prompts, once it is its request's next
    num_overtaken_pages: int = 0  # those that later sequences were admitted with while it was next

    # By whose cache they are for: a client's, or with None that of all. See `prefixes`.
    prefix_hashes: dict[str | None, list[bytes]] = field(default_factory=dict)
    num_hashed_pages: int = 0  # how many of its pages the prefix cache knows of
    num_cached_tokens: int = 0  # tokens that came from there
    proposer: DraftProposer = field(default_factory=DraftProposer)
    speculation_disabled: bool = False  # a step with its guesses went wrong

    @cached_property
    def request(self) -> Hashable:
        """Equal for the choices of one request."""
        return f"{self.request_id} {self.client}" if self.request_id else object()

    @cached_property
    def private_scope(self) -> bytes:
        """Stands for a cache that no other sequence shares."""
        return os.urandom(16)

    @property
    def may_speculate(self) -> bool:
        # A step returns only the last of its logits.
        return not (self.speculation_disabled or self.sampling.return_logits)

    @property
    def may_sample(self) -> bool:
        return not (
            self.sampling_in_flight or self.parked or (self.grammar_state and not self.grammar_state.masks)
        )

    @property
    def may_skip_cached(self) -> bool:
        """Whether the prefix cache may spare it tokens."""
        return self.uses_prefix_cache and not (self.logprob_state and self.logprob_state.missing)

    @property
    def num_schedulable_tokens(self) -> int:
        """How many more tokens a step may take now."""
        return len(self.tokens) - self.num_scheduled_tokens - (not self.may_sample)

    @classmethod
    def of(cls, request: Generation, trace: RequestTrace | None = None) -> "Sequence":
        tokens, sampling = list(request.tokens), request.sampling
        prompt_length = len(tokens) - request.answered
        sequence = cls(
            tokens,
            len(tokens) + request.max_tokens,
            sampling,
            request.ignore_eos,
            request.begun,
            not request.no_reuse,
            prompt_length,
            trace=trace,
            client=request.client,
            cache_salt=request.cache_salt,
            request_id=request.request_id,
        )
        if sampling.repetition_penalty or sampling.frequency_penalty or sampling.presence_penalty:
            sequence.penalty_state = PenaltyState(
                tokens[:prompt_length] if sampling.repetition_penalty else ()
            )
            sequence.penalty_state.count(tokens[prompt_length:])
        if request.grammar:
            sequence.grammar_state = GrammarState(request.grammar)
        if request.HasField("alternatives"):
            wanted = range(request.score_from or prompt_length, prompt_length)
            sequence.logprob_state = LogprobState(request.alternatives, wanted)
        return sequence

    def remaining_request(self, revision: str) -> Generation:
        """The request that yields the same tokens from here on."""
        card, answered = self.logprob_state, len(self.tokens) - self.num_prompt_tokens
        return Generation(
            revision=revision,
            tokens=self.tokens,
            max_tokens=self.max_length - len(self.tokens),
            ignore_eos=self.ignore_eos,
            sampling=self.sampling,
            begun=self.begun,
            no_reuse=not self.uses_prefix_cache,
            answered=answered,
            grammar=self.grammar_state.grammar if self.grammar_state else "",
            alternatives=card.alternatives if card else None,
            score_from=card.wanted.start if card and not answered else 0,
            trace=self.trace.headers if self.trace else None,
            client=self.client,
            cache_salt=self.cache_salt,
            request_id=self.request_id,
        )
