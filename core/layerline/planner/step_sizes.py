"""Sizes the steps of a pipeline of GPUs. Any other pipeline keeps the default rows and tokens."""

from collections.abc import Callable, Collection
from dataclasses import replace

from layerline.models.profile import ModelProfile, PartProfile
from layerline.planner.cache_pools import for_sequences
from layerline.planner.candidate import Candidate, Limits, Objective
from layerline.planner.layer_split import Splitter
from layerline.planner.memory_model import MemoryModel
from layerline.planner.split_search import Ranges
from layerline.protocol.plan import (
    DEFAULT_STEP_ROWS,
    DEFAULT_STEP_TOKENS,
    MAX_STEP_ACTIVATION_BYTES,
    MAX_STEP_ROWS,
    Sizing,
)

_LARGER_TOKENS = (512, 1024, 2048, 4096)
_LARGER_ROWS = (MAX_STEP_ROWS, MAX_STEP_ROWS // 2)
# A request that arrives waits for the step that runs, so a step is longer than this only if that pays.
_SHORT_STEP_SECONDS = 0.25
_GOOD_SHARE_OF_BEST_RATE = 0.9
# The host copies a step's activations a dozen times between two stages, within what a GPU's process may take.
_MOST_WIRE_BYTES = 32 << 20
# A larger step may push further experts to the host, as long as that adds no more to a token's time.
_DECODE_TOLERANCE = 0.1
# A split may be this much worse by the objective if it leaves each card room for all rows and so many tokens.
_SPLIT_TOLERANCE = 0.08
_ROOMY_TOKENS = 1024


def takes_larger_steps(splitter: Splitter, ranges: Ranges) -> bool:
    """Whether every stage of a split is a GPU that may be given more than the default rows and tokens."""
    return all(shard.large_steps for shard, _, _ in splitter.stages(ranges))


def with_default_steps(sizing: Sizing, limits: Limits) -> Sizing:
    """Returns the sizing with steps that any shard can take."""
    tokens = min(sizing.step_tokens, limits.step_tokens or DEFAULT_STEP_TOKENS)
    return sizing.model_copy(update={"step_rows": DEFAULT_STEP_ROWS, "step_tokens": tokens})


def step_token_choices(profile: ModelProfile, limits: Limits, stages: int) -> list[int]:
    """Returns the numbers of tokens that a step of so many GPUs could be given, the smallest first."""
    if limits.step_tokens:
        return [limits.step_tokens]
    most = (_MOST_WIRE_BYTES if stages > 1 else MAX_STEP_ACTIVATION_BYTES) // (profile.wire_bytes or 1)
    return [DEFAULT_STEP_TOKENS, *(count for count in _LARGER_TOKENS if count <= most)]


def with_room_for_steps(
    profile: ModelProfile,
    base: Splitter,
    ranges: Ranges,
    objective: Objective,
    choose: Callable[[Splitter], Ranges],
) -> Ranges:
    """Returns the split, or one nearly as good if it fills a card to the brim and that one does not.

    One full card would keep the whole pipeline at the default steps.
    """
    stages = base.stages(ranges)
    if not (base.shards[1:] and takes_larger_steps(base, ranges)) or any(
        base.host_experts(*s) for s in stages
    ):
        return ranges
    steps = {"step_rows": MAX_STEP_ROWS, "step_tokens": max(_ROOMY_TOKENS, base.sizing.step_tokens)}
    before, after = (
        MemoryModel(profile, sizing).workspace(len(profile.layers), "triton", 1)
        for sizing in (base.sizing, base.sizing.model_copy(update=steps))
    )
    # Steps take only half of the spare room.
    smaller = [
        replace(shard, capacity=(shard.capacity - 2 * (after - before)) * shard.large_steps, host=None)
        for shard in base.shards
    ]
    roomy = Splitter(profile, base.sizing, list(zip(smaller, base.windows, strict=True)), objective)
    if roomy.holds(ranges) or not roomy.fits():
        return ranges
    other = choose(roomy)
    costs = zip(base.costs(other), base.costs(ranges), strict=True)
    return other if all(new <= (1 + _SPLIT_TOLERANCE) * old for new, old in costs) else ranges


def with_larger_steps(
    profile: ModelProfile,
    base: Splitter,
    ranges: Ranges,
    limits: Limits,
    sequences: int,
    resized: Callable[[Sizing], Splitter],
) -> Splitter:
    """Returns a splitter like `base` with the steps that suit the split, and `sequences` still running in it.

    Rows come first. They stay at the default with experts in host memory, where the CPU bounds a batch.
    """
    if not takes_larger_steps(base, ranges):
        return base
    stages = base.stages(ranges)

    def affordable(sizing: Sizing, **steps: int) -> Splitter | None:
        larger = resized(for_sequences(profile, sizing.model_copy(update=steps), sequences))
        return larger if _is_affordable(base, larger, ranges) else None

    smallest = base
    if not any(base.host_experts(*stage) for stage in stages):
        rows = (count for count in _LARGER_ROWS if count <= base.sizing.step_tokens)
        smallest = next(filter(None, (affordable(base.sizing, step_rows=count) for count in rows)), base)
    counts = step_token_choices(profile, limits, len(stages))[1:]
    larger = (affordable(smallest.sizing, step_tokens=count) for count in counts)
    options = [smallest, *filter(None, larger)]

    def seconds(option: Splitter) -> float:
        tokens = option.sizing.step_tokens
        return max(
            step_seconds(profile, shard, range(start, end), option.host_experts(shard, start, end), tokens)
            for shard, start, end in stages
        )

    times = list(map(seconds, options))
    rates = [option.sizing.step_tokens / (time or 1) for option, time in zip(options, times, strict=True)]
    efficient = next(i for i, rate in enumerate(rates) if rate >= _GOOD_SHARE_OF_BEST_RATE * max(rates))
    return options[max([efficient, *(i for i, time in enumerate(times) if time <= _SHORT_STEP_SECONDS)])]


def step_seconds(
    profile: ModelProfile, shard: Candidate, layers: range, host_experts: Collection[int], tokens: float
) -> float:
    """Returns how long a stage takes for a step of a prompt, whose tokens skip the head."""
    exchange = shard.group_link.seconds(round(4 * profile.hidden * tokens))
    seconds = 2.0 * len(layers) * exchange
    for index in layers:
        layer = profile.layers[index]
        read = layer.read_bytes - layer.expert_share * layer.expert_bytes
        seconds += (
            read / shard.bytes_per_second + tokens * (layer.macs - layer.expert_macs) / shard.macs_per_second
        )
        experts = _expert_seconds(layer, tokens, shard.bytes_per_second, shard.macs_per_second)
        if (host := shard.host) and index in host_experts:
            # The card multiplies one piece of the experts while the next is copied.
            streamed = max(experts, layer.expert_bytes / host.streamed_bytes_per_second)
            experts = _expert_seconds(layer, tokens, host.bytes_per_second, host.macs_per_second)
            experts = min(experts, streamed) if layer.streamed else experts
        seconds += experts
    return seconds


def _expert_seconds(
    layer: PartProfile, tokens: float, bytes_per_second: float, macs_per_second: float
) -> float:
    # An expert is read once if any token picks it, and tokens are taken to pick at random.
    read = layer.expert_bytes * (1 - (1 - layer.expert_share) ** tokens)
    return float(read / bytes_per_second + tokens * layer.expert_macs / macs_per_second)


def _is_affordable(base: Splitter, larger: Splitter, ranges: Ranges) -> bool:
    """Whether larger steps leave the pools half of each card's spare memory, and decoding its speed."""
    for stage in base.stages(ranges):
        if not base.host_experts(*stage):
            before, after = (splitter.estimate(*stage).total for splitter in (base, larger))
            if larger.host_experts(*stage) or 2 * (after - before) > stage[0].capacity - before:
                return False
    if not any(base.host_experts(*stage) for stage in base.stages(ranges)):
        return True
    before_seconds, after_seconds = (sum(splitter.seconds(ranges)) for splitter in (base, larger))
    return larger.holds(ranges) and after_seconds <= (1 + _DECODE_TOLERANCE) * before_seconds
