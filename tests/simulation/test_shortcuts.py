"""The scheduler alone, over the hashing model: its shortcuts save work and change no token."""

import random
from collections import deque

import pytest

from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import Sizing
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling, Step
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.sequence.sequence import Sequence
from simulation import model
from simulation.stage import run_step

LAYERS = 2
RELEASE = model.Release(0, model.profile(LAYERS, 4096, 1))
TEXT = random.Random(0).choices(range(1, model.VOCABULARY), k=400)
WANDERS, REPEATS = 4, 1  # seeds


class Ring:
    """Steps wait in `flying`, and run when they land."""

    def __init__(self, pages=100, stages=1, step_tokens=64, has_draft=False, **shortcuts):
        self.scheduler = Scheduler({model.STOP_TOKEN}, has_draft=has_draft)
        self.scheduler.set_options(EngineOptions(**shortcuts))
        self.kv, self.flying = {layer: {} for layer in range(LAYERS)}, deque()
        self.steps = self.tokens = 0
        self._stages, self._step_tokens, self._asked = stages, step_tokens, {}
        self.resize(pages)

    def resize(self, pages):
        sizing = Sizing(context=4096, pages=pages, step_tokens=self._step_tokens)
        self.scheduler.configure(sizing, self._stages, sending=True)
        self.send()

    def add(self, prompt, most=1, seed=WANDERS, **request):
        sampling = Sampling(seed=seed)
        sequence = Sequence.of(Generation(tokens=prompt, max_tokens=most, sampling=sampling, **request))
        self._asked[sequence] = [*prompt, *model.answer(RELEASE, prompt, seed, most)]
        self.scheduler.add(sequence)
        return sequence

    def send(self):
        self.flying.extend(iter(self.scheduler.next_step, None))

    def land(self):
        step = Step.FromString(self.flying.popleft().SerializeToString())
        self.steps, self.tokens = self.steps + bool(step.chunks), self.tokens + len(step.tokens)
        result = run_step(step, range(LAYERS), RELEASE, self.kv, 10_000, 0.01)
        for sequence, _ in self.scheduler.complete(result):
            expected = self._asked[sequence]
            assert sequence.tokens == (expected if sequence.done else expected[: len(sequence.tokens)])
        self.send()

    def finish(self):
        """Returns the steps and tokens that it took."""
        self.steps = self.tokens = 0
        self.send()
        while self.flying:
            self.land()
        assert all(sequence.done for sequence in self._asked)
        return self.steps, self.tokens


def test_the_next_turn_computes_only_its_new_tokens_and_those_of_a_page_begun():
    ring = Ring(guesses=0)
    first = ring.add(TEXT[:100], most=20)
    ring.finish()
    second = ring.add(first.tokens + TEXT[-10:])
    assert (ring.finish(), second.num_cached_tokens) == ((1, 130 - 112), 112)


def test_a_prompt_that_is_all_cached_still_computes_its_last_page():
    ring = Ring()
    for expected in (64, 16):
        ring.add(TEXT[:64])
        assert ring.finish() == (1, expected)


@pytest.mark.parametrize("stages", [1, 3])
def test_prompts_that_come_together_compute_their_common_start_once(stages):
    ring = Ring(stages=stages)
    for ending in range(1, 5):
        ring.add([*TEXT[:256], ending, ending])
    assert ring.finish()[1] == 256 + 4 * 2


@pytest.mark.parametrize("private", [0, 1], ids=["is not kept", "takes nothing"])
def test_a_request_without_reuse(private):
    ring = Ring()
    for turn in range(2):
        ring.add(TEXT[:40], no_reuse=turn == private)
        assert ring.finish()[1] == 40


def test_turning_the_cache_off_frees_its_pages_on_the_shards():
    ring = Ring()
    ring.add(TEXT[:40])
    ring.finish()
    assert len(ring.kv[0]) == 2
    ring.scheduler.set_options(EngineOptions(prefixes=False))
    ring.add(TEXT[:40])
    assert (ring.finish()[1], ring.kv[0]) == (40, {})


def test_the_end_of_the_text_that_was_used_longest_ago_makes_room_first():
    ring, old, new = Ring(pages=9), TEXT[:49], TEXT[100:149]
    for prompt in (new, old, new, TEXT[200:264]):
        ring.add(prompt)
        ring.finish()
    for prompt, cached in [(new, 48), (old, 16)]:
        sequence = ring.add(prompt)
        ring.finish()
        assert sequence.num_cached_tokens == cached


def test_a_shared_start_is_rebuilt_once():
    ring = Ring(guesses=0)
    for ending in range(1, 5):
        ring.add([*TEXT[:128], ending], most=8)
    ring.send()
    while not all(sequence.begun for sequence in ring.scheduler.running):
        ring.land()
    ring.flying.clear()
    ring.kv[0].clear()
    ring.scheduler.abort_in_flight()
    ring.scheduler.lose_layers(1)
    ring.finish()
    assert 128 < ring.scheduler.recomputed_tokens < 128 + 4 * 8


@pytest.mark.parametrize("source", [{}, {"lookup": False, "has_draft": True}], ids=["lookup", "draft"])
def test_a_text_that_repeats_itself_takes_few_steps(source):
    ring = Ring(**source)
    sequence = ring.add(TEXT[:8], most=200, seed=REPEATS)
    assert ring.finish()[0] < 130
    assert len(sequence.tokens) == 208


@pytest.mark.parametrize("source", [{}, {"has_draft": True}], ids=["lookup", "draft"])
def test_guessing_backs_off_in_a_text_that_does_not(source):
    ring = Ring(**source)
    sequence = ring.add(TEXT[:8], most=200, seed=WANDERS)
    ring.finish()
    assert len(sequence.tokens) > 100
    # A step costs as much as 31 tokens here.
    assert ring.scheduler.guessed_tokens < 0.1 * 32 * len(sequence.tokens)


@pytest.mark.parametrize(
    ("shortcuts", "most"),
    [
        ({"guesses": 0}, 0),
        ({"lookup": False}, 0),
        ({"guesses": 2}, 2),
        ({"guesses": 1, "lookup": False, "has_draft": True}, 1),
    ],
)
def test_no_step_has_more_guesses_than_are_allowed(shortcuts, most):
    ring, counts = Ring(**shortcuts), []
    ring.add(TEXT[:8], most=60, seed=REPEATS)
    ring.send()
    while ring.flying:
        counts += [len(span.draft_tokens) for span in ring.flying[0].chunks]
        ring.land()
    assert max(counts) == most


def test_every_answer_is_right_and_every_page_comes_back_whatever_happens():
    totals = [0, 0, 0]
    for seed in range(100):
        choices = random.Random(seed)
        ring = Ring(choices.randint(7, 30), choices.randint(1, 3), choices.choice([3, 20, 64]), seed % 2)
        scheduler = ring.scheduler
        for _ in range(80):
            event = choices.random()
            if event < 0.15:
                ending = choices.choices(range(1, 4), k=choices.randint(1, 20))
                ring.add(
                    TEXT[: choices.randint(0, 50)] + ending, choices.randint(1, 40), choices.randrange(4)
                )
            elif event < 0.17 and scheduler.running:
                scheduler.remove(choices.choice(scheduler.running))
            elif event < 0.22:
                ring.resize(choices.randint(7, 30))
                totals[0] += any(step.moved_pages for step in ring.flying)
            elif event < 0.26:
                for step in list(ring.flying)[: choices.randint(0, 3)]:  # run, but never heard of
                    run_step(step, range(LAYERS), RELEASE, ring.kv, 1000, 0.01)
                ring.flying.clear()
                scheduler.abort_in_flight()
                if choices.random() < 0.5:
                    lost = choices.randrange(LAYERS)
                    ring.kv[lost].clear()
                    scheduler.lose_layers(lost + 1)
            elif ring.flying:
                ring.land()
            ring.send()
        ring.finish()
        assert scheduler.pages.num_free == scheduler.pages.size, seed
        totals[1:] = totals[1] + scheduler.cached_tokens, totals[2] + scheduler.accepted_tokens
    assert min(totals) > 50
