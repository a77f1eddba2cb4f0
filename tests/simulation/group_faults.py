"""From a seed, this runs the scheduler alone on a model with several cache groups, in tiny pools."""

import random
from collections import Counter

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.pool_sizes import window_pool_pages
from simulation.fakes import model
from simulation.scheduler_harness import CONTEXT, SHARD_KINDS, TEXT, SchedulerHarness

_MAX_PROMPT_TOKENS, _MAX_OUTPUT_TOKENS, _LEAST_PAGES = 200, 40, 15


def run_group_faults(seed):
    """Checks every token, and that every page comes back. Returns how often each mechanism was at work."""
    try:
        return _Run(seed).play()
    except Exception as error:
        error.add_note(f"run it again with LAYERLINE_SIMULATION_SEED={seed}")
        raise


class _Run:
    """Sends requests that share their starts or continue others, with one random event after another."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        kind, window = list(model.KINDS)[1 + seed % 3], rng.choice([1, 5, 17, 18, 40])
        self._profile = model.profile(4, CONTEXT, 1, kind=kind, window=window)
        self._step_tokens = rng.choice([3, 20, 64, 64])
        pages, *pools = self._draw_pools()
        self._harness = SchedulerHarness(
            pages,
            rng.randint(1, 3),
            self._step_tokens,
            seed % 2,
            model.ModelVersion(0, self._profile),
            pools,
            SHARD_KINDS[seed // 3 % 3],
        )
        if seed % 4 == 2:
            self._harness.draft_eagerly(random.Random(seed))
        self._scheduler, self._sequences, self._seen = self._harness.scheduler, [], Counter()

    def play(self):
        harness, scheduler, rng = self._harness, self._scheduler, self._rng
        # In a calm run most requests end before the next comes, so there is more speculation and reuse.
        calm = rng.choice([1, 4])
        for _ in range(200):
            event = rng.random() * calm
            if event < 0.1:
                self._submit()
            elif event < 0.11 and scheduler.running:
                scheduler.remove(rng.choice(scheduler.running))
            elif event < 0.14:
                self._resize()
            elif event < 0.16:
                harness.lose_steps(rng.randint(0, 3), rng.choice([None, None, rng.randrange(4)]))
            elif event < 0.17:
                self._move_layer()
            else:
                self._complete_steps(1)
            harness.send()
            assert harness.in_flight or not (scheduler.running or scheduler.waiting), "no step is in flight"
        self._complete_steps(20_000)
        harness.finish()
        for layer, cache in harness.kv.items():
            pool = scheduler.pools[min(scheduler.groups_of(layer), default=CacheGroup.FULL)]
            assert pool.num_free == pool.size, "pages leak in the page pool"
            assert {page for page in cache if page < pool.size} <= set(pool.cached), "pages leak on the shard"
        self._seen.update(cached=scheduler.cached_tokens > 0, accepted=scheduler.accepted_tokens > 0)
        self._seen.update(ahead=harness.slots.num_tokens_ahead > 0)
        return self._seen

    def _draw_pools(self):
        rng, window = self._rng, self._profile.window
        windows = window_pool_pages(window, self._step_tokens) + rng.choice([0, 0, 3, 12, 40])
        slots = rng.choice([1, 2, 3, 5, 12])
        return rng.randint(_LEAST_PAGES, 70), windows * bool(window and rng.random() < 0.9), slots

    def _submit(self):
        rng = self._rng
        start, client = TEXT[: rng.randint(0, rng.choice([40, 150]))], rng.choice("aaab")
        ended = [sequence for sequence in self._sequences if sequence.done]
        if (earlier := ended[-1:] * 2 + self._sequences[-1:]) and rng.random() < 0.6:
            continued = rng.choice(earlier)
            start, client = continued.tokens[: _MAX_PROMPT_TOKENS - 20], continued.client
        prompt = start + rng.choices(range(1, 4), k=rng.randint(1, 20))
        request = {"client": client, "request_id": len(self._sequences) + 1}
        request["no_reuse"] = rng.random() < 0.1
        request["penalty"] = len(prompt) % 4 == 0
        if rng.random() < 0.1:
            request |= {"alternatives": 0, "score_from": 1}
        for _ in range(rng.choice([1, 1, 3])):
            max_tokens = rng.randint(1, _MAX_OUTPUT_TOKENS)
            self._sequences.append(self._harness.add(prompt, max_tokens, rng.choice([0, 1, 3]), **request))

    def _resize(self):
        harness, pools = self._harness, self._draw_pools()
        if bool(pools[1]) != bool(self._scheduler.sizing.window_pages):
            harness.lose_steps(len(harness.in_flight))
            for cache in harness.kv.values():
                cache.clear()
            self._seen["renumbered"] += 1
        harness.resize(*pools)
        self._seen["compacted"] += any(s.moved_window_pages or s.moved_state_slots for s in harness.in_flight)

    def _move_layer(self):
        """Gives a layer a new cache as a live move does, by copying while steps run, and again in a pause."""
        harness, scheduler, layer, copy = self._harness, self._scheduler, self._rng.randrange(3), {}

        def pull(**which):
            (group,) = scheduler.groups_of(layer)
            for page in scheduler.take_written_pages(**which)[group]:
                copy[page] = harness.kv[layer].get(page, [])

        pull(everything=True)
        self._complete_steps(self._rng.randint(0, 6))
        while harness.in_flight:
            harness.complete_step(send=False)
        pull()
        harness.kv[layer] = copy
        harness.reconnect()

    def _complete_steps(self, count):
        self._harness.send()
        while count and self._harness.in_flight:
            for chunk in self._harness.in_flight[0].chunks:
                hit = chunk.state.source != chunk.state.target
                self._seen["checkpoint with pending tokens"] += hit and chunk.state.position < chunk.position
            self._harness.complete_step()
            count -= 1
        assert count or self._harness.num_steps < 20_000, "it never finishes every request"
