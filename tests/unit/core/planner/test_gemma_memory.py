"""The KV of Gemma's published shapes at 128k tokens, against what their windows need."""

from typing import NamedTuple

import pytest

from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.protocol.api_settings import ApiSettings
from support.headers import attention, head_sizes, header, network, norms
from support.planning import MIB, shard
from support.pools import num_running_at_once, scheduler_for, steps_of

CONTEXT = 131072


def block(hidden, width, heads, kv_heads, size):
    layer = attention(hidden, heads * size, kv_heads * size) | network(hidden, width)
    return layer | norms(hidden, "ffn", "post_attention", "post_ffw") | norms(size, "attn_q", "attn_k")


def gemma3_27b():
    keys = head_sizes(128) | {"attention.sliding_window": 1024, "rope.freq_base": 1e6}
    sizes = 62, CONTEXT, 5376, 21504, 32, 16, 262144
    return header("gemma3", sizes, keys, lambda _: block(5376, 21504, 32, 16, 128), ())


def gemma4(layers, hidden, width, heads, kv_heads, period, window, shared=0):
    """Leaves out the per-layer embeddings and the wider late MLPs, which have no bearing on KV."""
    sliding = [(i + 1) % period > 0 for i in range(layers)]
    counts = [kv_heads[not local] for local in sliding]
    keys = head_sizes(512) | {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    keys |= {"attention.sliding_window": window, "attention.sliding_window_pattern": sliding}
    keys |= {"attention.shared_kv_layers": shared, "embedding_length_per_layer_input": 0}

    def layer(i):
        return block(hidden, width, heads, counts[i], 256 if sliding[i] else 512)

    return header("gemma4", (layers, CONTEXT, hidden, width, heads, counts, 262144), keys, layer, ())


class Shape(NamedTuple):
    """A model, and its float16 keys and values for one token, summed over the layers of each kind."""

    header: object
    full_bytes: int
    window_bytes: int
    window: int

    @property
    def profile(self):
        return profile_of(read_architecture(self.header))

    @property
    def needed(self):
        return CONTEXT * self.full_bytes + self.window * self.window_bytes


# Each size is layers * KV heads * head size * (key and value) * 2 bytes.
SHAPES = {
    "Gemma 4 31B": Shape(
        gemma4(60, 5376, 21504, 32, (16, 4), 6, 1024), 10 * 4 * 512 * 4, 50 * 16 * 256 * 4, 1024
    ),
    "Gemma 4 E2B": Shape(
        gemma4(35, 1536, 6144, 8, (1, 1), 5, 512, shared=20), 3 * 512 * 4, 12 * 256 * 4, 512
    ),
    "Gemma 3 27B": Shape(gemma3_27b(), 10 * 16 * 128 * 4, 52 * 16 * 128 * 4, 1024),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def planned(shape, limits, shards=1):
    layout = plan_layout(shape.profile, [shard(str(i), 1 << 20) for i in range(shards)], limits)
    return layout.sizing, sum(placed.memory.kv for placed in layout.placements if placed.memory)


@each_shape
@pytest.mark.parametrize(("context", "shards"), [(None, 1), (CONTEXT, 8)])
def test_the_default_plan_takes_little_more_than_its_four_contexts_need(shape, context, shards):
    sizing, kv = planned(shape, Limits(context=context), shards)
    assert (sizing.context, sizing.pages * 16) == (CONTEXT, 4 * CONTEXT)
    assert 4 * shape.needed <= kv <= 1.1 * 4 * shape.needed
    assert num_running_at_once(shape.profile, sizing, clients=8, tokens=4000) == 8


@each_shape
def test_a_plan_for_one_sequence_takes_little_more_than_that_needs(shape):
    limits = Limits(context=CONTEXT, cache_tokens=CONTEXT).with_batch_limits(ApiSettings(batch_size=1))
    assert shape.needed <= planned(shape, limits)[1] <= 1.1 * shape.needed


@each_shape
def test_a_shard_with_room_for_little_more_than_is_needed_serves_the_context(shape):
    limits, profile = Limits(context=CONTEXT), shape.profile
    memory = plan_layout(profile, [shard("a", 1 << 20)], limits).placements[0].memory
    others = memory.total - memory.kv
    layout = plan_layout(profile, [shard("a", int(others + 1.05 * shape.needed) // MIB)], limits)
    assert num_running_at_once(profile, layout.sizing, clients=1, tokens=CONTEXT - 16) == 1
    with pytest.raises(LayerlineError, match="does not fit"):
        plan_layout(profile, [shard("a", int(others + shape.needed) // MIB)], limits)


def test_one_sequence_holds_little_more_than_it_needs_however_large_the_pools():
    """Counts the pages that a shard has been told to write and not yet to free, which is what it keeps."""
    shape = SHAPES["Gemma 4 31B"]
    sizing, _ = planned(shape, Limits(sequences=64))
    full, window, most = 0, set(), 0
    for step in steps_of(scheduler_for(shape.profile, sizing, clients=1, tokens=CONTEXT - 16)):
        window.difference_update(step.free_window_pages)
        for chunk in step.chunks:
            full = len(chunk.pages)
            window.update(chunk.window_pages)
        most = max(most, 16 * (full * shape.full_bytes + len(window) * shape.window_bytes))
    assert shape.needed <= most <= 1.1 * shape.needed
