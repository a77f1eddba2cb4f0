"""Words the refusal of a model that does not fit, with what would make it fit."""

import math
from collections.abc import Sequence

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate
from layerline.planner.layer_split import Splitter
from layerline.planner.memory_model import headroom
from layerline.protocol.plan import PAGE_TOKENS
from layerline.quantity import format_bytes


def no_memory_error(
    profile: ModelProfile, splitter: Splitter, shards: Sequence[Candidate], possible: int | None
) -> LayerlineError:
    """Returns an error that says what would make the model fit.

    `possible` is the largest KV cache, in tokens, that the shards have room for.
    """
    missing, ranges = splitter.closest()
    used, tokens = splitter.stages(ranges), splitter.sizing.pages * PAGE_TOKENS
    needed = sum(splitter.estimate(*stage).total for stage in used)
    lacking = {stage[0].display_name: excess for stage in used if (excess := splitter.excess(*stage))}
    # Where several shards are full, the closest split heaps the rest on one, which is no use as advice.
    if len(lacking) > 1 and (each := splitter.least_on_each()) < max(lacking.values()):
        lacking = {"each shard": each}
    additions = " and ".join(f"{memory_to_add(excess)} more on {name}" for name, excess in lacking.items())
    # A shard whose size is not known counts with what it is given.
    available = sum(max(0, shard.capacity) for shard in shards if shard.capacity < UNKNOWN_CAPACITY)
    available += sum(splitter.estimate(*s).total for s in used if s[0].capacity >= UNKNOWN_CAPACITY)
    smaller = "a KV cache" if possible and possible > splitter.sizing.context else "a context and KV cache"
    state = f" and {slots} slots of recurrent state" if (slots := splitter.sizing.state_slots) else ""
    integrated = [shard.display_name for shard in shards if shard.integrated]
    blocks = " and ".join(f"{block.start}-{block.stop - 1}" for block in profile.shared_blocks)
    return LayerlineError(
        "ModelDoesNotFit",
        f"the model does not fit: with {tokens:,} tokens of KV cache{state} it needs {format_bytes(needed)}, "
        f"the shards have {format_bytes(available)} available, "
        f"and in whole layers {format_bytes(missing)} are missing. It would fit with {additions}"
        + (f", or with {smaller} of {possible:,} tokens" if possible else "")
        + (f". Layers {blocks} share a KV cache, and cannot be divided between shards" if blocks else "")
        + (f". The GPU of {integrated[0]} uses its pod's or machine's own memory" if integrated else ""),
    )


def memory_to_add(excess: int) -> str:
    """Formats what a user must add to a memory limit. It allows for headroom, and is rounded up."""
    count = excess + headroom(2 * excess) - headroom(0) + 1
    tenth = 1024 ** ((count.bit_length() - 1) // 10) / 10
    return format_bytes(math.ceil(math.ceil(count / tenth) * tenth))
