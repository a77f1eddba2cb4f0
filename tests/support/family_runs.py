"""Requests that a tiny model of any family can run, and a pipeline that shows what happened to them."""

import asyncio
import contextlib
import random
from typing import NamedTuple

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import MAX_PENDING_TOKENS
from layerline.protocol.pool_sizes import window_pool_pages
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision
from support.pipelines import plan_for
from support.runtime import architecture_of

CONTEXT = 160


class Request(NamedTuple):
    seed: int  # It also tells the requests apart.
    prompt: tuple
    count: int


def some_tokens(seed, count):
    return tuple(random.Random(seed).choices(range(3, 250), k=count))


REQUESTS = [Request(seed, some_tokens(seed, length), 24) for seed, length in enumerate([76, 1, 29])]


class Family:
    """One family's file, and the plans that it can run under."""

    def __init__(self, path, location):
        self.location, self.architecture = location, architecture_of(path)
        caches = self.architecture.caches.values()
        self.window = max(cache.window for cache in caches)
        self.recurrent = any(cache.group is CacheGroup.STATE for cache in caches)

    def cuts(self, stages):
        """Returns where the stages start and end, as evenly as layers that share a cache allow."""
        blocks = self.architecture.blocks
        shared = [(block.kv_source, i) for i, block in enumerate(blocks) if block.kv_source is not None]
        allowed = [cut for cut in range(1, len(blocks)) if not any(a < cut <= b for a, b in shared)]
        inner = [allowed[len(allowed) * stage // stages] for stage in range(1, stages)]
        assert len(set(inner)) == stages - 1, "the tiny model needs more layers"
        return [0, *inner, len(blocks)]

    def plan(self, stages, *, step_tokens=32, sequences=3, location=None, **sizes):
        """The window pool has room for so many `sequences`, but not for all of their positions."""
        window_pages = self.window and window_pool_pages(self.window, step_tokens, sequences)
        mtp = self.architecture.mtp is not None
        sizes = {"context": CONTEXT, "pages": 64, "window_pages": window_pages, "mtp": mtp} | sizes
        cuts = self.cuts(len(stages))
        return plan_for(location or self.location, stages, cuts, step_tokens=step_tokens, **sizes)


async def complete(coordinator, request, salt=None, into=None, *, logits=True):
    """Returns each new token with its score and its logits. Only a request with a salt uses the cache.

    Asking for logits rules out draft tokens. The score of 20 alternatives still depends on every logit.
    """
    generation = Generation(
        revision=coordinator.served.model.revision,
        tokens=request.prompt,
        max_tokens=request.count,
        ignore_eos=True,
        sampling=Sampling(seed=request.seed, temperature=0.9, top_p=1, return_logits=logits),
        alternatives=20,
        no_reuse=salt is None,
        cache_salt=salt,
    )
    results = [] if into is None else into
    async with asyncio.timeout(60):
        with contextlib.closing(coordinator.submit(generation)) as handle:
            while len(results) < request.count:
                if token := await handle.next():
                    results.append((token.id, token.score.SerializeToString(), token.logits))
    return results


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class WatchedPipeline:
    """Compares a coordinator's completions with `expected`, and keeps the steps of the latest ones.

    Whether speculation pays depends on timings, so the draft tokens are scripted here instead. They are the
    expected tokens, of which every other run has a wrong one. Any MTP head still runs, and is ignored.
    """

    def __init__(self, coordinator, expected):
        self.coordinator, self.expected = coordinator, expected
        self.steps, self.streams, self.on_step = [], [], lambda: None
        self._counters = coordinator.describe().counters
        scheduler = coordinator.served.engine.scheduler
        self._next_step, scheduler.next_step = scheduler.next_step, self._watched_step
        scheduler._speculation.decide = self._scripted_drafts

    @property
    def chunks(self):
        return [chunk for step in self.steps for chunk in step.chunks]

    def counted(self, counter):
        """Returns how much a counter has risen since the latest requests began."""
        return getattr(self.coordinator.describe().counters, counter) - getattr(self._counters, counter)

    def check(self, requests, salt, *, speculating=lambda request: request.seed % 2):
        """Starts the requests together, and returns a task that fails unless they give the expected bits."""

        async def check_one(request, stream):
            logits = not speculating(request)
            actual = await complete(self.coordinator, request, salt, stream, logits=logits)
            expected = [(*token[:2], token[2] if logits else b"") for token in self.expected[request]]
            wrong = [i for i, (a, b) in enumerate(zip(actual, expected, strict=True)) if a != b]
            assert not wrong, f"in {salt!r}, request {request.seed} differs from its token {wrong[0]} on"

        self.steps, self.streams = [], [[] for _ in requests]
        self._counters = self.coordinator.describe().counters
        return asyncio.gather(*map(check_one, requests, self.streams))

    def _watched_step(self):
        if step := self._next_step():
            self.steps.append(step)
            self.on_step()
        return step

    def _scripted_drafts(self, sequences, room, *_, **__):
        decisions = {}
        for sequence in (s for s in sequences if s.may_speculate and room > 0):
            (request,) = (request for request in self.expected if request.seed == sequence.sampling.seed)
            rng, done = random.Random(len(sequence.tokens)), len(sequence.tokens) - len(request.prompt)
            count = min(rng.randint(0, MAX_PENDING_TOKENS), room)
            tokens = [token for token, *_ in self.expected[request][done:-1][:count]]
            if tokens and rng.random() < 0.5:
                tokens[rng.randrange(len(tokens))] ^= 1
            decisions[sequence] = SpeculationDecision(tokens, 2, needs_history=False)
            room -= len(tokens)
        return decisions
