"""The real scheduler alone over the hashing model, with no clock: a test completes the steps one by one."""

import random
from collections import deque

from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import DEFAULT_STEP_ROWS, MAX_PENDING_TOKENS, Sizing
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling, Step
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision
from layerline_coordinator.sequence.sequence import Sequence
from simulation.fakes import model
from simulation.fakes.forward_pass import run_step
from simulation.fakes.layer_caches import Pools
from simulation.fakes.sequence_slots import SequenceSlots

CONTEXT = 1 << 18
VERSION = model.ModelVersion(0, model.profile(2, CONTEXT, 1))
TEXT = random.Random(0).choices(range(1, model.VOCABULARY), k=400)
# The output for the first of these seeds is like noise, and that for the second mostly repeats itself.
RANDOM_SEED, REPEATING_SEED = 4, 1
# The shards keep no sequence slots, or keep them, or also let tokens be scheduled ahead.
SHARD_KINDS = ("whole chunks", "slots", "overlapping")


class SchedulerHarness:
    """Stands in for the engine and the shards, and checks every token. A step runs when it is completed."""

    def __init__(
        self,
        pages=100,
        stages=1,
        step_tokens=64,
        has_draft=False,
        version=VERSION,
        pools=(),
        shards=SHARD_KINDS[0],
        step_rows=DEFAULT_STEP_ROWS,
        **options,
    ):
        """`pools` has the sizes that follow `pages` in `Pools`, and `options` are `EngineOptions`."""
        layout = CacheLayout.of(version.profile)
        self.scheduler = Scheduler({model.STOP_TOKEN}, has_draft=has_draft, layout=layout)
        self.scheduler.set_options(EngineOptions(**options))
        self.version, self.in_flight = version, deque()
        self.kv = {layer: {} for layer in range(len(version.profile.layers))}
        self.num_steps = self.num_tokens = 0
        self.layer_seconds = 0.01
        self.step_rows = self._most_step_rows = (
            step_rows  # A smaller `step_rows` counts from the next `resize`.
        )
        self.slots = SequenceSlots(shards != "whole chunks", shards == "overlapping")
        self._stages, self._step_tokens, self._expected = (
            1 if self.slots.overlaps else stages,
            step_tokens,
            {},
        )
        self._connect()
        self.resize(pages, *pools)

    def resize(self, pages, window_pages=0, state_slots=0):
        """Gives the pools these sizes."""
        pools = Pools(pages, window_pages, state_slots)
        self.scheduler.configure(
            Sizing(
                context=CONTEXT, step_tokens=self._step_tokens, step_rows=self.step_rows, **pools._asdict()
            ),
            self._stages,
            sending=True,
        )
        self.send()

    def run(self, step):
        """Runs a step on the caches and returns its result, of which the scheduler learns nothing."""
        # The pools are boundless, since a step may have been made before they shrank.
        pools = Pools(*(CONTEXT * bool(size) for size in Pools.of(self.scheduler.sizing)))
        step = Step.FromString(step.SerializeToString())
        return run_step(
            step,
            range(len(self.kv)),
            self.version,
            self.kv,
            pools,
            self.layer_seconds,
            self.slots,
            self._most_step_rows,
        )

    def lose_steps(self, num_run=0, lost_layer=None):
        """Breaks the pipeline after so many of the steps in flight have run, perhaps with a layer's cache."""
        for step in list(self.in_flight)[:num_run]:
            self.run(step)
        self.in_flight.clear()
        self.scheduler.abort_in_flight()
        if lost_layer is not None:
            self.kv[lost_layer].clear()
            self.scheduler.lose_layers(lost_layer + 1)
        self.reconnect()

    def reconnect(self):
        """Configures the scheduler as every new pipeline does, which has all empty pages freed again."""
        self.scheduler.configure(self.scheduler.sizing, self._stages)
        self._connect()

    def _connect(self):
        self.slots.clear()
        self.scheduler.use_slots(self.slots.keeps_slots, overlaps=self.slots.overlaps)

    def add(self, prompt, max_tokens=1, seed=RANDOM_SEED, penalty=False, **request):
        """Submits a request, and returns its sequence."""
        sampling = Sampling(seed=seed, repetition_penalty=1.5 * penalty)
        sequence = Sequence.of(Generation(tokens=prompt, max_tokens=max_tokens, sampling=sampling, **request))
        self._expected[sequence] = [
            *prompt,
            *model.expected_output(self.version, prompt, seed, max_tokens, penalty),
        ]
        self.scheduler.add(sequence)
        return sequence

    def draft_eagerly(self, rng):
        """Gives draft tokens to every decoding chunk with room for them. Nine in ten are right."""

        def decide(sequences, room, *_):
            most, decisions = min(MAX_PENDING_TOKENS, max(0, room) // max(1, len(sequences))), {}
            for sequence in sequences:
                right = self._expected[sequence][len(sequence.tokens) : -1][: rng.randint(0, most)]
                tokens = [token + (rng.random() < 0.1) for token in right]
                decisions[sequence] = SpeculationDecision(tokens, 0, expected_tokens=len(tokens) / 8)
            return decisions

        self.scheduler._speculation.decide = decide

    def send(self):
        """Puts every step that the scheduler has ready in flight."""
        self.in_flight.extend(iter(self.scheduler.next_step, None))

    def complete_step(self, send=True):
        """Runs the oldest step in flight, gives the scheduler its result, and sends what follows."""
        step = self.in_flight.popleft()
        self.num_steps, self.num_tokens = (
            self.num_steps + bool(step.tokens),
            self.num_tokens + len(step.tokens),
        )
        for sequence, _ in self.scheduler.complete(self.run(step)):
            expected = self._expected[sequence]
            so_far = expected if sequence.done else expected[: len(sequence.tokens)]
            assert sequence.tokens == so_far, "a token is wrong"
        self._check_pages_in_flight()
        if send:
            self.send()

    def _check_pages_in_flight(self):
        """A sequence keeps the last page that a chunk in flight writes, even for draft tokens alone."""
        for batch in self.scheduler.in_flight.values():
            plain = zip(batch.plain, batch.plain_generations, batch.plain_positions, strict=True)
            for sequence, page_generation, position in plain if batch.step.decodes.window_pages else ():
                if sequence.page_generation == page_generation:
                    held = batch.groups[1].pages_at(sequence, range(position, position + 1))
                    assert held, "a window page is freed under a step that writes it"
            for (sequence, page_generation), chunk in zip(batch.sequences, batch.step.chunks, strict=True):
                if sequence.page_generation == page_generation and chunk.window_pages:
                    end = chunk.position + chunk.length
                    held = batch.groups[1].pages_at(sequence, range(end - 1, end))
                    assert held, "a window page is freed under a step that writes it"

    def finish(self):
        """Runs every request to its end, and returns the numbers of steps and of tokens that this took."""
        self.num_steps = self.num_tokens = 0
        self.send()
        while self.in_flight:
            self.complete_step()
        assert all(sequence.done for sequence in self._expected)
        return self.num_steps, self.num_tokens
