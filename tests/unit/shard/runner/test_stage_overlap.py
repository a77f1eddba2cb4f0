"""Tests steps that are queued before earlier ones are collected, and what a GPU's step waits for."""

import gc
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import Sampling, Scoring, Seen, SequenceChunk, StateSlots, Step
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline_shard.backends.device_copies import Moment, wait_for
from layerline_shard.runner.stage import Stage
from layerline_shard.server.stage_runtime import StageRuntime
from layerline_shard.server.step_collector import StepCollector
from layerline_shard.server.step_streams import ResultStream
from layerline_shard.weights.fetcher import WeightFetcher
from support import synthetic_model
from support.dry_gpu import DryGpu
from support.ops import NATIVE, backend
from support.runtime import hold_whole, load_whole, served_file
from support.slot_steps import Part, SlotSteps
from support.tiny import write_tiny_model
from support.tiny_families import tiny_gguf

CONTEXT = 64


def part(slot, position, tokens, *, chunk=None, **how):
    """Returns a chunk that samples, in pages and a state that only its slot uses."""
    whole = SequenceChunk(
        position=position,
        length=len(tokens),
        pages=range(4 * slot, 4 * slot + pages_for(position + len(tokens))),
        state=StateSlots(source=slot, target=slot, position=position),
        **{"sampling": Sampling(temperature=3, top_p=1, seed=slot)} | (chunk or {}),
    )
    return Part(whole, list(tokens), slot, **how)


def ahead(slot, position, token=0, as_decode=True, **chunk):
    """Returns the part for a token that the slot has yet to return."""
    return part(
        slot,
        position,
        [token],
        chunk=chunk,
        as_decode=as_decode,
        samples_again=True,
        sent_tokens=[LAST_SAMPLED],
    )


def tokens_of(result):
    assert not (result.error or result.decode_errors or any(sample.error for sample in result.samples))
    return np.frombuffer(result.decoded, "<u4").tolist() + [sample.token for sample in result.samples]


def whole_stage(path, name=NATIVE[0]):
    ops = backend(name)
    model = load_whole(path, ops)
    return Stage("s", 1, model, range(model.architecture.layers), ops, 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("overlap") / "tiny.gguf", layers=1, tied=False)


@pytest.mark.parametrize("name", [NATIVE[0], "cpu", "triton"])
def test_steps_queued_ahead_of_their_tokens_give_those_of_whole_chunks_one_at_a_time(path, name):
    ours, steps, scored = whole_stage(path, name), SlotSteps(CONTEXT), Scoring(alternatives=2)
    judge, last, expected, queued = whole_stage(path, name), {}, [], []
    # The first crosses into a new page, the second is a chunk, and the third joins a step of decodes.
    for make_parts in [
        lambda last: [part(1, 0, range(15)), part(2, 0, [9])],
        lambda last: [ahead(1, 15, last[1]), ahead(2, 1, last[2], as_decode=False, scoring=scored)],
        lambda last: [ahead(2, 2, last[2]), ahead(1, 16, last[1])],
        lambda last: [ahead(1, 17, last[1]), part(3, 0, [4, 5])],
    ]:
        slotted, whole = steps.both(parts := make_parts(last))
        expected.append(tokens_of(judge.run(whole)))
        last |= {own.slot: token for own, token in zip(parts, expected[-1], strict=True)}
        queued.append(ours.queue(slotted))
    assert [tokens_of(ours.collect(step)) for step in queued] == expected
    for layer in ours.layers:  # Random weights heed a token little, but its keys show it.
        assert torch.equal(*(stage.model.kv[layer][0].tensor[4] for stage in (ours, judge)))


def test_the_slots_of_a_step_that_failed_are_followed_no_more(path):
    stage, steps = whole_stage(path), SlotSteps(CONTEXT)
    stage.run(steps.both([part(1, 0, [3]), part(2, 0, [4])])[0])
    with pytest.raises(ValueError, match="vocabulary"):
        stage.run(steps.both([part(1, 1, [5, 9999])])[0])
    with pytest.raises(ValueError, match="does not follow"):
        stage.run(steps.both([part(1, 3, [6])])[0])
    assert len(tokens_of(stage.run(steps.both([ahead(2, 1)])[0]))) == 1


def test_a_chunk_that_starts_afresh_cannot_have_the_last_token_of_its_slot_s_earlier_sequence(path):
    stage, steps = whole_stage(path), SlotSteps(CONTEXT)
    stage.run(steps.both([part(1, 0, [3])])[0])
    with pytest.raises(ValueError, match="vocabulary"):
        stage.run(steps.both([part(1, 0, [0], resent=True, sent_tokens=[LAST_SAMPLED])])[0])


def test_a_decode_that_is_not_finite_fails_alone_at_the_stage_where_it_became_so(tmp_path):
    def poison(_, tensors):
        tensors["token_embd.weight"][255, 0] = np.inf

    ops, steps = backend(NATIVE[0]), SlotSteps(CONTEXT)
    model = load_whole(write_tiny_model(tmp_path / "m.gguf", layers=2, tied=False, edit=poison), ops)
    first, second = (Stage(name, 1, model, range(at, at + 1), ops, 1) for at, name in enumerate("ab"))
    second.run(first.run(steps.both([part(slot, 0, [3]) for slot in (1, 2, 3)])[0]))
    parts = [part(1, 1, [4], as_decode=True), part(2, 1, [255], as_decode=True), part(3, 1, [255])]
    result, error = (
        second.run(first.run(steps.both(parts)[0])),
        "shard a produced activations that are not finite",
    )
    assert (dict(result.decode_errors), result.samples[0].error) == ({1: error}, error)


def test_a_step_s_time_leaves_out_its_wait_behind_the_one_before(path):
    stage, steps, clock = whole_stage(path), SlotSteps(CONTEXT), mock.Mock(return_value=10.0)
    with mock.patch.object(time, "perf_counter", clock):
        queued = [stage.queue(steps.both([own])[0]) for own in (part(1, 0, [3]), ahead(1, 1))]
        seconds = []
        for step, clock.return_value in zip(queued, (14.0, 17.0), strict=True):
            seconds += stage.collect(step).stage_seconds
    assert seconds == [4, 3]


def test_a_collector_keeps_results_and_errors_in_order_and_holds_back_a_sender_that_is_far_ahead(path):
    stage, steps, sent = whole_stage(path), SlotSteps(CONTEXT), SimpleQueue()
    runtime = StageRuntime(
        stage, results=ResultStream(sent.put), collector=StepCollector(stage.backend.device)
    )
    assert runtime.greeting().overlaps
    device_done = threading.Event()
    with mock.patch.object(Moment, "wait", lambda _: device_done.wait()):
        runtime.start(steps.both([part(1, 0, [3])])[0])()
        runtime.start(Step(id=9, next_layer=5))()
        sender = threading.Thread(target=runtime.start(steps.both([ahead(1, 1)])[0]))
        sender.start()
        sender.join(0.05)
        held_back = sender.is_alive() and sent.empty()
        device_done.set()
        sender.join(30)
        _, *results = (sent.get(timeout=30) for _ in range(4))
    runtime.close()
    assert held_back and not sender.is_alive()
    assert [(result.id, bool(result.error)) for result in results] == [(1, False), (9, True), (2, False)]


def test_a_triton_stage_replays_a_graph_for_as_many_rows_as_its_plan_allows():
    gpu, steps = DryGpu(), SlotSteps(CONTEXT)
    model = synthetic_model.hold(synthetic_model.llama((1, CONTEXT, 256, 256, 2, 1, 32)), gpu, pages=1024)
    stage, slots = Stage("s", 1, model, range(1), gpu, 1), range(1, 251)
    first = steps.both([part(slot, 0, [1]) for slot in slots])[0]
    with pytest.raises(ValueError, match="250 chunks"):
        stage.run(first)
    model.set_step_rows(256)
    with Traffic():
        stage.run(first)
        with mock.patch.object(gpu, "project", side_effect=AssertionError("an op ran outside a graph")):
            assert len(tokens_of(stage.run(steps.both([ahead(slot, 1) for slot in slots[:241]])[0]))) == 241


class Traffic(TorchDispatchMode):
    """Counts what passes between the host and torch's meta device, whose tensors read as zeros here.

    Any other attempt to read a value there raises an error by itself.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        devices = [own.device.type for own in tree_leaves(arguments) if isinstance(own, torch.Tensor)]
        if op is torch.ops.aten.copy_.default and devices == ["cpu", "meta"]:
            self.counts["downloads" if arguments[2:] == (True,) else "waits"] += 1
            return arguments[0].zero_()
        if "cpu" in devices and ("meta" in devices or options.get("device") == torch.device("meta")):
            copies = op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
            self.counts["uploads" if copies else "waits"] += 1  # An index on the host makes a GPU wait.
        return op(*arguments, **options)

    @contextmanager
    def with_waits(self):
        def note(frame, event, _):
            # Without CUDA's events, a moment is taken by waiting.
            waits = frame.f_code is wait_for.__code__ and frame.f_back.f_code is not Moment.__init__.__code__
            self.counts["waits"] += event == "call" and (waits or frame.f_code is Moment.wait.__code__)

        self.counts.clear()
        sys.setprofile(note)
        try:
            yield self.counts
        finally:
            sys.setprofile(None)


class NoListsOnTheDevice(TorchFunctionMode):
    """Refuses the uploads of Python's lists, for which a GPU waits, and which the dispatcher does not see."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and arguments[0].is_meta:
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            assert not any(isinstance(index, list | np.ndarray) for index in indices)
        if function in (torch.tensor, torch.as_tensor) and result.is_meta:
            assert result is arguments[0]
        return result


@pytest.mark.parametrize("case", ["qwen3", "qwen3moe", "qwen35"], ids=["dense", "experts", "hybrid"])
def test_a_triton_step_waits_for_the_device_once_and_only_when_it_is_collected(case):
    gpu, traffic, steps = DryGpu(), Traffic(), SlotSteps(CONTEXT)
    with served_file(tiny_gguf(case)) as location:
        weights = WeightFetcher(location, gpu)
        model = hold_whole(weights.architecture(), weights, gpu, state_slots=8)
    layers, vocabulary = model.architecture.layers, model.architecture.vocabulary
    stage = Stage("s", 1, model, range(layers), gpu, 1)

    def traffic_of(stage, step):
        with traffic, NoListsOnTheDevice():
            with traffic.with_waits() as counts:
                queued = stage.queue(step)
            queueing = +counts
            with traffic.with_waits() as counts:
                stage.collect(queued)
        assert +counts == {"waits": 1} and not queueing["waits"]
        return queueing

    sampling = Sampling(temperature=1, top_p=0.9, frequency_penalty=0.5, logit_bias={3: 1})
    penalised = {"sampling": sampling, "seen": Seen(tokens=bytes(4), counts=bytes(4))}
    traffic_of(stage, steps.both([part(slot, 0, range(14), chunk=penalised) for slot in (1, 2, 3)])[0])
    for position in range(14, 18):
        masked = part(3, position, [5], chunk={"masks": [b"\1" * -(-vocabulary // 8)]}, samples_again=True)
        parts = [
            ahead(1, position),
            ahead(2, position, as_decode=False, scoring=Scoring(alternatives=3)),
            masked,
        ]
        counts = traffic_of(stage, steps.both(parts)[0])
        # The pass and the sampler each have a table. The flags and the tokens with their scores come back.
        assert position == 14 or counts == {"uploads": 2, "downloads": 2}
    traffic_of(stage, steps.both([ahead(1, 18), ahead(2, 18), part(4, 0, range(63))])[0])
    traffic_of(Stage("s", 1, model, range(1), gpu, 1), steps.both([part(5, 0, [1])])[0])


@pytest.mark.parametrize("stop", [2, 3], ids=["first", "whole"])
def test_a_queued_triton_step_leaves_its_rows_memory_to_the_next(stop):
    gpu, steps = DryGpu(), SlotSteps(CONTEXT)
    model = synthetic_model.hold(synthetic_model.llama((3, CONTEXT, 256, 256, 2, 1, 32)), gpu, pages=64)
    stage, held = Stage("s", 1, model, range(stop), gpu, 1), []
    with Traffic():
        for _ in range(3):
            stage.queue(steps.both([part(slot, 0, range(60), resent=True) for slot in (1, 2)])[0])
            held.append(gpu.scratch)
    assert held == held[:1] * 3


def test_no_garbage_is_collected_while_a_triton_graph_is_captured():
    gpu, collecting = DryGpu(), []
    model = synthetic_model.hold(synthetic_model.llama((1, CONTEXT, 256, 256, 2, 1, 32)), gpu, pages=64)
    project = gpu.project
    gpu.project = lambda *arguments: collecting.append(gc.isenabled()) or project(*arguments)
    with Traffic():
        Stage("s", 1, model, range(1), gpu, 1).run(SlotSteps(CONTEXT).both([part(1, 0, [1])])[0])
    # The body and the head each run once, and are each captured once.
    assert collecting.count(False) == collecting.count(True) > 0 and gc.isenabled()
