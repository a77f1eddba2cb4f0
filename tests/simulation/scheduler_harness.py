"""The real scheduler alone over the hashing model, with no clock: a test completes the steps one by one."""

import random
from collections import deque

from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import Sizing
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling, Step
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.sequence.sequence import Sequence
from simulation.fakes import model
from simulation.fakes.forward_pass import run_step

LAYERS = 2
VERSION = model.ModelVersion(0, model.profile(LAYERS, 4096, 1))
TEXT = random.Random(0).choices(range(1, model.VOCABULARY), k=400)
# The output for the first of these seeds is like noise, and that for the second mostly repeats itself.
RANDOM_SEED, REPEATING_SEED = 4, 1


class SchedulerHarness:
    """Stands in for the engine and the shards, and checks every token. A step runs when it is completed."""

    def __init__(self, pages=100, stages=1, step_tokens=64, has_draft=False, **options):
        self.scheduler = Scheduler({model.STOP_TOKEN}, has_draft=has_draft)
        self.scheduler.set_options(EngineOptions(**options))
        self.kv, self.in_flight = {layer: {} for layer in range(LAYERS)}, deque()
        self.num_steps = self.num_tokens = 0
        self._stages, self._step_tokens, self._expected = stages, step_tokens, {}
        self.resize(pages)

    def resize(self, pages):
        """Gives the KV pool this many pages."""
        sizing = Sizing(context=4096, pages=pages, step_tokens=self._step_tokens)
        self.scheduler.configure(sizing, self._stages, sending=True)
        self.send()

    def add(self, prompt, max_tokens=1, seed=RANDOM_SEED, **request):
        """Submits a request, and returns its sequence."""
        sampling = Sampling(seed=seed)
        sequence = Sequence.of(Generation(tokens=prompt, max_tokens=max_tokens, sampling=sampling, **request))
        self._expected[sequence] = [*prompt, *model.expected_output(VERSION, prompt, seed, max_tokens)]
        self.scheduler.add(sequence)
        return sequence

    def send(self):
        """Puts every step that the scheduler has ready in flight."""
        self.in_flight.extend(iter(self.scheduler.next_step, None))

    def complete_step(self):
        """Runs the oldest step in flight, gives the scheduler its result, and sends what follows."""
        step = Step.FromString(self.in_flight.popleft().SerializeToString())
        self.num_steps, self.num_tokens = (
            self.num_steps + bool(step.chunks),
            self.num_tokens + len(step.tokens),
        )
        result = run_step(step, range(LAYERS), VERSION, self.kv, 10_000, 0.01)
        for sequence, _ in self.scheduler.complete(result):
            expected = self._expected[sequence]
            assert sequence.tokens == (expected if sequence.done else expected[: len(sequence.tokens)])
        self.send()

    def finish(self):
        """Runs every request to its end, and returns the numbers of steps and of tokens that this took."""
        self.num_steps = self.num_tokens = 0
        self.send()
        while self.in_flight:
            self.complete_step()
        assert all(sequence.done for sequence in self._expected)
        return self.num_steps, self.num_tokens
