"""Tests that steps which bring only changes read, write and refuse what steps of whole chunks do."""

import random
from itertools import count
from unittest import mock

import numpy as np
import pytest
import torch

from layerline.models.cache_spec import CacheGroup, CacheSpec
from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import KvRows, Pages, SequenceChunk, StateSlots, Step
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline_shard.backends.batch import batch_of
from layerline_shard.kv_cache import paged_pool, sequence_slots
from layerline_shard.kv_cache.kv_pool import KvPool
from layerline_shard.kv_cache.sequence_slots import SequenceSlots
from support.ops import backend
from support.slot_steps import Part, SlotSteps

KV, WINDOW, LAYERS, CONTEXT, PAGES = KvShape(1, 32, 32), 40, range(3), 400, 600


class Shard:
    """A stage's pools and slots, with a windowed layer between two full ones."""

    def __init__(self, windowed=False, device="cpu", in_place=False):
        specs = [[CacheSpec(KV)], [CacheSpec(KV, WINDOW)], [CacheSpec(KV)]]
        self.kv = KvPool(specs, ModelOptions(), torch.device("cpu"))
        self.kv.set_sizes(PAGES, PAGES * windowed)
        for layer in LAYERS:
            self.kv.add(layer)
        self.slots = SequenceSlots(self.kv, LAYERS, torch.device(device), in_place=in_place)

    def run(self, step, step_rows=64):
        self.kv.free_and_move(LAYERS, step)
        if step.decodes.slots or any(chunk.slot for chunk in step.chunks):
            batch = self.slots.batch_for(step, step.chunks, step.context, step_rows)
        else:
            batch = batch_of(step.chunks, step.context, step.tokens)
        self.kv.mark_written(LAYERS, batch)
        return batch

    def written(self):
        return [pool._records.tolist() for pool in (self.kv._full, self.kv._windowed)]


class Sequences:
    """Sequences that start, grow, go back over rejected drafts, swap pages and end at random."""

    def __init__(self, seed, windowed):
        self.rng, self._windowed = random.Random(seed), windowed
        self._pages, self.running = count(), {}

    def parts(self):
        slots = self.rng.sample(range(1, 6), self.rng.randint(1, 4))
        parts = [self._part(slot) for slot in slots]
        if self.rng.random() < 0.15:
            parts.append(self._part(0))
        return sorted(parts, key=lambda part: not part.as_decode)

    def _part(self, slot):
        rng = self.rng
        fresh = not slot or slot not in self.running or self.running[slot][0] > 300 or rng.random() < 0.05
        position, pages = (0, []) if fresh else self.running[slot]
        as_decode = not fresh and rng.random() < 0.6
        if not as_decode and rng.random() < 0.4:
            position = max(0, position - rng.randint(0, 35))
        length = 1 if as_decode else rng.choice([1, 2, 16, 37])
        pages = pages[: pages_for(position)]
        pages += [next(self._pages) for _ in range(pages_for(position + length) - len(pages))]
        start = max(0, position + 1 - WINDOW) // PAGE_TOKENS
        windows = [PAGES - 1 - page for page in pages[start:]] if self._windowed else []
        self.running[slot] = position + length, pages
        chunk = SequenceChunk(position=position, length=length, pages=pages, window_pages=windows)
        return Part(chunk, [7] * length, slot, fresh or rng.random() < 0.1, as_decode)


def assert_has_pages(whole_chunks, firsts, tables):
    """Checks the entries that attention reads. `firsts` and `tables` have an item for each cache group."""
    for index, chunk in enumerate(whole_chunks):
        for live, first, table in zip((chunk.pages, chunk.window_pages), firsts, tables, strict=True):
            end = first[index] + len(chunk.pages)
            assert not live or table[end - len(live) : end].tolist() == live


def damage(rng, sequences):
    """Returns a function that makes a pool lose a page of a running sequence, in one of the ways it can."""
    page = rng.choice([page for _, pages in sequences.running.values() for page in pages])
    page, layer = rng.choice([(page, 2), (PAGES - 1 - page, 1)])
    field = "window_" * (layer == 1)

    def pull(kv):
        kv.write(Pages(layer=layer, pages=[page], filled=b"\3", data=bytes(kv[layer][0].tensor[0].nbytes)))

    def reload(kv):
        kv.drop(layer)
        kv.add(layer)

    def shrink(kv):
        sizes = kv.sizes
        kv.set_sizes(max(page, 1), sizes[1] and max(page, 1))
        kv.set_sizes(*sizes)

    return rng.choice(
        [
            lambda kv: kv.free_and_move(LAYERS, Step(**{f"free_{field}pages": [page]})),
            lambda kv: kv.free_and_move(LAYERS, Step(**{f"moved_{field}pages": {PAGES // 2: page}})),
            lambda kv: kv.write_rows(KvRows(layer=layer, pages=[page], tokens=1, data=bytes(128)), 0),
            pull,
            reload,
            shrink,
        ]
    )


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("windowed", [False, True])
def test_changes_are_run_and_refused_as_whole_chunks_are(windowed, in_place):
    refusals = 0
    for seed in range(40):
        sequences, steps = Sequences(seed, windowed), SlotSteps(CONTEXT)
        ours, judge = Shard(windowed, in_place=in_place), Shard(windowed)
        for number in range(30):
            if number > 15 and sequences.rng.random() < 0.2:
                lose = damage(sequences.rng, sequences)
                lose(ours.kv), lose(judge.kv)
            slotted, whole = steps.both(sequences.parts())
            try:
                expected = judge.run(whole)
            except ValueError:
                with pytest.raises(ValueError, match="starts past the positions"):
                    ours.run(slotted)
                refusals += 1
                break
            batch = ours.run(slotted, step_rows=(64, 256, 64)[number // 10])
            assert batch.chunks[:, :3].tolist() == expected.chunks[:, :3].tolist()
            assert batch.max_window == expected.max_window
            assert_has_pages(whole.chunks, [batch.chunks[:, 3]] * 2, [batch.pages, batch.window_pages])
            if windowed and not batch.slot_tables:  # The C++ checks the entries behind a window too.
                assert batch.window_pages.tolist() == expected.window_pages.tolist()
        else:
            assert ours.written() == judge.written()
    assert 15 < refusals < 38


class TablePass:
    """A `RecordablePass` that only notes the batch whose views its graph reads."""

    row_bytes, in_tp_group = 8, False

    def __init__(self, ops):
        self.x, self.batches = torch.zeros(256, 1, device=ops.device), {}

    def body(self, inputs, batch):
        self.batches[batch.rows, bool(batch.slot_tables)] = batch
        return self.x[: batch.rows]

    def ending(self, x):
        return x


@pytest.mark.parametrize("windowed", [False, True])
def test_the_triton_backend_s_copy_of_the_tables_follows_the_changes(windowed):
    from layerline_shard.backends.cuda.graph_runner import graph_rows

    ops, sequences, steps = backend("triton"), Sequences(1, windowed), SlotSteps(CONTEXT)
    shard, forward_pass = Shard(windowed, ops.device, in_place=True), TablePass(ops)
    recorded = ops.record(forward_pass)
    for number in range(45):
        parts = sequences.parts()
        for part in parts:
            part.sent_tokens = [LAST_SAMPLED] * part.as_decode
        slotted, whole = steps.both(parts)
        slotted.context += 100 * (number > 30)  # The tables then move, and the graphs must let go of them.
        batch = shard.run(slotted)
        shard.slots.last_tokens[:6] = torch.tensor([0, -1, *range(number, number + 4)])
        shard.slots.feed_tokens(batch, slotted.chunks, on_host=False)
        recorded(None, batch)

        seen = forward_pass.batches[
            graph_rows(batch.rows) if batch.rows <= 64 else batch.rows, bool(batch.slot_tables)
        ]
        groups = [seen.paging[group] for group in (CacheGroup.FULL, CacheGroup.WINDOW)]
        firsts = [paging.row_tables.cpu().numpy()[batch.chunks[:, 0]] for paging in groups]
        assert_has_pages(whole.chunks, firsts, [paging.page_table for paging in groups])
        fed = [
            [number + part.slot - 2 if part.slot > 1 else 0] if part.as_decode else part.tokens
            for part in parts
        ]
        assert seen.row_tokens[: batch.rows].tolist() == np.concatenate(fed).tolist()


def sequence(position, length=1, slot=1, **how):
    pages = range(pages_for(position + length))
    windows = pages[max(0, position + 1 - WINDOW) // PAGE_TOKENS :]
    chunk = SequenceChunk(position=position, length=length, pages=pages, window_pages=windows)
    return Part(chunk, [0] * length, slot, **how)


def test_a_decode_has_one_page_checked_however_long_its_sequence():
    shard, steps = Shard(windowed=True, in_place=True), SlotSteps(CONTEXT)
    shard.run(steps.both([sequence(0, 300)])[0])
    with mock.patch.object(paged_pool, "fill_pages", wraps=paged_pool.fill_pages) as checks:
        for position in range(300, 340):
            shard.run(steps.both([sequence(position, as_decode=position % 3 > 0)])[0])
    assert [len(call.args[1][1]) for call in checks.call_args_list] == [1] * 80


def test_a_chunk_that_goes_back_has_the_pages_checked_that_its_window_now_reaches():
    shard, steps = Shard(windowed=True), SlotSteps(CONTEXT)
    ahead = sequence(100)
    ahead.whole.window_pages[:] = range(7)
    shard.run(steps.both([sequence(0, 100)])[0])
    shard.run(steps.both([ahead], free_window_pages=[2])[0])
    with pytest.raises(ValueError, match="starts past"):
        shard.run(steps.both([sequence(80)])[0])


def packed(*values):
    return np.array(values, "<u4").tobytes()


@pytest.mark.parametrize(
    ("of_decode", "of_chunk", "complaint"),
    [
        ({"follows": packed(7)}, {}, "does not follow"),
        ({"follows": packed(0)}, {}, "does not follow"),
        ({"slots": packed(3)}, {}, "does not follow"),
        ({"slots": packed(0)}, {}, "does not follow"),
        ({"slots": packed(256)}, {}, "slot 256 of 256"),
        ({"slots": packed(2)}, {}, "twice"),
        ({"positions": packed(128), "window_starts": packed(5)}, {}, "does not follow"),
        ({"positions": packed(110)}, {}, "starts past"),
        ({"positions": packed(2**32 - 1)}, {}, "past the planned context"),
        ({"pages": packed(PAGES)}, {}, "outside the pool"),
        ({"pages": packed(2**32 - 1)}, {}, "outside the pool"),
        ({"pages": packed(9)}, {}, "starts past"),
        ({"pages": packed(6, 6)}, {}, "differ in length"),
        ({"window_pages": packed(9)}, {}, "starts past"),
        ({"window_pages": b""}, {}, "disagree"),
        ({"window_starts": packed(2)}, {}, "does not follow"),
        ({"window_starts": packed(5)}, {}, "do not cover"),
        ({"window_starts": packed(7)}, {}, "does not follow"),
        ({"states": packed(0, 0, 0)}, {}, "no recurrent state"),
        ({}, {"follows": 1}, "does not follow"),
        ({}, {"follows": 0}, "has 0 pages"),
        ({}, {"slot": 0}, "has 0 pages"),
        ({}, {"length": 0}, "has 0 pages"),
        ({}, {"length": 2}, "do not match"),
        ({}, {"position": 112}, "does not follow"),
        ({}, {"pages": range(8)}, "has 8 pages"),
        ({}, {"pages": [2**31]}, "outside the pool"),
        ({}, {"pages": [9, 6]}, "starts past"),
        ({}, {"window_start": 2}, "does not follow"),
        ({}, {"window_start": 7}, "0 window pages"),
    ],
    ids=str,
)
def test_a_change_that_does_not_fit_its_slot_is_refused(of_decode, of_chunk, complaint):
    shard, steps = Shard(windowed=True, in_place=True), SlotSteps(CONTEXT)
    shard.run(steps.both([sequence(0, 99, slot) for slot in (1, 2)])[0])
    shard.run(steps.both([sequence(99, 1, slot) for slot in (1, 2)])[0])
    step, _ = steps.both([sequence(100, as_decode=True), sequence(100, slot=2)])
    for message, changes in (step.decodes, of_decode), (step.chunks[0], of_chunk):
        for name, value in changes.items():
            message.pages.extend(value) if isinstance(value, list | range) else setattr(message, name, value)
    with pytest.raises(ValueError, match=complaint):
        shard.run(step)


def damaged(rng, decodes):
    """Changes a number in the decodes' columns a little or a lot, or now and then a column's length."""
    field, column = rng.choice(decodes.ListFields())
    values = np.frombuffer(column, "<u4").tolist()
    at = rng.randrange(len(values))
    near = [values[at] + change for change in (-17, -2, -1, 1, 2, 17, 33)]
    values[at] = rng.choice([*near, values[0], 0, 256, 2**31]) % 2**32
    setattr(decodes, field.name, packed(*values[rng.random() < 0.05 :]))


def outcome_of(slots, step):
    try:
        batch = slots.batch_for(step, step.chunks, step.context, 64)
    except ValueError as error:
        return str(error)
    arrays = batch.chunks, batch.pages, batch.window_pages, batch.states, batch.tokens, batch.sequence_slots
    held = slots._records[:, 1:], slots._tables.pages[:, 1:6]
    return batch.rows, batch.max_window, [own is None or own.tolist() for own in (*arrays, *held)]


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("windowed", [False, True])
def test_a_few_decodes_on_a_cpu_are_run_and_refused_as_many_are(windowed, recurrent):
    def parts(positions, **how):
        made = [sequence(at, slot=slot, **how) for slot, at in enumerate(positions, 1)]
        for part in made:
            if not windowed:
                part.whole.ClearField("window_pages")
            if recurrent:
                covered = part.whole.position - part.slot // 2
                part.whole.state.CopyFrom(StateSlots(source=part.slot, target=9, position=covered))
        return made

    rng, kv, refusals, shortcuts = random.Random(0), Shard().kv, 0, 0
    for _ in range(250):
        ours, judge = (SequenceSlots(kv, LAYERS, torch.device("cpu"), in_place=False) for _ in range(2))
        steps = SlotSteps(CONTEXT)
        positions = rng.choices([2, 14, 15, 70, 79, CONTEXT + 14], k=rng.randint(1, 3))
        first, _ = steps.both(parts(positions))
        step, _ = steps.both(parts([at + 1 for at in positions], as_decode=True))
        if rng.random() < 0.8:
            damaged(rng, step.decodes)
        step.tokens.extend([1] * (rng.random() < 0.05))
        assert outcome_of(ours, first) == outcome_of(judge, first)
        with mock.patch.object(sequence_slots, "read_few_decodes", return_value=None):
            expected = outcome_of(judge, step)
        with mock.patch.object(sequence_slots, "read_changes", wraps=sequence_slots.read_changes) as general:
            assert outcome_of(ours, step) == expected
        refusals += isinstance(expected, str)
        shortcuts += not general.called
    assert refusals > 60 and shortcuts > 60
