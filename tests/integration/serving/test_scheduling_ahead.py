"""Holds tokens that are scheduled ahead, in sequence slots, to those of one shard that gets whole chunks."""

import asyncio
import contextlib
from unittest.mock import patch

import pytest

from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline_coordinator.scheduler.scheduler import Scheduler
from support.family_runs import CONTEXT, some_tokens, until
from support.pipelines import coordinating, switch, unfinished

# Draft tokens would make steps wait for each other whenever the machine's timings say so.
NO_DRAFTS = EngineOptions(guesses=0)
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}


def request(seed, length, alternatives=None, **sampling):
    return Generation(
        tokens=some_tokens(seed, length),
        max_tokens=36,
        sampling=Sampling(seed=seed, temperature=0.9, top_p=0.95, **sampling),
        alternatives=alternatives,
    )


REQUESTS = [
    request(0, 60),
    request(1, 1, **PENALTIES),
    request(2, 31, alternatives=3, logit_bias={7: 2.5}, **PENALTIES),
    request(3, 16, alternatives=0),
]
ALL_BUT_THE_NEXT_TURN, THE_NEXT_TURN = slice(-1), slice(-1, None)


async def complete(coordinator, request, salt, into):
    """Adds each token and its score to `into`, and returns how many tokens came from the prefix cache."""
    generation = Generation(revision=coordinator.served.model.revision, cache_salt=salt)
    generation.MergeFrom(request)
    async with asyncio.timeout(60):
        with contextlib.closing(coordinator.submit(generation)) as handle:
            while True:
                if token := await handle.next():
                    into.append((token.id, None if token.score is None else token.score.SerializeToString()))
                    if token.finish_reason:
                        return token.cached


async def undisturbed(plan):
    """Returns an end token, the requests and a next turn after that token, and each one's output alone."""
    with patch.object(Scheduler, "use_slots", lambda *_, **__: None):
        async with coordinating(plan, shortcuts=EngineOptions(guesses=0, prefixes=False)) as coordinator:
            outputs = [[] for _ in REQUESTS]
            coordinator.served.engine.scheduler._stop_ids = set()
            for each, output in zip(REQUESTS, outputs, strict=True):
                await complete(coordinator, each, "", output)
            everywhere = [token for output in outputs for token, _ in output]
            last = [token for token, _ in outputs[-1]]
            end = next(index for index in range(17, len(last) - 2) if everywhere.count(last[index]) == 1)
            coordinator.served.engine.scheduler._stop_ids = {last[end]}
            del outputs[-1][end + 1 :]
            next_turn = request(4, 0)
            next_turn.tokens.extend([*REQUESTS[-1].tokens, *last[: end + 1], 5, 6])
            outputs.append([])
            await complete(coordinator, next_turn, "", outputs[-1])
    return last[end], [*REQUESTS, next_turn], outputs


class Run:
    """Sends requests together, and counts the tokens that were scheduled ahead for them."""

    def __init__(self, coordinator, stop, requests, expected):
        self.coordinator, self.streams, self.num_ahead = coordinator, [], 0
        self.on_ahead = lambda: None
        self._requests, self._expected = requests, expected
        scheduler = coordinator.served.engine.scheduler
        scheduler._stop_ids, self._next_step, scheduler.next_step = {stop}, scheduler.next_step, self._watch

    def start(self, salt, which=ALL_BUT_THE_NEXT_TURN):
        """Returns a task that checks the outputs, and gives each request's cached tokens."""
        requests = self._requests[which]
        self.streams, self.num_ahead = [[] for _ in requests], 0

        async def check():
            pairs = zip(requests, self.streams, strict=True)
            cached = await asyncio.gather(*(complete(self.coordinator, r, salt, into) for r, into in pairs))
            assert self.streams == self._expected[which], salt
            assert self.num_ahead > sum(map(len, self.streams)) // 2, salt
            return cached

        return asyncio.create_task(check())

    def _watch(self):
        if (step := self._next_step()) and LAST_SAMPLED in step.tokens:
            self.num_ahead += step.tokens[:].count(LAST_SAMPLED)
            self.on_ahead()
        return step


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3", marks=pytest.mark.long), "gemma4", "qwen35"], indirect=True
)
async def test_scheduling_ahead_changes_no_token_whatever_happens(family, forked_shards, fork, monkeypatch):
    reference = await undisturbed(family.plan(forked_shards[:1], window_pages=0, mtp=False))
    monkeypatch.setenv("LAYERLINE_TEST_OVERLAP", "1")
    first, second = fork(), fork()

    def plan(shard, **sizes):
        return family.plan([shard.address], sequences=5, mtp=False, **sizes)

    async with coordinating(plan(first), shortcuts=NO_DRAFTS) as coordinator:
        run, engine = Run(coordinator, *reference), coordinator.served.engine
        await run.start("plain")
        # The chunk after the end token must have spoilt no cached page, and no checkpoint.
        assert await run.start("plain", THE_NEXT_TURN) == [2 * PAGE_TOKENS]

        cancelled = run.start("cancelled")
        run.on_ahead = lambda: run.num_ahead > 50 and cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        run.on_ahead = lambda: None
        await run.start("cancelled")

        await switch(coordinator, plan(first, pages=CONTEXT // PAGE_TOKENS), shortcuts=NO_DRAFTS)
        running = run.start("preempted")
        with unfinished(coordinator):  # They cannot all reach their last token in this pool.
            await until(lambda: any(sequence.page_generation for sequence in engine.handles))
        await running
        await switch(coordinator, plan(first), shortcuts=NO_DRAFTS)

        running = run.start("moved")
        with unfinished(coordinator, tokens=24):
            await until(lambda: all(run.streams))
            await switch(
                coordinator, plan(second), shortcuts=NO_DRAFTS, overlap=True, standbys=(plan(first),)
            )
        await running
        assert coordinator.describe().counters.copied_pages

        def kill():
            if run.num_ahead > 30:
                run.on_ahead = lambda: None
                second.kill()

        run.on_ahead = kill
        await run.start("killed")
        await until(lambda: coordinator.describe().counters.recoveries == 1)
    first.kill()
