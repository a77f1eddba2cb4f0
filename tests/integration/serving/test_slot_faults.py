"""The real scheduler over real stages in this process, under random requests, resizes and lost steps.

The simulation's fake shards follow the protocol's text. This shows that the real ones read it the same way.
"""

import functools
import random
from collections import Counter, deque

import pytest

from layerline.models.profile import profile_of
from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import MAX_PENDING_TOKENS, Sizing, pages_for
from layerline.protocol.pool_sizes import window_pool_pages
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling, Step, StepResult
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision
from layerline_coordinator.sequence.sequence import Sequence
from layerline_shard.runner.stage import Stage
from simulation.repetitions import long_except
from support.family_runs import CONTEXT, Family, some_tokens
from support.runtime import hold_whole
from support.tiny_families import loaded, tiny_gguf

STOP_IDS, STEP_TOKENS = frozenset(range(3, 250, 60)), 32
SETTINGS = [
    {},
    {"presence_penalty": 2.0},  # The first chunk's counts are empty.
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {7: 2.5}},
    {"return_logits": True},
]


def request(number):
    """Requests share their starts, and two in a row differ only in their seeds, as choices do."""
    rng = random.Random(number // 2)
    scored = rng.random() < 0.4
    return Generation(
        tokens=[*some_tokens(0, rng.choice([0, 16, 47, 70])), *some_tokens(number // 2, rng.randint(1, 18))],
        max_tokens=rng.randint(1, 40),
        sampling=Sampling(seed=number, temperature=0.9, top_p=1, **SETTINGS[number // 2 % len(SETTINGS)]),
        alternatives=rng.choice([0, 3]) if scored else None,
        score_from=int(scored and rng.random() < 0.5),
        grammar="any" * (number % 5 == 4),
        client="ab"[number % 3 == 0],
    )


REQUESTS = [request(number) for number in range(12)]


class Pipeline:
    """Stands in for the engine. A step runs when it is completed. `outputs` has each sequence's tokens."""

    def __init__(self, case, *, keeps_slots):
        self._weights, self._backend = loaded(tiny_gguf(case), "native")
        self._family, self._keeps_slots = Family(tiny_gguf(case), None), keeps_slots
        architecture = self._weights.architecture()
        self._model = hold_whole(architecture, self._weights, self._backend)
        layout = CacheLayout.of(profile_of(architecture))
        self.scheduler = Scheduler(STOP_IDS, layout=layout)
        self.scheduler.set_options(EngineOptions(guesses=0, prefixes=keeps_slots))
        self._mask = b"\x7f" * -(-architecture.vocabulary // 8)
        self.in_flight, self.outputs, self.seen = deque(), {}, Counter()
        self._stages = [None]
        self.resize(64, 20, 8)
        self.connect(1)

    def resize(self, pages, spare_window_pages, state_slots, step_rows=64):
        """The scheduler's pools shrink before the shard's, and grow after them."""
        window, recurrent = self._family.window, self._family.recurrent
        sizing = Sizing(
            context=CONTEXT,
            pages=pages,
            step_tokens=STEP_TOKENS,
            step_rows=step_rows,
            window_pages=window and window_pool_pages(window, STEP_TOKENS) + spare_window_pages,
            state_slots=state_slots * recurrent,
        )
        if self.scheduler.sizing.pages:
            self.scheduler.configure(sizing.within(self.scheduler.sizing), len(self._stages), sending=True)
            self.send()
            for _ in range(len(self.in_flight)):
                self.complete_step()
        self._model.resize_pool(sizing.pages, sizing.window_pages, sizing.state_slots)
        self._model.set_step_rows(step_rows)
        self.scheduler.configure(sizing, len(self._stages), sending=True)

    def connect(self, num_stages, num_run=0, *, loses_layer=False):
        """Begins an epoch, after so many of the steps in flight have run unreported."""
        for step in list(self.in_flight)[:num_run]:
            self._run(step)
        self.in_flight.clear()
        self.scheduler.abort_in_flight()
        if loses_layer:
            layers = range(self._model.architecture.layers)
            self._model.keep_only([layers[1:]])
            self._model.load(layers, self._weights)
            self.scheduler.lose_layers(1)
        cuts = self._family.cuts(num_stages)
        self._stages = [
            Stage("s", 1, self._model, layers, self._backend, 1) for layers in map(range, cuts, cuts[1:])
        ]
        self.scheduler.configure(self.scheduler.sizing, num_stages)
        self.scheduler.use_slots(self._keeps_slots, overlaps=num_stages == 1)

    def add(self, generation):
        self.outputs[sequence := Sequence.of(generation)] = []
        self.scheduler.add(sequence)
        return sequence

    def send(self):
        for sequence in self.outputs:
            if sequence.grammar_state and not sequence.num_samples_in_flight:
                sequence.grammar_state.masks = [self._mask] * (1 + MAX_PENDING_TOKENS)
        self.in_flight.extend(iter(self.scheduler.next_step, None))

    def complete_step(self):
        step = self.in_flight.popleft()
        self.seen.update(ahead=LAST_SAMPLED in step.tokens, moved=bool(step.moved_pages))
        result = self._run(step)
        result.stage_seconds[:] = [1e-3 * (30 + len(step.tokens))] * len(result.stage_seconds)
        for sequence, tokens in self.scheduler.complete(result):
            assert isinstance(tokens, list), tokens
            self.outputs[sequence] += [t._replace(cached=0, prompt_scores=[*t.prompt_scores]) for t in tokens]
        self.send()

    def finish(self):
        self.send()
        while self.in_flight:
            self.complete_step()

    def _run(self, step):
        step = Step.FromString(step.SerializeToString())
        for stage in self._stages:
            if isinstance(step := stage.run(step), StepResult):
                return step
        raise AssertionError("no stage ended the step")


@functools.cache
def undisturbed(case):
    """Returns each request's tokens when it runs alone, in whole chunks."""
    pipeline = Pipeline(case, keeps_slots=False)
    for generation in REQUESTS:
        pipeline.add(generation)
        pipeline.finish()
    return list(pipeline.outputs.values())


def script_drafts(pipeline, expected, rng):
    """Makes speculation come and go, with draft tokens of which one in ten is wrong."""

    def decide(sequences, room, *_):
        most, decisions = min(MAX_PENDING_TOKENS, room // max(1, len(sequences))), {}
        for sequence in [s for s in sequences if s.may_speculate] if rng.random() < 0.3 else ():
            right = expected[sequence.sampling.seed][len(pipeline.outputs[sequence]) : -1]
            tokens = [token.id ^ (rng.random() < 0.1) for token in right[: rng.randint(0, most)]]
            decisions[sequence] = SpeculationDecision(tokens, 0, expected_tokens=len(tokens) / 4)
        return decisions

    pipeline.scheduler._speculation.decide = decide


def disturb(case, seed):
    rng, expected, pipeline = random.Random(seed), undisturbed(case), Pipeline(case, keeps_slots=True)
    scheduler, cancelled = pipeline.scheduler, set()
    scheduler.set_options(EngineOptions())
    scheduler._last_id = (1 << 32) - rng.randint(1, 80)  # The stamps wrap around during the run.
    script_drafts(pipeline, expected, rng)
    for _ in range(120):
        event = rng.random()
        if event < 0.1:
            first = rng.randrange(len(REQUESTS))
            for generation in REQUESTS[first : first + rng.choice([1, 2])]:
                pipeline.add(generation)
        elif event < 0.11 and scheduler.running:
            cancelled.add(sequence := rng.choice(scheduler.running))
            scheduler.remove(sequence)
        elif event < 0.16:
            sizes = rng.randint(pages_for(CONTEXT), 40), rng.choice([0, 4, 30]), rng.choice([2, 5, 12])
            pipeline.resize(*sizes, rng.choice([8, 64, 256]))
        elif event < 0.19:
            pipeline.connect(rng.choice([1, 1, 2]), rng.randint(0, 2), loses_layer=rng.random() < 0.3)
        elif pipeline.in_flight:
            pipeline.complete_step()
        pipeline.send()
    pipeline.finish()
    for sequence, tokens in pipeline.outputs.items():
        whole = expected[sequence.sampling.seed]
        wrong = [index for index, (own, right) in enumerate(zip(tokens, whole, strict=False)) if own != right]
        assert not wrong, (
            f"with seed {seed}, request {sequence.sampling.seed} differs from token {wrong[0]} on"
        )
        assert len(tokens) == len(whole) or sequence in cancelled
    preempted = sum(sequence.page_generation > 1 for sequence in pipeline.outputs)
    counts = {
        "cached": scheduler.cached_tokens,
        "accepted": scheduler.accepted_tokens,
        "preempted": preempted,
    }
    return pipeline.seen + Counter(counts)


@pytest.mark.parametrize(
    ("case", "first_seed"),
    long_except([(case, seed) for case in ("qwen3", "gemma4", "qwen35") for seed in (0, 8)], [("gemma4", 0)]),
)
def test_real_stages_refuse_no_step_and_change_no_token(case, first_seed):
    seeds = range(first_seed, 50 if first_seed else 8)
    seen = sum((disturb(case, seed) for seed in seeds), Counter())
    assert set(seen) == {"ahead", "moved", "cached", "accepted", "preempted"}
